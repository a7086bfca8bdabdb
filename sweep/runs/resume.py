"""Decide whether a run folder may be continued. Old and new figures never mix unless alike."""

import hashlib
import itertools
import json
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from sweep.base.checking import spell
from sweep.base.errors import BadInput
from sweep.base.files import writing
from sweep.base.fingerprint import first_edit
from sweep.base.secrets import MASK, masked
from sweep.base.tree import differences, flatten, lookup, without
from sweep.catalog.files import named_files
from sweep.config.request import Trial
from sweep.config.stored import filled, read_records
from sweep.job.choose import job_of
from sweep.records.folder import read_manifest

# These change how long a run goes on or what it says, but none of its figures.
_FREE = (
    "out",
    "timeout",
    "time_budget",
    "repeats",
    "devices",
    "script.allow",
    "script.restart",
    "report.",
    "tune.max_trials",
    "tune.finalists",
    "tune.repeats",
    "tune.storage",
    "tune.explain",
    "tune.offers",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.grace_seconds",
    "train.tensorboard",
    "train.histogram_every",
    "train.save_pretrained",
)
_SOFTWARE = ("python", "torch", "cuda", "transformers", "peft", "trl", "accelerate", "lightning")
_QUOTED = 80  # characters of a value in a message
_OUTPUTS = {
    "grid": ("trials", "results.csv", "report.md", "report.html", "plots", "export"),
    "tune": ("best.yaml", "best.json", "optuna.journal"),
    "train": ("config.yaml", "metrics.jsonl", "checkpoints", "pretrained", "tensorboard"),
}


def measured_settings(config: dict[str, Any]) -> dict[str, Any]:
    free: tuple[str, ...] = _FREE
    if lookup(config, "scheduler.kind") == "constant":  # no schedule depends on the run's length
        free = (*free, "train.steps", "train.tokens", "train.epochs")
    return {
        key: value
        for key, value in flatten(masked(config)).items()
        if not any(key == name or (name[-1] == "." and key.startswith(name)) for name in free)
    }


def describe_run(
    kind: str, trials: Sequence[Trial], searched: dict[str, Any], left_out: Collection[str] = ()
) -> dict[str, Any]:
    """The part of run.json that says what is measured."""
    digest = hashlib.sha256()
    values: dict[str, dict[str, None]] = {}
    for trial in trials:
        settings = {k: v for k, v in measured_settings(trial.config).items() if k not in left_out}
        digest.update(json.dumps(settings, sort_keys=True, default=str).encode())
        for key, value in settings.items():
            values.setdefault(key, {})[spell(value)] = None
    searched = {f"searched {key}": value for key, value in searched.items() if key not in left_out}
    return {
        "kind": kind,
        "settings": {key: ",".join(seen) for key, seen in values.items()} | searched,
        "digest": digest.hexdigest(),
        "files": named_files(trial.spec for trial in trials),
    }


def keys_added_since(folder: Path, trials: Sequence[Trial]) -> set[str]:
    """The keys that the release which began this run did not have, if all are at their defaults.

    A run is described without them for as long as it goes on, so that it stays the same run.
    """
    known = read_manifest(folder).get("settings")
    if not known:
        return set()
    added, changed = set(), set()
    for trial in trials:
        settings = measured_settings(trial.config)
        unknown = {key for key in settings if key not in known}
        defaults = flatten(filled(without(trial.config, unknown)))
        added |= unknown
        changed |= {key for key in unknown if key not in defaults or defaults[key] != settings[key]}
    return added - changed


def reconcile(
    folder: Path, new: dict[str, Any], note: Callable[[str], None], *, adds_a_leg: bool = False
) -> None:
    """Raise unless `new` may go on in `folder`. A run that only failed is set aside instead.

    A script's real run `adds_a_leg` to an earlier one, whatever has changed.
    """
    old = read_manifest(folder)
    if not old:
        ours = (*_OUTPUTS["grid"], *_OUTPUTS[new["kind"]])
        if taken := [name for name in ours if (folder / name).exists()]:
            raise BadInput(
                f"out={folder} holds {taken[0]} but no run.json, so it is not a run that can go "
                "on; choose another `out`."
            )
        return
    records = list(read_records(folder, lambda _: None))
    are_legs = (each.role == "train" and job_of(each).is_command for each in records)
    if adds_a_leg and records and all(are_legs):
        return
    files, statuses = dict(old.get("files", {})), set()
    for record in records:
        statuses.add(record.status)
        files = (record.facts.source_files if record.facts else {}) | files  # the first counts
    change = _first_change(old, new, files)
    has_figures = (
        statuses - {"error", "unsupported", "interrupted"} or (folder / "checkpoints").exists()
    )
    failed = statuses & {"error", "unsupported"}
    if has_figures and (reason := old.get("cannot_go_on")):
        raise BadInput(f"out={folder}: {reason}")
    if change and has_figures:
        raise cannot_mix(folder, change)
    if statuses and not has_figures and (change or (old.get("ended") and failed)):
        aside = next(p for n in itertools.count(1) if not (p := folder / f"failed-{n}").exists())
        with writing(aside):
            (folder / "trials").rename(aside)
        note(f"The earlier run here measured nothing; its records are now in {aside}.")


def cannot_mix(folder: Path, change: str) -> BadInput:
    return BadInput(
        f"out={folder} holds figures from before a change: {change}. They cannot be mixed "
        "with new ones; choose another `out`, or undo the change."
    )


def other_software(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Compare two records' environments. Only the script's own process knows its versions."""
    changed = (
        name for name in _SOFTWARE if before.get(name) and now.get(name) not in (None, before[name])
    )
    return next((f"{name} was {before[name]} and is {now[name]}" for name in changed), None)


def _first_change(old: dict[str, Any], new: dict[str, Any], files: dict[str, str]) -> str | None:
    if old.get("kind") != new["kind"]:
        return f"it was a {old.get('kind')} run, and this is a {new['kind']} run"
    for part in ("settings", "machine"):
        changed = differences(old.get(part, {}), new[part]) if part in new else {}
        if part == "machine":  # a script's versions are compared by its files and its records
            changed = {key: pair for key, pair in changed.items() if key in new[part]}
        if changed:
            what = "the machine's " if part == "machine" else ""
            return "; ".join(
                "{}{} was {} and is {}".format(what, key, *_where_they_differ(before, after))
                for key, (before, after) in itertools.islice(changed.items(), 3)
            )
    # Before format 3, the digest covered secrets too.
    if old.get("digest") not in (None, new["digest"]) and MASK not in str(new["settings"]):
        return "the overrides came in another order"
    return first_edit(files)


def _where_they_differ(before: Any, after: Any) -> list[str]:
    """Of two long values, such as commands, the part from just before their first difference."""
    texts = [spell(before), spell(after)]
    if max(map(len, texts)) <= _QUOTED:
        return texts
    pairs = enumerate(itertools.zip_longest(*texts))
    start = max(0, next((place for place, (a, b) in pairs if a != b), 0) - _QUOTED // 3)
    end = start + _QUOTED
    return ["..." * bool(start) + each[start:end] + "..." * (len(each) > end) for each in texts]
