"""The search's vocabulary: points, what was seen at them, and the space that they span."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sweep.catalog.declaration import Effect, SpeedSetting
from sweep.catalog.settings import EVERY_SETTING
from sweep.records.record import waits_for_host
from sweep.records.verdict import Standing, preferred

Variant = tuple[tuple[str, str], ...]  # every searched setting but the size, as key and label


@dataclass(frozen=True, order=True)
class Point:
    size: int  # batch_size, or token_budget
    variant: Variant

    def but(self, size: int | None = None, **changes: str) -> "Point":
        variant = tuple((key, changes.get(key, value)) for key, value in self.variant)
        return Point(size or self.size, variant)


@dataclass(frozen=True, kw_only=True)
class Seen:
    status: str  # a record's; `oom` also where it ran only thanks to allocator retries
    refused: str | None = None  # the key that an `unsupported` trial's message begins with, if any
    failed_to_compile: bool = False
    rate: float = 0.0
    peak_bytes: float | None = None
    fixed_bytes: float | None = None  # the part that does not depend on the size
    cap_bytes: float | None = None
    host_share: float | None = None
    data_share: float = 0.0  # of a step, spent waiting for batches
    spread: float = 0.0  # of its blocks' rates
    seconds: float | None = None  # that the trial took, apart from compiling
    compile_seconds: float | None = None

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def is_host_bound(self) -> bool:
        return waits_for_host(self.host_share)


@dataclass(frozen=True, kw_only=True)
class Space:
    """Every size with every choice for each setting. It is far too large to list."""

    sizes: tuple[int, ...]  # ascending
    choices: dict[str, dict[str, Any]]  # for each key, its checked values by their labels
    start: Point
    on_gpu: bool
    always_compiles: str | None = None  # the scope, if the user has fixed a compile mode
    always_has_workers: bool = False  # the user has fixed a count above 0
    compiles_side_by_side: bool = False
    explains: bool = False  # measure what each change gave
    priors: dict[str, Effect] = field(default_factory=dict)  # those that differ for this model
    light_samples: bool = False  # as an image is, beside a sequence of tokens
    is_smooth: bool = False  # a sample takes no longer in a larger batch
    placeholders: frozenset[str] = frozenset()  # keys that mean whatever a script makes of them
    listed: tuple[str, ...] = ()  # the keys whose values the user has listed
    allows: Callable[[Point], bool] = lambda point: True  # whether its batch can be split so

    def declaration(self, key: str) -> SpeedSetting:
        return _unknown(key) if key in self.placeholders else declaration(key)

    def neighbours(self, variant: Variant) -> Iterator[Variant]:
        """The variants that differ from this one in one setting."""
        for place, (key, own) in enumerate(variant):
            for label in self.choices[key]:
                if label != own:
                    yield (*variant[:place], (key, label), *variant[place + 1 :])

    def traits(self, variant: Variant) -> dict[str, float]:
        values = {k: self.choices[k][label] for k, label in variant if k not in self.placeholders}
        found: dict[str, float] = {}
        for key, label in variant:
            setting = self.declaration(key)
            if setting.traits:
                found |= setting.traits(values[key], values)
            elif (key, label) not in self.start.variant or f"{key}={label}" in setting.priors:
                found[f"{key}={label}"] = 1.0
        return {trait: float(amount) for trait, amount in found.items() if amount}

    def changes(self, variant: Variant) -> int:
        return len(set(variant) - set(self.start.variant))

    def compile_scope(self, variant: Variant) -> str | None:
        scopes = (self.declaration(k).compile_scope(self.choices[k][label]) for k, label in variant)
        return next(filter(None, scopes), self.always_compiles)

    def has_workers(self, variant: Variant) -> bool:
        return self.always_has_workers or "workers" in self.traits(variant)

    def start_of(self, variant: Variant) -> Variant:
        """Variants for which this is equal can follow each other in one process."""
        return tuple(
            p for p in variant if p[0] in self.placeholders or declaration(p[0]).needs_start
        )

    def graph(self, point: Point) -> Point:
        """Points for which this is equal share one compilation."""
        pairs = (pair for pair in point.variant if self.declaration(pair[0]).changes_graph)
        return Point(point.size, tuple(pairs))


def declaration(key: str) -> SpeedSetting:
    return EVERY_SETTING.get(key) or _unknown(key)


@functools.cache
def _unknown(key: str) -> SpeedSetting:
    """Of a key that is not a speed setting, nothing is known but its name."""
    return SpeedSetting(
        key=key, title=key, values=Any, stage=None, changes_state=True, may_fit=lambda value: True
    )


History = dict[Point, Seen]


def leader_of(space: Space, history: History) -> Point | None:
    """The point that would win if its screening held: the simplest of the fastest."""
    standings = {
        point: Standing(seen.rate, space.changes(point.variant), seen.peak_bytes or 0)
        for point, seen in history.items()
        if seen.ok
    }
    return preferred(standings) if standings else None


def next_above(size: int, sizes: tuple[int, ...]) -> int | None:
    return min((each for each in sizes if each > size), default=None)
