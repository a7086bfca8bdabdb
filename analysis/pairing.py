"""Find the same configuration in different runs."""

import json

from sweep.base.tree import flatten
from sweep.catalog.settings import SETTINGS
from sweep.records.verdict import Entry

from .load import Run

# What is trained, and how. Where it ran and how it was measured may differ between runs.
_COMPARED = ("model", "data", "seq_len", "grad_clip", *SETTINGS)
_COMPARED += ("batch_size", "accumulation", "global_batch_size", "token_budget")
_TRUST = {"screen": 0, "baseline": 1}


def configuration_of(run: Run, entry: Entry) -> str:
    record = entry.record
    settings = flatten({key: record.config[key] for key in _COMPARED})
    if record.config["precision"]["compute"] == "auto" and record.precision:
        settings["precision.compute"] = record.precision
    key = {n: v for n, v in settings.items() if v is not None and not n.endswith(".preset")}
    if run.kind == "grid":
        apart = (name for name in run.varied if name.split(".")[0] not in _COMPARED)
        key |= {name: record.varied.get(name) for name in apart}
    key |= {"card": entry.card} if len(run.cards) > 1 else {}
    return json.dumps(key, sort_keys=True)


def configurations(run: Run) -> dict[str, Entry]:
    """A run's entries by what they train. A confirmation stands in for its screening trial."""
    entries = sorted(run.entries, key=lambda entry: _TRUST.get(entry.record.role, 2))
    return {configuration_of(run, entry): entry for entry in entries if entry.record.finished}


def studies(runs: list[Run]) -> dict[str, Run]:
    """The studies among `runs`, by their starting settings."""
    return {configuration_of(run, run.baseline): run for run in runs if run.baseline}
