"""The search's vocabulary: points, what was seen at them, and the space that they span."""

from dataclasses import dataclass

Variant = tuple[tuple[str, str], ...]  # every searched setting but the size, as key and value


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
    sizes: tuple[int, ...]  # ascending
    choices: dict[str, tuple[str, ...]]
    start: Point
    on_gpu: bool
    always_compiles: bool = False  # the user has fixed a compile mode

    def compiles(self, point: Point) -> bool:
        return self.always_compiles or dict(point.variant).get("compile", "false") != "false"

    def compiles_slowly(self, point: Point) -> bool:
        """The whole model, where one layer might do: that takes about four times as long."""
        by_blocks = [mode for mode in self.choices.get("compile", ()) if mode.startswith("blocks")]
        mode = dict(point.variant).get("compile")
        return bool(by_blocks) and mode not in ("false", *by_blocks)


History = dict[Point, Seen]


def next_above(size: int, sizes: tuple[int, ...]) -> int | None:
    return min((each for each in sizes if each > size), default=None)
