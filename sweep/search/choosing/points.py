"""A part of the space as the rows of a table: each size of each of some variants."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from sweep.job.space import Point, Space, Variant


class Points:
    def __init__(self, space: Space, variants: Iterable[Variant]) -> None:
        self.space, self.variants = space, list(dict.fromkeys(variants))
        self._places = {variant: place for place, variant in enumerate(self.variants)}
        self.sizes = np.tile(np.array(space.sizes, dtype=float), len(self.variants))
        traits = [space.traits(variant) for variant in self.variants]
        self.traits = {
            name: np.repeat([each.get(name, 0.0) for each in traits], len(space.sizes))
            for name in sorted({name for each in traits for name in each})
        }

    def __len__(self) -> int:
        return len(self.sizes)

    def __contains__(self, point: Point) -> bool:
        return point.variant in self._places

    def __getitem__(self, row: int) -> Point:
        place, size = divmod(row, len(self.space.sizes))
        return Point(self.space.sizes[size], self.variants[place])

    def row(self, point: Point) -> int:
        sizes = self.space.sizes
        return self._places[point.variant] * len(sizes) + sizes.index(point.size)

    def rows(self, points: Iterable[Point]) -> list[int]:
        return [self.row(point) for point in points]

    def by_variant(self, function: Callable[[Variant], Any]) -> np.ndarray:
        """A column of what does not depend on the size."""
        return np.repeat([function(variant) for variant in self.variants], len(self.space.sizes))
