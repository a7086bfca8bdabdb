"""What a study may change, and how a point becomes a configuration."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from sweep.base.checking import Count, build, check, spell
from sweep.base.errors import BadInput, nearest
from sweep.base.tree import flatten, lookup
from sweep.catalog.declaration import Effect, Situation, SpeedSetting
from sweep.catalog.settings import PREFETCH, SETTINGS
from sweep.catalog.spec import Tune, situation_of
from sweep.config.overrides import Setting, parse_override
from sweep.config.request import Request, Trial
from sweep.records.record import Facts, Hold, Record
from sweep.search.batches import Batches, Split, split_in
from sweep.search.choosing.space import Point, Space, Variant, next_above

SIZES = ("batch_size", "token_budget")
SEARCHED = tuple(key for key, setting in SETTINGS.items() if setting.candidates)  # unasked
_BATCH = (*SIZES, "accumulation", "global_batch_size")
_SPLITTING = ("accumulation", "global_batch_size", "parallel", "parallel.world_size")
_ANY_BUDGET = 2**30  # holds any example, until `learn_lengths` knows the longest
_START_EXAMPLES = 8  # the default batch_size, for a first token budget of as many longest examples


class StudyPlan:
    """`searched` names the keys whose lists the study chooses among.

    Attributes:
        notes: What the user should know about the search.
        hold: It is set once another batch size is known to change the training.
    """

    def __init__(self, request: Request, settings: Sequence[Setting], searched: Sequence[str]):
        self._read_lists(request, settings, searched)
        raw = request.compose(settings)
        self.tune = build(Tune, raw["tune"], "tune")
        batches = self._batches = Batches(self.tune, *split_in(raw))
        by_budget = raw["token_budget"] is not None
        self.size_key = "token_budget" if by_budget else "batch_size"
        # As in a single trial, a file's accumulation yields to the command line's batch settings.
        if batches.totals and "accumulation" not in request.axes and request.axes.keys() & _BATCH:
            batches.held = None
        if by_budget and "batch_size" in request.axes:
            raise BadInput("token_budget stands in place of batch_size; give only one of them.")
        if by_budget and not batches.exact_total:
            raise BadInput("To tune with token_budget, give global_batch_size: samples in a step.")
        if by_budget and batches.held:
            raise BadInput("With token_budget the micro-batches vary; leave accumulation out.")
        self.searches_budget = raw["token_budget"] == "auto"
        self.open_batch = batches.totals is None and batches.held is None
        self._defaults = _defaults_in(raw, searched)
        self._start = self._read_start(flatten(self.tune.start), *self._defaults)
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
        self._start_size = wanted.value if wanted else _at_most(usable, default)
        self._start_is_given = wanted is not None
        self.start = self.baseline()
        self._check_lists()

    def _read_lists(
        self, request: Request, settings: Sequence[Setting], searched: Sequence[str]
    ) -> None:
        self._request = request
        self._lists = {key: self._spelt_alike(request.axes[key]) for key in searched}
        self._fixed = [s for s in settings if s.key not in (*_BATCH, *searched)]
        self.lists_steps = bool({"accumulation", "global_batch_size"} & {*searched})
        self.notes: list[str] = []
        self.hold: Hold | None = None

    def _spelt_alike(self, values: list[Setting]) -> list[Setting]:
        """The search knows `true`, and not `True`. A script gets its values as they were typed."""
        script = self._request.script
        if not (script and values[0].key in script.placeholders):
            values = [
                dataclasses.replace(s, text=spell(s.value)) if isinstance(s.value, bool) else s
                for s in values
            ]
        return list({each.label: each for each in values}.values())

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

    def _check_lists(self) -> None:
        """Find a bad value now, not in its trial."""
        self.alternatives = [
            self._with(key, setting.label)
            for key, values in self._lists.items()
            if key not in SIZES
            for setting in values[1:]
        ]

    def _with(self, key: str, label: str) -> Trial:
        return self.trial(self.start_point.but(None, **{key: label}), None)

    def baseline(self) -> Trial:
        """What the winner's gain is measured against."""
        return self.trial(self.start_point, None)

    def reviewed(self, record: Record) -> Record:
        """Hear of each attempt, before it is saved."""
        if record.role == "baseline" and record.facts and record.facts.epoch_samples:
            self._batches.stay_within(record.facts.epoch_samples, self.gives("batch_size"))
        return record

    @property
    def every_size(self) -> tuple[int, ...]:
        """Whether or not the batch is held."""
        return self._batches.sizes

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.hold.size,) if self.hold else self._batches.sizes

    @property
    def may_hold_batch(self) -> bool:
        """Sizes that the user has listed stand."""
        return len(self.sizes) > 1 and not self.gives(self.size_key)

    def why_split_matters(self, record: Record) -> str | None:
        """Without a start of the user's, BatchNorm has no batch size yet that must be kept."""
        if record.ok and "split_changes_loss" in record.warnings:
            return "the loss of a batch is not the mean of its parts' losses"
        if "batch_norm" in record.warnings and self._start_is_given:
            return "the model has BatchNorm"
        return None

    def size_to_hold(self, records: Sequence[Record]) -> int:
        """The start's. If that is only our default and did not run, the first size that did."""
        ran = (self.point_of(each).size for each in records if each.ok and each.study)
        size = self._start_size if self._start_is_given else next(ran, self._start_size)
        return _at_most(self.sizes, size)

    def stands_for_its_point(self, record: Record) -> bool:
        """Without accumulation there is one set of gradients fewer, which understates memory."""
        if self.point_of(record).size not in self.sizes:
            return False
        understates = record.ok and record.config["accumulation"] == 1
        point = self.point_of(record)
        return not understates or self.accumulation(point.size, point.variant) in (1, None)

    def gives(self, key: str) -> bool:
        return self._request.gives(key)

    @property
    def start_point(self) -> Point:
        return Point(self._start_size, self._start_variant())

    def _read_start(self, given: dict[str, Any], *keys: str) -> dict[str, Setting]:
        allowed = (self.size_key, *keys)
        for key in given:
            if key not in allowed:
                raise BadInput(
                    f"tune.start.{key} is not a searched setting. {nearest(key, allowed)}"
                )
            if self._request.gives(key) and not (key == "token_budget" and self.searches_budget):
                raise BadInput(f"tune.start.{key} contradicts {key}, which the study holds fixed.")
        return {key: Setting.of(key, value) for key, value in given.items()}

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

    def _given_sizes(self, raw: dict[str, Any]) -> tuple[int, ...]:
        key = self.size_key
        values = [s.value for s in self._lists[key]] if key in self._lists else [raw[key]]
        return tuple(sorted({check(Count, value, key) for value in values}))

    def leanest_size(self, size: int | None) -> Point:
        """The start at `size`, or else at the smallest that the study may try."""
        return self.start_point.but(size or self.sizes[0])

    def command_with(self, settings: Sequence[Setting]) -> str:
        return self._request.command_with("tune", settings)

    def size_above(self, size: int) -> int | None:
        return next_above(size, self.sizes)

    def point_of(self, record: Record) -> Point:
        assert record.study is not None
        stored = record.study.point  # it lacks the settings that came after its release
        variant = tuple((key, stored.get(key, start)) for key, start in self._start_variant())
        return Point(int(stored[self.size_key]), variant)

    def accumulation(self, size: int, variant: Variant | None = None) -> int | None:
        """The most that goes with `size`; None if none does, or under a token budget."""
        return self._batches.accumulation(size, variant) if self.size_key == "batch_size" else None

    def _start_variant(self) -> tuple[tuple[str, str], ...]:
        variant = {key: label for key, label in self._defaults.items() if not self.gives(key)}
        variant |= {key: setting.label for key, setting in self._start.items()}
        variant |= {key: values[0].label for key, values in self._lists.items() if key not in SIZES}
        return tuple(variant.items())

    def identity(self) -> dict[str, str]:
        """What a resumed study must share with this one."""
        lists = {key: ",".join(s.label for s in values) for key, values in self._lists.items()}
        free = {key: "any" for key, _ in self._start_variant() if "." not in key}
        batches = self._batches
        ranges = {"sizes": str(batches.sizes), "totals": str((batches.totals, batches.held))}
        return free | lists | ranges

    def space(self, facts: Facts | None, on_gpu: bool) -> Space:
        """Only the settings that apply to this model and this device."""
        spec, start = self.start.spec, self.start_point
        situation = situation_of(spec, facts, on_gpu)
        choices = {}
        for key, first in start.variant:
            labels = [each.label for each in self._lists.get(key, ())]
            # The default is a choice too, since `tune.start` may begin elsewhere.
            labels = labels or [*self._candidates(SETTINGS[key], situation), self._defaults[key]]
            choices[key] = {label: self._value(key, label) for label in [first, *labels]}
        return Space(
            sizes=self.sizes,
            choices=choices,
            start=start.but(_at_most(self.sizes, start.size)),
            on_gpu=on_gpu,
            always_compiles=None if "compile" in choices else spec.compile.scope,
            always_has_workers="data.workers" not in choices and spec.data.workers > 0,
            compiles_side_by_side=on_gpu and spec.parallel.world_size == 1,
            explains=self.tune.explain,
            priors=priors_in(situation),
            light_samples=not situation.has_large_head,
            listed=tuple(key for key in choices if key in self._lists),
            allows=self.allows,
        )

    def _candidates(self, setting: SpeedSetting, situation: Situation) -> list[str]:
        """The labels that are searched unasked."""
        holds_workers = self.gives("data.workers") and "data.workers" not in self._lists
        if setting is PREFETCH and holds_workers and not self.start.spec.speed["data.workers"]:
            return []
        return [spell(each) for each in setting.candidates(situation)] if setting.candidates else []

    def reference(self, point: Point, samples: int | None = None) -> Trial:
        """The untouched model at the point's size."""
        return self.to_compare(point, samples)[0]

    def to_compare(self, point: Point, samples: int | None, *both: Setting) -> tuple[Trial, Trial]:
        """The point without and with its changes to the model. `both` are set on either side.

        A step has `samples` on each rank. Loader workers would draw other random numbers.
        """
        count = samples // point.size if samples and self.size_key == "batch_size" else None
        extra = [Setting.of("memory_cap", None), Setting.of("data.workers", 0), *both]
        changed = self.trial(point, count, *extra)
        undone = [
            self._setting(key, setting.default_label)
            for key, setting in SETTINGS.items()
            if setting.is_checked and not setting.is_default(changed.spec.speed[key])
        ]
        return self.trial(point, count, *undone, *extra), changed

    def learn_lengths(self, longest: int) -> None:
        """With token_budget=auto, the budgets run from the longest example to a whole step."""
        batches = self._batches
        assert batches.exact_total is not None
        most = longest * min(batches.exact_total // batches.ranks, self.start.spec.data.max_items)
        sizes = {longest, most, *(2**power for power in range(31) if longest < 2**power < most)}
        if not self._start_is_given:
            self._start_size = _at_most(sorted(sizes), _START_EXAMPLES * longest)
        batches.sizes = tuple(sorted({*sizes, self._start_size}))

    def trial(self, point: Point, accumulation: int | None, *extra: Setting) -> Trial:
        """`accumulation` may be a screening trial's short one. None: that of the start."""
        batch: dict[str, Any] = {self.size_key: point.size}
        ranks, _, totals = self._batches.split(point.variant)
        if self.size_key == "token_budget":
            batch["global_batch_size"] = totals[0] if totals else None
        else:
            usual = 1 if self.open_batch else self.accumulation(point.size, point.variant)
            count = accumulation or usual or 1
            batch |= {"accumulation": count, "global_batch_size": point.size * count * ranks}
        every = [self._setting(key, value) for key, value in point.variant if key not in _BATCH]
        # A setting at its default is left out of labels and commands, unless the user listed it.
        chosen = [s for s in every if s.key in self._lists or s.label != self._defaults[s.key]]
        settings = [*self._fixed, *(Setting.of(*item) for item in batch.items()), *chosen, *extra]
        varied = [self.size_key, "accumulation", *(setting.key for setting in chosen)]
        if self.lists_steps:
            varied.append("global_batch_size")
        return self._request.trial(settings, varied)

    def _setting(self, key: str, label: str) -> Setting:
        given = [*self._lists.get(key, ()), *filter(None, [self._start.get(key)])]
        for setting in given:
            if setting.label == label:
                return setting
        return parse_override(f"{key}={label}", self._request.composer.loader)[0]

    def _value(self, key: str, label: str) -> Any:
        """The checked value that a label stands for, if its key is a speed setting."""
        return self._with(key, label).spec.speed.get(key, label)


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


def priors_in(situation: Situation) -> dict[str, Effect]:
    return {k: v for each in SETTINGS.values() for k, v in each.priors_for(situation).items()}


def _at_most(sizes: Sequence[int], wanted: float) -> int:
    return max((size for size in sizes if size <= wanted), default=sizes[0])
