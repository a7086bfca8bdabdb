"""The search's vocabulary: points, what was seen at them, and the space that they span."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sweep.catalog.declaration import SpeedSetting
from sweep.catalog.settings import SCRIPT_SETTINGS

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
    rate: float = 0.0
    peak_bytes: float | None = None
    fixed_bytes: float | None = None  # the part that does not depend on the size
    cap_bytes: float | None = None
    host_share: float | None = None

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass(frozen=True, kw_only=True)
class Space:
    """Every size with every choice for each setting. It is far too large to list."""

    sizes: tuple[int, ...]  # ascending
    choices: dict[str, dict[str, Any]]  # for each key, its checked values by their labels
    start: Point
    on_gpu: bool
    always_compiles: bool = False  # the user has fixed a compile mode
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

    def _scopes(self, pairs: Iterable[tuple[str, str]]) -> set[str]:
        scopes = (
            self.declaration(key).compile_scope(self.choices[key][label]) for key, label in pairs
        )
        return set(filter(None, scopes))

    def compiles(self, point: Point) -> bool:
        return self.always_compiles or bool(self._scopes(point.variant))

    def compiles_slowly(self, point: Point) -> bool:
        """The whole model, where one layer might do: that takes about four times as long."""
        every = ((key, label) for key, labels in self.choices.items() for label in labels)
        return "model" in self._scopes(point.variant) and "blocks" in self._scopes(every)


def declaration(key: str) -> SpeedSetting:
    return SCRIPT_SETTINGS.get(key) or _unknown(key)


@functools.cache
def _unknown(key: str) -> SpeedSetting:
    """Of a key that is not a speed setting, nothing is known but its name."""
    return SpeedSetting(
        key=key, title=key, values=Any, stage=None, changes_state=True, may_fit=lambda value: True
    )


History = dict[Point, Seen]


def next_above(size: int, sizes: tuple[int, ...]) -> int | None:
    return min((each for each in sizes if each > size), default=None)
