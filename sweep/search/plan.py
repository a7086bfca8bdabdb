"""What a study may change, and how a point becomes a configuration."""

import math
from collections.abc import Sequence
from typing import Any

from sweep.base.checking import Count, build, check
from sweep.base.errors import BadInput, nearest
from sweep.base.tree import flatten
from sweep.catalog.spec import Tune
from sweep.config.batches import MAX_GLOBAL_BATCH
from sweep.config.overrides import Setting
from sweep.config.request import Request, Trial
from sweep.records.record import Facts, Record
from sweep.search.space import Point, Space, next_above

SIZES = ("batch_size", "token_budget")
SEARCHED = ("compile", "fused_loss", "attention", "activation_checkpointing", "allocator")
ON_REQUEST = ("precision", "optimizer")  # these change the maths
_BATCH = (*SIZES, "accumulation", "global_batch_size")
_PLAIN = ("false", "auto", "default")  # left out of labels and commands
_VALUES = {"true": True, "false": False, "0.5": 0.5}


class StudyPlan:
    """`searched` names the keys whose lists the study chooses among."""

    def __init__(self, request: Request, settings: Sequence[Setting], searched: Sequence[str]):
        self._request = request
        self._lists = {key: request.axes[key] for key in searched}
        self._fixed = [s for s in settings if s.key not in (*_BATCH, *searched)]
        raw = request.composer.compose(settings)
        self.tune = build(Tune, raw["tune"], "tune")
        self._world = check(Count, raw["parallel"].get("world_size"), "parallel.world_size")
        by_budget = raw["token_budget"] is not None
        self.size_key = SIZES[by_budget]
        self._accumulation = check(Count | None, raw["accumulation"], "accumulation")
        self._totals = _range(raw["global_batch_size"])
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
        self._start = self._read_start(flatten(self.tune.start))
        self._sizes = self._given_sizes(raw)
        wanted = self._start.pop(self.size_key, None)
        if wanted and wanted.value not in self._sizes and not self.searches_budget:
            if self.accumulation(check(Count, wanted.value, "tune.start.batch_size")) is None:
                raise BadInput(f"tune.start.{wanted} does not divide global_batch_size.")
            self._sizes = tuple(sorted({*self._sizes, wanted.value}))
        default = wanted.value if wanted else raw["batch_size"] if not by_budget else math.inf
        self._start_size = wanted.value if wanted else _at_most(self._sizes, default)
        self._start_is_given = wanted is not None
        self.start = self.trial(self.start_point, None)
        for key, values in self._lists.items():  # find a bad value now, not in its trial
            for setting in values if key not in SIZES else ():
                self.trial(self.start_point.but(None, **{key: setting.label}), None)

    def gives(self, key: str) -> bool:
        return self._request.gives(key)

    @property
    def start_point(self) -> Point:
        return Point(self._start_size, self._start_variant())

    def _read_start(self, given: dict[str, Any]) -> dict[str, Setting]:
        allowed = (self.size_key, *SEARCHED)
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
            return (2**30,)  # holds any example; `learn_lengths` replaces it
        if self._request.gives(key):
            values = [s.value for s in self._lists[key]] if key in self._lists else [raw[key]]
            sizes = sorted({check(Count, value, key) for value in values})
            for size in sizes:
                if self.accumulation(size) is None and key == "batch_size":
                    total = self._totals[0] if self._totals else None
                    batch = {
                        key: size,
                        "accumulation": self._accumulation,
                        "global_batch_size": total,
                    }
                    self._request.trial([*self._fixed, *(Setting.of(*i) for i in batch.items())])
            return tuple(sizes)
        limit, totals = self.tune.max_batch_size, self._totals
        exact = totals is not None and totals[0] == totals[1]
        ladder = {base * 2**power for base in (1, 3) for power in range(25)} - {3, 6}
        ends = {end // self._world // n for end in totals or () for n in (self._accumulation or 1,)}
        candidates = range(1, limit + 1) if exact else sorted((ladder | ends) - {0})
        sizes = [size for size in candidates if size <= limit and self.accumulation(size)]
        if not sizes:
            raise BadInput(
                f"No batch_size up to {limit} gives global_batch_size={raw['global_batch_size']} "
                f"with parallel.world_size={self._world} and accumulation={self._accumulation}."
            )
        return tuple(sizes)

    def size_above(self, size: int) -> int | None:
        return next_above(size, self._sizes)

    def point_of(self, record: Record) -> Point:
        assert record.study is not None
        size = int(record.study.point[self.size_key])
        return Point(
            size, tuple((key, record.study.point[key]) for key, _ in self._start_variant())
        )

    def accumulation(self, size: int) -> int | None:
        """The most that goes with `size`; None if none does, or under a token budget."""
        if self.size_key == "token_budget":
            return None
        unit = size * self._world
        low, high = self._totals or (1, MAX_GLOBAL_BATCH)
        most = high // unit if self._totals else min(self.tune.max_accumulation, high // unit)
        count = self._accumulation or most
        return count if count and low <= count * unit <= high else None

    def _start_variant(self) -> tuple[tuple[str, str], ...]:
        defaults = dict.fromkeys(SEARCHED, "false") | {"attention": "auto", "allocator": "default"}
        variant = {key: value for key, value in defaults.items() if not self._request.gives(key)}
        variant |= {key: setting.label for key, setting in self._start.items()}
        variant |= {key: values[0].label for key, values in self._lists.items() if key not in SIZES}
        return tuple(variant.items())

    def identity(self) -> dict[str, str]:
        """What a resumed study must share with this one."""
        lists = {key: ",".join(s.label for s in values) for key, values in self._lists.items()}
        free = {key: "any" for key, _ in self._start_variant()}
        ranges = {"sizes": str(self._sizes), "totals": str((self._totals, self._accumulation))}
        return {f"searched {key}": value for key, value in (free | lists | ranges).items()}

    def space(self, facts: Facts | None, on_gpu: bool) -> Space:
        """Only the settings that apply to this model and this device."""
        known = facts or Facts(parameters=0, trainable_parameters=0)
        compiles = ["false", *["blocks"] * known.has_layers, "true"]
        compiles += ["blocks-lean"] * (on_gpu and known.has_layers)
        if on_gpu and not known.varied_shapes and self.start.spec.parallel.kind != "fsdp":
            compiles += ["blocks-reduce-overhead"] * known.has_layers + ["reduce-overhead"]
        packs = self.start.spec.data.batching == "pack"
        kernels = ["cudnn", "flash"] * (on_gpu and known.has_attention and not packs)
        possible = {
            "compile": compiles,
            "fused_loss": ["true"] * known.has_head,
            "attention": kernels,
            "activation_checkpointing": ["0.5", "true"] * known.has_layers,
            "allocator": ["expandable"] * on_gpu,
        }
        start, choices = self.start_point, {}
        for key, value in start.variant:
            listed = [setting.label for setting in self._lists.get(key, ())]
            choices[key] = tuple(dict.fromkeys([value, *(listed or possible[key])]))
        return Space(
            sizes=self._sizes,
            choices=choices,
            start=start,
            on_gpu=on_gpu,
            always_compiles="compile" not in choices and self.start.spec.compile.enabled,
        )

    def learn_lengths(self, longest: int) -> None:
        """With token_budget=auto, the budgets run from the longest example to a whole step."""
        assert self._totals is not None
        most = longest * min(self._totals[0] // self._world, self.start.spec.data.max_items)
        sizes = {longest, most, *(2**power for power in range(31) if longest < 2**power < most)}
        if not self._start_is_given:
            self._start_size = _at_most(sorted(sizes), 8 * longest)
        self._sizes = tuple(sorted({*sizes, self._start_size}))

    def trial(self, point: Point, accumulation: int | None, *extra: Setting) -> Trial:
        """`accumulation` may be a screening trial's short one. None: that of the start."""
        batch: dict[str, Any] = {self.size_key: point.size}
        if self.size_key == "token_budget":
            batch["global_batch_size"] = self._totals and self._totals[0]
        else:
            count = accumulation or (1 if self.open_batch else self.accumulation(point.size)) or 1
            batch |= {"accumulation": count, "global_batch_size": point.size * count * self._world}
        every = [self._setting(key, value) for key, value in point.variant]
        chosen = [s for s in every if s.key in self._lists or s.label not in _PLAIN]
        settings = [*self._fixed, *(Setting.of(*item) for item in batch.items()), *chosen, *extra]
        varied = [self.size_key, "accumulation", *(setting.key for setting in chosen)]
        return self._request.trial(settings, varied)

    def _setting(self, key: str, label: str) -> Setting:
        given = [*self._lists.get(key, ()), *filter(None, [self._start.get(key)])]
        default = Setting(key, _VALUES.get(label, label), label)
        return next((setting for setting in given if setting.label == label), default)


def _at_most(sizes: Sequence[int], wanted: float) -> int:
    return max((size for size in sizes if size <= wanted), default=sizes[0])


def _range(value: Any) -> tuple[int, int] | None:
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
