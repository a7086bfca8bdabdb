"""When nothing fits, measure what would: first what keeps the maths, then ever larger changes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from sweep.base.checking import spell
from sweep.base.errors import BadInput
from sweep.catalog.settings import SETTINGS
from sweep.config.overrides import Setting
from sweep.records.notes import Fallback, StudyNote
from sweep.records.record import Record
from sweep.records.verdict import Entry
from sweep.search.ledger import Ledger

Changes = dict[str, Any]
_SHORTER = (2, 4, 8)  # a sequence is divided by these
_LEAST_SEQ_LEN = 8


def measure_fallbacks(ledger: Ledger) -> None:
    """Stop at the first that fits. Its record says so to the report."""
    for changes in _fallbacks(ledger):
        lean, record = _leanest(ledger), _measure(ledger, changes)
        if record and record.status == "oom" and _leanest(ledger) != lean:
            record = _measure(ledger, changes)  # only now could the model be built and looked at
        if record and (not record.finished or (record.ok and not Entry((record,)).retried)):
            return


def _fallbacks(ledger: Ledger) -> Iterator[Changes]:
    spec = ledger.plan.start.spec
    if _held_back(ledger):
        yield {}
    smaller: list[Changes] = []
    if spec.optimizer["_target_"] == "torch.optim.AdamW":
        smaller.append({"optimizer": "adamw-8bit"})
    if spec.precision.weights == "fp32":
        smaller += [each | {"precision": "bf16-true"} for each in ({}, *smaller)]
    if getattr(spec.model, "has_adapter", False):  # an adapter's own state is next to nothing
        smaller = []
    smaller += spec.model.leaner()
    yield from smaller
    lengths = [record.facts.seq_len or 0 for record in ledger.records if record.facts]
    longest = [record.facts.longest_example or 0 for record in ledger.records if record.facts]
    length = max(longest, default=0) if max(lengths, default=0) else 0
    usable = [each for each in smaller if _ran_out_with(ledger, each)]
    for shorter in (length // part for part in _SHORTER):
        if shorter >= _LEAST_SEQ_LEN:
            yield from (each | {"seq_len": shorter} for each in ({}, *usable[-1:]))


def _ran_out_with(ledger: Ledger, changes: Changes) -> bool:
    """Whether `changes` could be applied here, though they did not suffice."""
    return any(
        record.status == "oom" and all(record.varied.get(k) == spell(changes[k]) for k in changes)
        for record in ledger.records
    )


def _leanest(ledger: Ledger) -> Changes:
    """The settings that need the least memory and keep the maths, as far as they apply."""
    facts = next((record.facts for record in ledger.records if record.facts), None)
    on_gpu = any(record.on_gpu for record in ledger.records)
    situation = ledger.plan.job.situation(facts, on_gpu)
    lean = {
        key: setting.leanest
        for key, setting in SETTINGS.items()
        if setting.candidates and setting.leanest in setting.candidates(situation)
    }
    refusals = [record.message for record in ledger.records if record.status == "unsupported"]
    return {key: value for key, value in lean.items() if not any(key in m for m in refusals)}


def _held_back(ledger: Ledger) -> Changes:
    """What the user holds at a value that needs more memory than the leanest."""
    plan, spec = ledger.plan, ledger.plan.start.spec
    held = {k: v for k, v in _leanest(ledger).items() if plan.gives(k) and spec.speed[k] != v}
    has_batch_norm = any("batch_norm" in record.warnings for record in ledger.records)
    if plan.gives("batch_size") and (spec.batch_size or 1) > 1 and not has_batch_norm:
        held |= {"batch_size": 1, "accumulation": None, "global_batch_size": spec.global_batch_size}
    return held


def _measure(ledger: Ledger, changes: Changes) -> Record | None:
    """None if this model cannot take the changes."""
    plan, held = ledger.plan, _held_back(ledger)
    spec, point = plan.start.spec, plan.leanest_size(held.get("batch_size"))
    if "optimizer" in changes:  # the new preset would bring its own
        rates = {f"optimizer.{key}": spec.optimizer.get(key) for key in ("lr", "weight_decay")}
        changes = changes | {key: value for key, value in rates.items() if value is not None}
    settings = [Setting.of(*item) for item in (_leanest(ledger) | changes).items()]
    accumulates = (spec.global_batch_size or 0) > point.size * spec.parallel.world_size
    try:
        trial = plan.trial(point, 2 if accumulates else 1, *settings)
    except BadInput:
        return None
    shown = [each for each in settings if not each.key.startswith("optimizer.")]
    trial = dataclasses.replace(trial, varied=trial.varied | {s.key: s.label for s in shown})
    if earlier := ledger.entry("screen", trial):
        return earlier.record
    needed = [Setting.of(*item) for item in (held | changes).items()]
    named = [s for s in needed if not s.key.startswith(("optimizer.", "accumulation", "global_"))]
    fallback = Fallback(
        changes=" ".join(map(str, named)),
        keeps_maths=not changes,
        command=plan.command_with(needed),
    )

    count = plan.accumulation(point.size) if accumulates else None
    if "batch_size" in held and spec.global_batch_size:
        count = spec.global_batch_size // spec.parallel.world_size
    real = trial.varied | {"accumulation": str(count)} if count else {}

    def noted(record: Record) -> Record:
        rate = record.rate_at(count) if count else None
        note = StudyNote(point={}, fallback=fallback, real_settings=real, projected_rate=rate)
        # What is wrong with a fallback is no fault in the user's input.
        return dataclasses.replace(record, study=note, bad_input=False)

    attempt = dataclasses.replace(ledger.attempt("screen", point, trial), amend=noted, shown=real)
    return next(iter(ledger.measure([attempt])), None)
