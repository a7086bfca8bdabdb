"""What a study may change in the user's own script. Most of that is learnt from its baseline."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

from sweep.base.checking import Count, check, spell
from sweep.base.errors import BadInput
from sweep.catalog.declaration import Situation
from sweep.catalog.part_settings import PERSISTENT_WORKERS
from sweep.catalog.script import BATCH_KEYS
from sweep.catalog.settings import SCRIPT_SETTINGS
from sweep.config.overrides import Setting
from sweep.config.request import Trial
from sweep.job.batches import Batches, batch_range
from sweep.job.plan import Plan
from sweep.job.script import script_facts
from sweep.job.space import Point
from sweep.records.defaults import SCRIPT
from sweep.records.notes import Hold
from sweep.records.record import Facts, Record, ScriptFacts

_SEARCHED_BY_DEFAULT = tuple(key for key, setting in SCRIPT_SETTINGS.items() if setting.candidates)
# A schedule's length may differ by a step, because an epoch's last batch is rounded.
_SAME_RATE = 0.01
_ADD_FLAGS = (
    "Put {batch_size} and {accumulation} where the script takes them, in its command or in a copy "
    "of its config file, as in `--batch-size {batch_size} --grad-accum {accumulation}`, and give "
    "global_batch_size."
)
_SIZE_ALONE = (
    "Without {accumulation}, another {batch_size} can win only if a step keeps its number of "
    "samples. To let that change, give a range such as global_batch_size='[32,256]'."
)


class ScriptPlan(Plan):
    """The baseline is the script as it is. Placeholders or a trainer let us set its batch."""

    def _read(self, raw: dict[str, Any], settings: Sequence[Setting]) -> None:
        request = self._request
        assert request.script is not None
        self._takes = request.script.placeholders
        self._start = self._read_start("accumulation", *_SEARCHED_BY_DEFAULT)
        batches = self._batches = Batches(
            self.tune,
            ranks=request.script.ranks(raw),
            held=check(Count | None, raw["accumulation"], "accumulation"),
            totals=batch_range(raw["global_batch_size"]),
        )
        self._has_batch_range = batches.totals is not None and not batches.exact_total
        sizes = self._given_sizes(raw)
        self._listed = list(sizes) if request.gives("batch_size") else []
        self._start_batch = self._batch_to_start_with()
        self._start_size = self._start_batch.get("batch_size", 1)
        batches.sizes = (self._start_size,)
        self._own: tuple[int, int] | None = None  # the baseline's batch size and accumulation
        self._reference: Record | None = None  # the first good attempt, which others must match
        self._holds_batch = self._can_accumulate = False
        self._other_sizes: dict[int, str] = {}  # at which a trial trained otherwise, and how
        self._own_settings: dict[str, str] = {}  # those that the script turns on itself
        self._can_keep_workers = False

    def _batch_to_start_with(self) -> dict[str, int]:
        """The baseline's batch settings. Without placeholders or `tune.start` it has none."""
        start: dict[str, int] = {
            key: check(Count, self._start.pop(key).value, f"tune.start.{key}")
            for key in ("batch_size", "accumulation")
            if key in self._start
        }
        if not self._takes & set(BATCH_KEYS):
            return start
        ranks, held, totals = self._batches.split(None)
        if self._takes & set(BATCH_KEYS) == {"batch_size"}:
            least = math.ceil(totals[0] / ranks) if totals else None
            if not (size := start.get("batch_size") or next(iter(self._listed), least)):
                raise BadInput(
                    "Say which {batch_size} the script trains with today, as in "
                    "tune.start.batch_size=32."
                )
            return {"batch_size": size}
        count = start.get("accumulation") or held
        size = start.get("batch_size")
        if totals is None:
            if size is None and len(self._listed) != 1:
                raise BadInput(
                    "With placeholders for the batch, say what the script trains with today: give "
                    "global_batch_size, or tune.start.batch_size and tune.start.accumulation."
                )
            return {"batch_size": size or self._listed[0], "accumulation": count or 1}
        # Unless the user says otherwise, the start does not split its batch.
        per_rank = math.ceil(totals[0] / ranks)
        size = size or next(reversed(self._listed), None) or math.ceil(per_rank / (count or 1))
        count = count or math.ceil(per_rank / size)
        if not totals[0] <= size * count * ranks <= totals[1]:
            raise BadInput(
                f"The start has batch_size={size} and accumulation={count} on {ranks} "
                "ranks, which does not give global_batch_size; correct one of them."
            )
        return {"batch_size": size, "accumulation": count}

    def baseline(self, *extra: Setting) -> Trial:
        return self._trial(self.start_point, self._start_batch, *extra)

    def reviewed(self, record: Record) -> Record:
        if record.role == "baseline" and self._own is None and record.finished:
            self._learn(record.facts)
        if not (record.ok and record.facts and record.facts.script) or self._has_batch_range:
            return record
        if record.role == "baseline" and not self._baseline_is_a_point():
            return record
        self._reference = self._reference or record
        if not (difference := _difference(record, self._reference)):
            return record
        size, ours, theirs = record.facts.script.batch_size, record.config, self._reference.config
        if ours["script"] == theirs["script"] and ours["batch_size"] != theirs["batch_size"]:
            size = ours["batch_size"] if ours["batch_size"] != SCRIPT else size
            self._other_sizes[size or 0] = difference
        warning = f"{difference[0].upper()}{difference[1:]}."
        return dataclasses.replace(record, warnings=record.warnings | {"other_training": warning})

    @property
    def may_hold_batch(self) -> bool:
        return super().may_hold_batch and not self._has_batch_range

    def why_split_matters(self, record: Record) -> str | None:
        reason = script_facts(record.facts).split_matters
        return reason or next(iter(self._other_sizes.values()), None)

    def splits_alike(self, winner: Record, size: int) -> bool:
        own = self.point_of(winner).size
        return (self.accumulation(own) or 0) * own == (self.accumulation(size) or 0) * size

    def checks_split_first(self) -> bool:
        """A trainer splits a step soundly, and its other sizes are cheap to try."""
        return self.may_hold_batch and bool(self._takes & set(BATCH_KEYS))

    def allows(self, point: Point) -> bool:
        return point.size not in self._other_sizes

    def _learn(self, facts: Facts | None) -> None:
        """Settle the sizes to search. A baseline that failed early gives few facts, or none."""
        script = (facts and facts.script) or ScriptFacts(batch_held_by="it did not get that far")
        size = self._start_batch.get("batch_size") or script.batch_size or 1
        count = self._start_batch.get("accumulation") or script.accumulation or 1
        batches = self._batches
        self._own, self._start_size, batches.sizes = (size, count), size, (size,)
        batches.ranks, self._own_settings = max(batches.ranks, script.world_size), script.own
        self._can_keep_workers = script.can_keep_workers
        batches.totals = batches.totals or (size * count * batches.ranks,) * 2
        by_trainer = script.batch_held_by is None
        if not (by_trainer or "batch_size" in self._takes):
            self._hold(f"The batch size is not searched: {script.batch_held_by}. {_ADD_FLAGS}")
            return
        if self._has_batch_range and script.examples:
            batches.most_samples = max(
                script.examples, batches.totals[0], size * count * batches.ranks
            )
        self._can_accumulate = by_trainer or "accumulation" in self._start_batch
        # A script that takes no accumulation may work it out from a total of its own.
        keeps_total = self._can_accumulate or not self._has_batch_range
        if keeps_total and not self._can_accumulate:
            self._check_total(size * count * batches.ranks if script.accumulation else None)
            self.notes.append(_SIZE_ALONE)
        has_batch_norm = facts and any("BatchNorm" in kind for kind in facts.module_kinds)
        if not keeps_total or (has_batch_norm and not self._listed):
            batches.held = batches.held or count
            if has_batch_norm and not self._has_batch_range:
                self.notes.append(Hold(size=size, reason="the model has BatchNorm").describe())
        if self._listed:
            self.notes += batches.allow_only(self._listed)
        else:
            batches.allow_every_size()
            if batches.accumulation(size):
                batches.add(size)
        self._start_size = min(batches.sizes, key=lambda each: abs(math.log(each / size)))

    def _check_total(self, counted: int | None) -> None:
        if counted not in (None, given := self._batches.exact_total):
            raise BadInput(
                f"global_batch_size={given}, but the script's steps have {counted} samples at "
                f"batch_size={self._start_size}. Leave it out, and give tune.start.batch_size."
            )

    def _hold(self, note: str) -> None:
        batches = self._batches
        assert self._own is not None and batches.totals is not None
        (size, count), (low, high) = self._own, batches.totals
        is_met = self._listed in ([], [size]) and batches.held in (None, count)
        if not (is_met and low <= size * count * batches.ranks <= high):
            raise BadInput(f"The script has its own batch, of {size} x {count}. {note}")
        self._holds_batch, batches.held = True, count
        self.notes.append(note)

    def _baseline_is_a_point(self) -> bool:
        return self._own == (self._start_size, self.accumulation(self._start_size))

    def stands_for_its_point(self, record: Record) -> bool:
        if record.role == "baseline":
            return self._baseline_is_a_point()
        return self.point_of(record).size in self.sizes

    def _searched_by_default(self) -> dict[str, str]:
        return {key: SCRIPT for key in _SEARCHED_BY_DEFAULT if key not in self._takes}

    def identity(self) -> dict[str, str]:
        return super().identity() | {"sizes": str(self._listed)}

    def _choices(self, key: str, first: str, situation: Situation) -> dict[str, Any]:
        labels = [each.label for each in self._lists.get(key, ())]
        if key in self._takes or key not in SCRIPT_SETTINGS:
            return {label: label for label in labels}
        script, setting = script_facts(situation.facts), SCRIPT_SETTINGS[key]
        own = script.own.get(key)
        if not labels and setting.candidates and key not in script.fixed:
            labels = self._candidates(setting, situation)
            if own == spell(setting.leanest) and setting.drivers == "both":
                labels.append(setting.default_label)  # it may have memory to spare
            labels = [label for label in labels if label != own or first != SCRIPT]
        if key in self._start:
            labels.append(SCRIPT)  # the script's own value may beat that of `tune.start`
        # To the cost model, `script` has the traits of what the script does by itself.
        meant = own if own and key not in script.fixed else setting.default_label
        return {
            label: self._value(key, meant if label == SCRIPT else label)
            for label in [first, *labels]
        }

    def trial(self, point: Point, accumulation: int | None, *extra: Setting) -> Trial:
        """A script always runs at its real accumulation, whatever `accumulation` says."""
        count = self.accumulation(point.size)
        if self._holds_batch or self._own in (None, (point.size, count)):
            return self._trial(point, self._start_batch, *extra)
        batch = {"batch_size": point.size}
        if count and self._can_accumulate:
            batch["accumulation"] = count
        return self._trial(point, batch, *extra)

    def reference(self, point: Point, samples: int | None = None) -> Trial:
        """The baseline at the point's size, with those of its settings that the user listed."""
        listed = {key: label for key, label in point.variant if key in self._lists}
        return super().reference(self.start_point.but(point.size, **listed))

    def to_compare(self, point: Point, samples: int | None, *both: Setting) -> tuple[Trial, Trial]:
        """A step has the script's own samples, whatever `samples` says."""
        extra = Setting.of("memory_cap", None), *both
        changed = self.trial(point, None, *extra)
        return self.trial(point, None, *self.undoing(changed), *extra), changed

    def undoing(self, trial: Trial) -> list[Setting]:
        return undoing(trial, self._own_settings)

    def _trial(self, point: Point, batch: dict[str, int], *extra: Setting) -> Trial:
        every = [self._setting(key, label) for key, label in point.variant]
        chosen = [each for each in every if each.key in self._lists or each.label != SCRIPT]
        chosen += [Setting.of(PERSISTENT_WORKERS.key, True)] * self._keeps_workers(point)
        settings = [Setting.of(key, value) for key, value in batch.items()]
        if len(batch) > 1 and self._batches.ranks > 1 and not self.gives("parallel"):
            extra = (Setting.of("parallel.world_size", self._batches.ranks), *extra)
        # A config file's batch must not mix with this one.
        left = [Setting.of(key, SCRIPT) for key in BATCH_KEYS if self._request.only_file_gives(key)]
        varied = [setting.key for setting in (*settings, *chosen)]
        return self._request.trial([*self._fixed, *left, *settings, *chosen, *extra], varied)

    def _keeps_workers(self, point: Point) -> bool:
        key, own = PERSISTENT_WORKERS.key, self._own_settings
        is_free = self._can_keep_workers and not self.gives(key) and own.get(key) != "true"
        if not is_free or point == self.start_point:
            return False
        workers = dict(point.variant).get("data.workers") or self.start.spec.speed["data.workers"]
        return str(own.get("data.workers", 0) if workers == SCRIPT else workers) != "0"

    def _with(self, key: str, label: str) -> Trial:
        return self._trial(self.start_point.but(None, **{key: label}), self._start_batch)


def undoing(trial: Trial, own: Collection[str]) -> list[Setting]:
    """Overrides that set changed model settings back to `script`. It turns on `own` itself."""
    return [
        Setting.of(key, SCRIPT)
        for key, setting in SCRIPT_SETTINGS.items()
        if setting.is_checked
        and (key in trial.spec.turned_on or (key in own and not trial.spec.leaves(key)))
    ]


def _difference(record: Record, reference: Record) -> str | None:
    """How `record` trains otherwise than `reference`, if it does."""
    ours, theirs = record.facts, reference.facts
    assert ours and ours.script and theirs and theirs.script
    if ours.samples_per_step != theirs.samples_per_step:
        return (
            f"a step has {ours.samples_per_step} samples here, and {theirs.samples_per_step} at "
            "the start"
        )
    if record.config["script"] != reference.config["script"]:
        return None
    steps, own = ours.script.planned_steps, theirs.script.planned_steps
    if ours.script.trainer and steps and own and steps != own:  # transformers 4.51 rounds down
        return f"the run has {steps:,} steps here, and {own:,} at the start"
    pairs = zip(ours.script.learning_rates, theirs.script.learning_rates, strict=False)
    if not all(math.isclose(*pair, rel_tol=_SAME_RATE) for pair in pairs):
        return "the script's learning rate differs from the start's"
    return None
