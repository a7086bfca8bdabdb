"""What a study may change, and how a point becomes a configuration."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

from sweep.base.checking import Count, build, check, spell
from sweep.base.errors import BadInput, nearest
from sweep.base.tree import flatten
from sweep.catalog.declaration import Effect, Situation, SpeedSetting
from sweep.catalog.part_settings import PREFETCH
from sweep.catalog.script import BATCH_KEYS
from sweep.catalog.settings import SETTINGS
from sweep.catalog.spec import Tune
from sweep.config.overrides import Setting, parse_override
from sweep.config.request import Request, Trial
from sweep.job.batches import Batches
from sweep.job.choose import job_of
from sweep.job.space import Point, Space, Variant, next_above
from sweep.records.notes import Hold
from sweep.records.record import Facts, Record

SIZES = ("batch_size", "token_budget")
BATCH = ("token_budget", *BATCH_KEYS)


class Plan(abc.ABC):
    """`searched` names the keys whose lists the study chooses among.

    Attributes:
        notes: What the user should know about the search.
        hold: It is set once another batch size is known to change the training.
        open_batch: Whether the user has left the global batch to the study.
        searches_budget: Whether the sizes are token budgets, which `learn_lengths` settles.
    """

    size_key, open_batch, searches_budget = "batch_size", False, False
    _batches: Batches
    _start: dict[str, Setting]  # from `tune.start`, beside the size
    _start_size: int
    _start_is_given = True

    def __init__(self, request: Request, settings: Sequence[Setting], searched: Sequence[str]):
        self._request = request
        self._lists = {key: self._spelt_alike(request.axes[key]) for key in searched}
        self._fixed = [s for s in settings if s.key not in (*BATCH, *searched)]
        self.lists_steps = bool({"accumulation", "global_batch_size"} & {*searched})
        self.notes: list[str] = []
        self.hold: Hold | None = None
        raw = request.compose(settings)
        self.tune = build(Tune, raw["tune"], "tune")
        self._read(raw, settings)
        self.start = self.baseline()
        self.job = job_of(self.start.spec)
        # Making these finds a bad value now, and not in its trial.
        self.alternatives = [
            self._with(key, setting.label)
            for key, values in self._lists.items()
            if key not in SIZES
            for setting in values[1:]
        ]

    @abc.abstractmethod
    def _read(self, raw: dict[str, Any], settings: Sequence[Setting]) -> None:
        """Settle the start and the batches, as far as they are known before any trial."""

    @abc.abstractmethod
    def _searched_by_default(self) -> dict[str, str]:
        """The keys that are searched unless they are given, and the label that leaves each off."""

    @abc.abstractmethod
    def _choices(self, key: str, first: str, situation: Situation) -> dict[str, Any]:
        """As in `Space.choices`. `first` is the start's label."""

    @abc.abstractmethod
    def trial(self, point: Point, accumulation: int | None, *extra: Setting) -> Trial:
        """`accumulation` may be a screening trial's short one. None: that of the start."""

    @abc.abstractmethod
    def to_compare(self, point: Point, samples: int | None, *both: Setting) -> tuple[Trial, Trial]:
        """The point without and with its changes to the model. `both` are set on either side."""

    @abc.abstractmethod
    def undoing(self, trial: Trial) -> list[Setting]:
        """One setting for each of the trial's changes to the model, which takes it back."""

    @abc.abstractmethod
    def reviewed(self, record: Record) -> Record:
        """It is called before each record is saved, and may add warnings to it."""

    @abc.abstractmethod
    def allows(self, point: Point) -> bool: ...

    @abc.abstractmethod
    def why_split_matters(self, record: Record) -> str | None: ...

    @abc.abstractmethod
    def splits_alike(self, winner: Record, size: int) -> bool:
        """Whether a step has the same samples at `size` as at the winner's."""

    @abc.abstractmethod
    def stands_for_its_point(self, record: Record) -> bool: ...

    def checks_split_first(self) -> bool:
        """Whether another batch size is so likely to train otherwise that it is checked first."""
        return False

    def learn_lengths(self, longest: int) -> None:
        raise NotImplementedError("Only a plan that searches token budgets is told this.")

    def reference(self, point: Point, samples: int | None = None) -> Trial:
        """The untouched model at the point's size."""
        return self.to_compare(point, samples)[0]

    def _spelt_alike(self, values: list[Setting]) -> list[Setting]:
        """The search knows `true`, and not `True`. A script gets its values as they were typed."""
        if values[0].key not in self._request.placeholders:
            values = [
                dataclasses.replace(s, text=spell(s.value)) if isinstance(s.value, bool) else s
                for s in values
            ]
        return list({each.label: each for each in values}.values())

    def _with(self, key: str, label: str) -> Trial:
        return self.trial(self.start_point.but(None, **{key: label}), None)

    def baseline(self, *extra: Setting) -> Trial:
        """What the winner's gain is measured against."""
        return self.trial(self.start_point, None, *extra)

    @property
    def every_size(self) -> tuple[int, ...]:
        """Whether or not the batch is held."""
        return self._batches.sizes

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.hold.size,) if self.hold else self._batches.sizes

    @property
    def may_hold_batch(self) -> bool:
        """Whether the study may fix the batch size. It may not if the user listed the sizes."""
        return len(self.sizes) > 1 and not self.gives(self.size_key)

    def size_to_hold(self, records: Sequence[Record]) -> int:
        """The start's. If that is only our default and did not run, the first size that did."""
        ran = (self.point_of(each).size for each in records if each.ok and each.study)
        size = self._start_size if self._start_is_given else next(ran, self._start_size)
        return at_most(self.sizes, size)

    def gives(self, key: str) -> bool:
        return self._request.gives(key)

    @property
    def start_point(self) -> Point:
        return Point(self._start_size, self._start_variant())

    def _read_start(self, *keys: str) -> dict[str, Setting]:
        given, allowed = flatten(self.tune.start), (self.size_key, *keys)
        for key in given:
            if key not in allowed:
                raise BadInput(
                    f"tune.start.{key} is not a searched setting. {nearest(key, allowed)}"
                )
            if self._request.gives(key) and not (key == "token_budget" and self.searches_budget):
                raise BadInput(f"tune.start.{key} contradicts {key}, which the study holds fixed.")
        return {key: Setting.of(key, value) for key, value in given.items()}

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
        variant = {
            key: label for key, label in self._searched_by_default().items() if not self.gives(key)
        }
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
        spec, start, situation = (
            self.start.spec,
            self.start_point,
            self.job.situation(facts, on_gpu),
        )
        choices = {key: self._choices(key, first, situation) for key, first in start.variant}
        return Space(
            sizes=self.sizes,
            choices=choices,
            start=start.but(at_most(self.sizes, start.size)),
            on_gpu=on_gpu,
            always_compiles=None if "compile" in choices else spec.compile.scope,
            always_has_workers="data.workers" not in choices and spec.data.workers > 0,
            compiles_side_by_side=self.job.has_our_loop
            and on_gpu
            and spec.parallel.world_size == 1,
            explains=self.tune.explain,
            priors=priors_in(situation),
            light_samples=not situation.has_large_head,
            # In no recorded grid did a language model's samples get slower on a GPU, unless padded.
            is_smooth=on_gpu and situation.has_large_head and not situation.is_padded,
            listed=tuple(key for key in choices if key in self._lists),
            placeholders=frozenset(self._request.placeholders),
            allows=self.allows,
        )

    def _candidates(self, setting: SpeedSetting, situation: Situation) -> list[str]:
        """The labels that are searched unasked."""
        holds_workers = self.gives("data.workers") and "data.workers" not in self._lists
        if setting is PREFETCH and holds_workers and not self.start.spec.speed["data.workers"]:
            return []
        return [spell(each) for each in setting.candidates(situation)] if setting.candidates else []

    def _setting(self, key: str, label: str) -> Setting:
        given = [*self._lists.get(key, ()), *filter(None, [self._start.get(key)])]
        for setting in given:
            if setting.label == label:
                return setting
        return parse_override(f"{key}={label}", self._request.composer.loader)[0]

    def _value(self, key: str, label: str) -> Any:
        """The checked value that a label stands for, if its key is a speed setting."""
        return self._with(key, label).spec.speed.get(key, label)


def priors_in(situation: Situation) -> dict[str, Effect]:
    return {k: v for each in SETTINGS.values() for k, v in each.priors_for(situation).items()}


def at_most(sizes: Sequence[int], wanted: float) -> int:
    return max((size for size in sizes if size <= wanted), default=sizes[0])
