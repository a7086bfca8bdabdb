"""Find the same configuration in different runs."""

import json

from sweep.base.tree import flatten
from sweep.catalog.settings import SETTINGS
from sweep.config.spec import spec_of
from sweep.records.verdict import Entry

from ..load import Run

# These keys say what is trained, and how. Runs may differ in where and how they were measured.
_BATCH_KEYS = ("batch_size", "accumulation", "global_batch_size", "token_budget")
_COMPARED = ("model", "data", "seq_len", "grad_clip", *SETTINGS, *_BATCH_KEYS)
# Of two entries with one configuration, the one that was measured more thoroughly is kept.
_TRUST = {"screen": 0, "baseline": 1, "confirm": 2, "grid": 2, "train": 2}


def configuration_of(run: Run, entry: Entry) -> str:
    record = entry.record
    settings = flatten({key: record.config.get(key) for key in (*_COMPARED, "script")})
    if record.precision and spec_of(record).precision.compute == "auto":
        settings["precision.compute"] = record.precision
    key = {n: v for n, v in settings.items() if v is not None and not n.endswith(".preset")}
    if run.kind == "grid":
        apart = (name for name in run.varied if name.split(".")[0] not in _COMPARED)
        key |= {name: record.varied.get(name) for name in apart}
    if len(run.cards) > 1:
        key["card"] = entry.card
    return json.dumps(key, sort_keys=True)


def configurations(run: Run) -> dict[str, Entry]:
    """Index a run's entries by what they train. A confirmation replaces its screening trial."""
    entries = sorted(run.entries, key=lambda entry: _TRUST[entry.record.role])
    return {configuration_of(run, entry): entry for entry in entries if entry.record.finished}


def studies(runs: list[Run]) -> dict[str, Run]:
    """Index the studies among `runs` by their starting settings."""
    return {configuration_of(run, run.baseline): run for run in runs if run.baseline}
