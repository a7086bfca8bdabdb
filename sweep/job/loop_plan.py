"""What a study may change in the built-in loop."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from sweep.base.checking import Count, check, spell
from sweep.base.errors import BadInput
from sweep.base.tree import lookup
from sweep.catalog.declaration import Situation
from sweep.catalog.settings import SETTINGS
from sweep.config.overrides import Setting
from sweep.config.request import Trial
from sweep.job.batches import Batches, Split, split_in
from sweep.job.plan import BATCH, Plan, at_most
from sweep.job.space import Point, Variant
from sweep.records.record import Record

SEARCHED = tuple(key for key, setting in SETTINGS.items() if setting.candidates)  # unasked
_SPLITTING = ("accumulation", "global_batch_size", "parallel", "parallel.world_size")
_ANY_BUDGET = 2**30  # holds any example, until `learn_lengths` knows the longest
_START_EXAMPLES = 8  # the default batch_size, for a first token budget of as many longest examples


class LoopPlan(Plan):
    def _read(self, raw: dict[str, Any], settings: Sequence[Setting]) -> None:
        request = self._request
        batches = self._batches = Batches(self.tune, *split_in(raw))
        by_budget = raw["token_budget"] is not None
        self.size_key = "token_budget" if by_budget else "batch_size"
        # As in a single trial, a file's accumulation yields to the command line's batch settings.
        if batches.totals and "accumulation" not in request.axes and request.axes.keys() & BATCH:
            batches.held = None
        if by_budget and "batch_size" in request.axes:
            raise BadInput("token_budget stands in place of batch_size; give only one of them.")
        if by_budget and not batches.exact_total:
            raise BadInput("To tune with token_budget, give global_batch_size: samples in a step.")
        if by_budget and batches.held:
            raise BadInput("With token_budget the micro-batches vary; leave accumulation out.")
        self.searches_budget = raw["token_budget"] == "auto"
        self.open_batch = batches.totals is None and batches.held is None
        self._defaults = _defaults_in(raw, list(self._lists))
        self._start = self._read_start(*self._defaults)
        batches.listed = self._listed_splits(settings)
        self._choose_sizes(raw)
        wanted = self._start.pop(self.size_key, None)
        if wanted and wanted.value not in batches.sizes and not self.searches_budget:
            if self.accumulation(check(Count, wanted.value, "tune.start.batch_size")) is None:
                raise BadInput(f"tune.start.{wanted} does not divide global_batch_size.")
            batches.add(wanted.value)
        default = math.inf if by_budget else raw["batch_size"]
        usable = [size for size in batches.sizes if by_budget or self.accumulation(size)]
        if not usable:
            raise BadInput("No batch_size fits the first value of each list; put another first.")
        self._start_size = wanted.value if wanted else at_most(usable, default)
        self._start_is_given = wanted is not None

    def _choose_sizes(self, raw: dict[str, Any]) -> None:
        key, batches = self.size_key, self._batches
        if self.searches_budget:
            batches.sizes = (_ANY_BUDGET,)
        elif not self.gives(key):
            batches.allow_every_size()
        elif key == "token_budget":
            batches.sizes = self._given_sizes(raw)
        else:
            sizes = self._given_sizes(raw)
            if not any(map(batches.fits, sizes)):
                total = batches.totals[0] if batches.totals else None
                batch = {key: sizes[0], "accumulation": batches.held, "global_batch_size": total}
                # This raises, and says which batch sizes would do.
                self._request.trial([*self._fixed, *(Setting.of(*item) for item in batch.items())])
            self.notes += batches.allow_only(sizes)

    def _listed_splits(self, settings: Sequence[Setting]) -> dict[Variant, Split]:
        splits = {}
        lists = [self._lists[key] for key in self._lists if key in _SPLITTING]
        for chosen in itertools.product(*lists) if lists else ():
            split = split_in(self._request.compose([*settings, *chosen]))
            variant = tuple((each.key, each.label) for each in chosen)
            splits[variant] = split if self._batches.held else split._replace(held=None)
        return splits

    def allows(self, point: Point) -> bool:
        if self.size_key == "token_budget" or not self._batches.listed:
            return True
        return bool(self.accumulation(point.size, point.variant))

    def _searched_by_default(self) -> dict[str, str]:
        return self._defaults

    def _choices(self, key: str, first: str, situation: Situation) -> dict[str, Any]:
        labels = [each.label for each in self._lists.get(key, ())]
        # The default is a choice too, since `tune.start` may begin elsewhere.
        labels = labels or [*self._candidates(SETTINGS[key], situation), self._defaults[key]]
        return {label: self._value(key, label) for label in [first, *labels]}

    def reviewed(self, record: Record) -> Record:
        if record.role == "baseline" and record.facts and record.facts.epoch_samples:
            self._batches.stay_within(record.facts.epoch_samples, self.gives("batch_size"))
        return record

    def why_split_matters(self, record: Record) -> str | None:
        """Without a start of the user's, BatchNorm has no batch size yet that must be kept."""
        if record.ok and "split_changes_loss" in record.warnings:
            return "the loss of a batch is not the mean of its parts' losses"
        if "batch_norm" in record.warnings and self._start_is_given:
            return "the model has BatchNorm"
        return None

    def splits_alike(self, winner: Record, size: int) -> bool:
        """`Workload.batch` and streams give each size other samples. Neither has workers."""
        has_indices = bool(winner.facts and winner.facts.worker_counts)
        return has_indices or not self.start.spec.model.runs_user_code

    def stands_for_its_point(self, record: Record) -> bool:
        """Without accumulation there is one set of gradients fewer, which understates memory."""
        if self.point_of(record).size not in self.sizes:
            return False
        understates = record.ok and record.config["accumulation"] == 1
        point = self.point_of(record)
        return not understates or self.accumulation(point.size, point.variant) in (1, None)

    def to_compare(self, point: Point, samples: int | None, *both: Setting) -> tuple[Trial, Trial]:
        """A step has `samples` on each rank. Loader workers would draw other random numbers."""
        count = samples // point.size if samples and self.size_key == "batch_size" else None
        extra = [Setting.of("memory_cap", None), Setting.of("data.workers", 0), *both]
        changed = self.trial(point, count, *extra)
        return self.trial(point, count, *self.undoing(changed), *extra), changed

    def undoing(self, trial: Trial) -> list[Setting]:
        return [
            self._setting(key, setting.default_label)
            for key, setting in SETTINGS.items()
            if setting.is_checked and key in trial.spec.turned_on
        ]

    def learn_lengths(self, longest: int) -> None:
        """With token_budget=auto, the budgets run from the longest example to a whole step."""
        batches = self._batches
        assert batches.exact_total is not None
        most = longest * min(batches.exact_total // batches.ranks, self.start.spec.data.max_items)
        sizes = {longest, most, *(2**power for power in range(31) if longest < 2**power < most)}
        if not self._start_is_given:
            self._start_size = at_most(sorted(sizes), _START_EXAMPLES * longest)
        batches.sizes = tuple(sorted({*sizes, self._start_size}))

    def trial(self, point: Point, accumulation: int | None, *extra: Setting) -> Trial:
        batch: dict[str, Any] = {self.size_key: point.size}
        ranks, _, totals = self._batches.split(point.variant)
        if self.size_key == "token_budget":
            batch["global_batch_size"] = totals[0] if totals else None
        else:
            usual = 1 if self.open_batch else self.accumulation(point.size, point.variant)
            count = accumulation or usual or 1
            batch |= {"accumulation": count, "global_batch_size": point.size * count * ranks}
        every = [self._setting(key, value) for key, value in point.variant if key not in BATCH]
        # A setting at its default is left out of labels and commands, unless the user listed it.
        chosen = [s for s in every if s.key in self._lists or s.label != self._defaults[s.key]]
        settings = [*self._fixed, *(Setting.of(*item) for item in batch.items()), *chosen, *extra]
        varied = [self.size_key, "accumulation", *(setting.key for setting in chosen)]
        if self.lists_steps:
            varied.append("global_batch_size")
        return self._request.trial(settings, varied)


def _defaults_in(raw: dict[str, Any], listed: Sequence[str]) -> dict[str, str]:
    """The settings that are searched unasked. A group's part is, where its option has it."""
    defaults = {}
    for key in SEARCHED:
        group, _, part = key.partition(".")
        if not part:
            defaults[key] = SETTINGS[key].default_label
        elif group not in listed and (value := lookup(raw, key)) is not None:
            defaults[key] = spell(value)
    return defaults
