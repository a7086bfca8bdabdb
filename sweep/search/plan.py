"""What a study may change, and how a point becomes a configuration."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from sweep.base.checking import Count, build, check, spell
from sweep.base.errors import BadInput, nearest
from sweep.base.tree import flatten, lookup
from sweep.catalog.declaration import Effect, Situation
from sweep.catalog.settings import SETTINGS
from sweep.catalog.spec import Tune, situation_of
from sweep.config.batches import MAX_GLOBAL_BATCH
from sweep.config.overrides import Setting, parse_override
from sweep.config.request import Request, Trial
from sweep.records.record import Facts, Record
from sweep.search.space import Point, Space, Variant, next_above

SIZES = ("batch_size", "token_budget")
SEARCHED = tuple(key for key, setting in SETTINGS.items() if setting.candidates)  # unasked
_BATCH = (*SIZES, "accumulation", "global_batch_size")
_SPLITTING = ("accumulation", "global_batch_size", "parallel", "parallel.world_size")
# Without an exact global batch, the sizes are the powers of two and, from 12, those halfway.
_LADDER = {base * 2**power for base in (1, 3) for power in range(25)} - {3, 6}
_ANY_BUDGET = 2**30  # holds any example, until `learn_lengths` knows the longest
_START_EXAMPLES = 8  # the default batch_size, for a first token budget of as many longest examples


class _Split(NamedTuple):
    """What a step's samples are divided by. A listed key may give each variant another."""

    ranks: int
    accumulation: int | None
    totals: tuple[int, int] | None  # the least and the most samples in a step


class StudyPlan:
    """`searched` names the keys whose lists the study chooses among.

    Attributes:
        notes: What the user should know about the search.
    """

    def __init__(self, request: Request, settings: Sequence[Setting], searched: Sequence[str]):
        self._read_lists(request, settings, searched)
        raw = request.compose(settings)
        self.tune = build(Tune, raw["tune"], "tune")
        self._world = check(Count, raw["parallel"].get("world_size"), "parallel.world_size")
        by_budget = raw["token_budget"] is not None
        self.size_key = "token_budget" if by_budget else "batch_size"
        self._accumulation = check(Count | None, raw["accumulation"], "accumulation")
        self._totals = batch_range(raw["global_batch_size"])
        # As in a single trial, a file's accumulation yields to the command line's batch settings.
        if self._totals and "accumulation" not in request.axes and request.axes.keys() & _BATCH:
            self._accumulation = None
        if by_budget and "batch_size" in request.axes:
            raise BadInput("token_budget stands in place of batch_size; give only one of them.")
        if by_budget and not (self._totals and self._totals[0] == self._totals[1]):
            raise BadInput("To tune with token_budget, give global_batch_size: samples in a step.")
        if by_budget and self._accumulation:
            raise BadInput("With token_budget the micro-batches vary; leave accumulation out.")
        self.searches_budget = raw["token_budget"] == "auto"
        self.open_batch = self._totals is None and self._accumulation is None
        self._defaults = _defaults_in(raw, searched)
        self._start = self._read_start(flatten(self.tune.start), *self._defaults)
        self._splits.update(self._listed_splits(settings))
        self._sizes = self._given_sizes(raw)
        wanted = self._start.pop(self.size_key, None)
        if wanted and wanted.value not in self._sizes and not self.searches_budget:
            if self.accumulation(check(Count, wanted.value, "tune.start.batch_size")) is None:
                raise BadInput(f"tune.start.{wanted} does not divide global_batch_size.")
            self._sizes = tuple(sorted({*self._sizes, wanted.value}))
        default = math.inf if by_budget else raw["batch_size"]
        usable = [size for size in self._sizes if by_budget or self.accumulation(size)]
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
        self._splits: dict[Variant, _Split] = {}
        self.lists_steps = bool({"accumulation", "global_batch_size"} & {*searched})
        self.notes: list[str] = []
        self._most_samples = MAX_GLOBAL_BATCH  # in a step, where the user has not said how many

    def _spelt_alike(self, values: list[Setting]) -> list[Setting]:
        """The search knows `true`, and not `True`. A script gets its values as they were typed."""
        script = self._request.script
        if not (script and values[0].key in script.placeholders):
            values = [
                dataclasses.replace(s, text=spell(s.value)) if isinstance(s.value, bool) else s
                for s in values
            ]
        return list({each.label: each for each in values}.values())

    def _listed_splits(self, settings: Sequence[Setting]) -> dict[Variant, _Split]:
        splits = {}
        lists = [self._lists[key] for key in self._lists if key in _SPLITTING]
        for chosen in itertools.product(*lists) if lists else ():
            raw = self._request.compose([*settings, *chosen])
            own = check(Count | None, raw["accumulation"], "accumulation")
            splits[tuple((each.key, each.label) for each in chosen)] = _Split(
                ranks=check(Count, raw["parallel"].get("world_size"), "parallel.world_size"),
                accumulation=self._accumulation and own,
                totals=batch_range(raw["global_batch_size"]),
            )
        return splits

    def _split(self, variant: Variant | None) -> _Split:
        """Without a variant, that of the start."""
        for pairs, split in self._splits.items():
            if variant is None or set(pairs) <= set(variant):
                return split
        return _Split(self._world, self._accumulation, self._totals)

    def _fits_a_split(self, size: int) -> bool:
        return any(self.accumulation(size, variant) for variant in self._splits or [()])

    def allows(self, point: Point) -> bool:
        by_budget = self.size_key == "token_budget"
        return by_budget or not self._splits or bool(self.accumulation(point.size, point.variant))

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
            self._stay_within(record.facts.epoch_samples)
        return record

    def _stay_within(self, examples: int) -> None:
        """A larger step would hold some examples twice. What the user asks for still stands."""
        exact = self._totals is not None and self._totals[0] == self._totals[1]
        if exact or self._splits or self._most_samples == examples:
            return
        least = max(self._totals[0] if self._totals else 0, self._world * (self._accumulation or 1))
        if self.gives("batch_size"):
            least = max(least, self._sizes[0] * self._world * (self._accumulation or 1))
        self._most_samples = max(examples, least)
        whole = self._most_samples // self._world // (self._accumulation or 1)
        sizes = {*self._sizes} if self.gives("batch_size") else {*self._sizes, whole}
        limit = max(self.tune.max_batch_size, self._sizes[-1])
        if usable := sorted(size for size in sizes if size <= limit and self.accumulation(size)):
            self._sizes = tuple(usable)
        else:
            self._most_samples = MAX_GLOBAL_BATCH

    def stands_for_its_point(self, record: Record) -> bool:
        """Without accumulation there is one set of gradients fewer, which understates memory."""
        if self.point_of(record).size not in self._sizes:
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

    def _given_sizes(self, raw: dict[str, Any]) -> tuple[int, ...]:
        key = self.size_key
        if self.searches_budget:
            return (_ANY_BUDGET,)
        if self._request.gives(key):
            values = [s.value for s in self._lists[key]] if key in self._lists else [raw[key]]
            sizes = sorted({check(Count, value, key) for value in values})
            if key == "batch_size" and not any(map(self._fits_a_split, sizes)):
                total = self._totals[0] if self._totals else None
                batch = {
                    key: sizes[0],
                    "accumulation": self._accumulation,
                    "global_batch_size": total,
                }
                # This raises, and says which batch sizes would do.
                self._request.trial([*self._fixed, *(Setting.of(*i) for i in batch.items())])
            return self._without_misfits(sizes) if key == "batch_size" else tuple(sizes)
        return self._possible_sizes()

    def _without_misfits(self, sizes: Sequence[int]) -> tuple[int, ...]:
        total = " to ".join(map(str, dict.fromkeys(self._totals or ())))
        kept = tuple(filter(self._fits_a_split, sizes))
        misfits = ",".join(str(size) for size in sizes if size not in kept)
        problem = f"batch_size={misfits} cannot give the global batch{total and f' of {total}'}"
        if not kept:
            raise BadInput(f"{problem}; list other sizes.")
        if misfits:
            self.notes.append(f"{problem}, and is skipped.")
        return kept

    def _possible_sizes(self) -> tuple[int, ...]:
        limit, totals = self.tune.max_batch_size, self._totals
        exact = totals is not None and totals[0] == totals[1]
        ends = {end // self._world // (self._accumulation or 1) for end in totals or ()}
        candidates = range(1, limit + 1) if exact else sorted((_LADDER | ends) - {0})
        sizes = [size for size in candidates if size <= limit and self._fits_a_split(size)]
        if not sizes:
            wanted = totals[0] if totals and exact else totals and list(totals)
            raise BadInput(
                f"No batch_size up to {limit} gives global_batch_size={wanted} "
                f"with parallel.world_size={self._world} and accumulation={self._accumulation}."
            )
        return tuple(sizes)

    def leanest_size(self, size: int | None) -> Point:
        """The start at `size`, or else at the smallest that the study may try."""
        return self.start_point.but(size or self._sizes[0])

    def command_with(self, settings: Sequence[Setting]) -> str:
        return self._request.command_with("tune", settings)

    def size_above(self, size: int) -> int | None:
        return next_above(size, self._sizes)

    def point_of(self, record: Record) -> Point:
        assert record.study is not None
        stored = record.study.point  # it lacks the settings that came after its release
        variant = tuple((key, stored.get(key, start)) for key, start in self._start_variant())
        return Point(int(stored[self.size_key]), variant)

    def accumulation(self, size: int, variant: Variant | None = None) -> int | None:
        """The most that goes with `size`; None if none does, or under a token budget."""
        if self.size_key == "token_budget":
            return None
        ranks, held, totals = self._split(variant)
        unit, (low, high) = size * ranks, totals or (1, MAX_GLOBAL_BATCH)
        high = min(high, self._most_samples)
        most = high // unit if totals else min(self.tune.max_accumulation, high // unit)
        count = held or most
        return count if count and low <= count * unit <= high else None

    def _start_variant(self) -> tuple[tuple[str, str], ...]:
        variant = {key: label for key, label in self._defaults.items() if not self.gives(key)}
        variant |= {key: setting.label for key, setting in self._start.items()}
        variant |= {key: values[0].label for key, values in self._lists.items() if key not in SIZES}
        return tuple(variant.items())

    def identity(self) -> dict[str, str]:
        """What a resumed study must share with this one."""
        lists = {key: ",".join(s.label for s in values) for key, values in self._lists.items()}
        free = {key: "any" for key, _ in self._start_variant() if "." not in key}
        ranges = {"sizes": str(self._sizes), "totals": str((self._totals, self._accumulation))}
        return free | lists | ranges

    def space(self, facts: Facts | None, on_gpu: bool) -> Space:
        """Only the settings that apply to this model and this device."""
        spec, start = self.start.spec, self.start_point
        situation = situation_of(spec, facts, on_gpu)
        choices = {}
        for key, first in start.variant:
            labels = [each.label for each in self._lists.get(key, ())]
            if not labels and (candidates := SETTINGS[key].candidates):
                labels = [spell(value) for value in candidates(situation)]
            choices[key] = {label: self._value(key, label) for label in [first, *labels]}
        return Space(
            sizes=self._sizes,
            choices=choices,
            start=start.but(_at_most(self._sizes, start.size)),
            on_gpu=on_gpu,
            always_compiles=None if "compile" in choices else spec.compile.scope,
            compiles_side_by_side=on_gpu and spec.parallel.world_size == 1,
            explains=self.tune.explain,
            priors=priors_in(situation),
            listed=tuple(key for key in choices if key in self._lists),
            allows=self.allows,
        )

    def to_compare(self, point: Point, samples: int | None) -> tuple[Trial, Trial] | None:
        """The point without and with its changes to the model, or None if it has none.

        A step has `samples` on each rank. Loader workers would draw other random numbers.
        """
        count = samples // point.size if samples and self.size_key == "batch_size" else None
        extra = [Setting.of("memory_cap", None), Setting.of("data.workers", 0)]
        changed = self.trial(point, count, *extra)
        undone = [
            self._setting(key, setting.default_label)
            for key, setting in SETTINGS.items()
            if setting.is_checked and not setting.is_default(changed.spec.speed[key])
        ]
        return (self.trial(point, count, *undone, *extra), changed) if undone else None

    def learn_lengths(self, longest: int) -> None:
        """With token_budget=auto, the budgets run from the longest example to a whole step."""
        assert self._totals is not None
        most = longest * min(self._totals[0] // self._world, self.start.spec.data.max_items)
        sizes = {longest, most, *(2**power for power in range(31) if longest < 2**power < most)}
        if not self._start_is_given:
            self._start_size = _at_most(sorted(sizes), _START_EXAMPLES * longest)
        self._sizes = tuple(sorted({*sizes, self._start_size}))

    def trial(self, point: Point, accumulation: int | None, *extra: Setting) -> Trial:
        """`accumulation` may be a screening trial's short one. None: that of the start."""
        batch: dict[str, Any] = {self.size_key: point.size}
        ranks, _, totals = self._split(point.variant)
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


def batch_range(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    ends = [
        check(Count, end, "global_batch_size")
        for end in (value if type(value) is list else [value] * 2)
    ]
    if len(ends) != 2 or ends[0] > ends[1] or ends[1] > MAX_GLOBAL_BATCH:
        raise BadInput(
            f"global_batch_size={value} must be a number or a range [low,high], "
            f"up to the limit of {MAX_GLOBAL_BATCH:,}."
        )
    return ends[0], ends[1]
