"""Which points are worth measuring next.

The search climbs: it finds the best size for the best variant, tries each setting's other values
one at a time, and follows up on whatever the cost model says could still win. It is a function of
the history alone, so a resumed study goes on where it stopped.
"""

import math
from collections.abc import Iterator

from sweep.tuning.model import CostModel, distance
from sweep.tuning.space import History, Point, Space, Variant

_WORTH = 1.01  # a smaller gain is lost in the noise
_FURTHEST_JUMP = 8
_RECOMPUTE_COST = 0.2  # the least share of a step that checkpointing every layer adds
_LEAN = {"fused_loss": "true", "activation_checkpointing": "true", "allocator": "expandable"}
_CHECKPOINTING = "activation_checkpointing"


def propose(space: Space, history: History) -> list[Point]:
    """The next candidates, most promising first. They can be compiled together."""
    if space.start not in history:
        return [space.start]
    fitting = [point for point, seen in history.items() if seen.ok]
    if not fitting:
        return _first_fit(space, history)
    climb = _Climb(space, history, max(fitting, key=lambda point: history[point].rate))
    for stage in (climb.likely, climb.larger, climb.others, climb.follow_ups, climb.between):
        if points := [point for point in dict.fromkeys(stage()) if point not in history]:
            return points
    return []


def _first_fit(space: Space, history: History) -> list[Point]:
    """Go smaller, then leaner."""
    start, smallest = space.start, space.sizes[0]
    quarter = max((size for size in space.sizes if size <= start.size / 4), default=smallest)
    candidates = [start.but(quarter), start.but(smallest)]
    if history[start].status == "unsupported":
        candidates = []
    statuses = {seen.status for seen in history.values()}
    base = start.but(smallest) if "oom" in statuses else start
    if "oom" in statuses:
        lean = {k: value for k, value in _LEAN.items() if value in space.choices.get(k, ())}
        everything = base.but(None, **lean)
        candidates += [base.but(None, **{key: value}) for key, value in lean.items()][:1]
        candidates.append(everything)
        base = base if everything in history and history[everything].status != "oom" else everything
    elif "error" in statuses:  # BatchNorm and contrastive losses fail on small batches
        candidates.append(
            start.but(space.sizes[min(len(space.sizes) - 1, space.sizes.index(start.size) + 2)])
        )
    for key, values in space.choices.items():
        saves_memory = key in ("precision", "optimizer") or (key == "compile" and "oom" in statuses)
        if saves_memory or "unsupported" in statuses:
            candidates += [base.but(None, **{key: value}) for value in values if not _graphs(value)]
    return [point for point in candidates if point not in history][:1]


def _graphs(value: str) -> bool:
    return value.endswith("reduce-overhead")


def _share(value: str) -> float:
    return {"false": 0.0, "true": 1.0}.get(value) if value in ("true", "false") else float(value)  # type: ignore[return-value]


class _Climb:
    def __init__(self, space: Space, history: History, best: Point) -> None:
        self._space, self._history, self._best = space, history, best
        self._model = CostModel(history)
        self._rate = history[best].rate

    def likely(self) -> Iterator[Point]:
        point = self._best.but(None, **self._space.likely)
        if not any(set(self._space.likely.items()) <= set(v) for v in self._model.curves):
            yield point.but(self._next_larger(self._best.variant) or point.size)

    def larger(self) -> Iterator[Point]:
        if size := self._next_larger(self._best.variant):
            yield self._best.but(size)

    def _peak(self, variant: Variant) -> tuple[int, float]:
        return max(self._model.curves[variant].items(), key=lambda item: item[1])

    def _next_larger(self, variant: Variant) -> int | None:
        """Towards the most that fits, unless a larger size has already proved slower."""
        curve, (size, _) = self._model.curves[variant], self._peak(variant)
        wall = min((other for other in curve if other > size), default=math.inf)
        if curve.get(wall):  # type: ignore[call-overload]
            return None
        room = [
            other
            for other in self._space.sizes
            if size < other < wall and self._model.may_fit(Point(other, variant))
        ]
        if not room or self._model.gain(variant, size, room[-1]) < 1.002:
            return None
        if wall < math.inf:
            return room[len(room) // 2]
        near = [other for other in room if other <= size * _FURTHEST_JUMP] or room[:1]
        cap = self._model.cap_bytes
        safe = [other for other in near if (self._model.memory(Point(other, variant)) or 0) <= cap]
        return (safe or near[:1])[-1]

    def _size_above(self) -> int | None:
        """The next size up, if memory is what rules it out."""
        best = self._best
        above = [size for size in self._space.sizes if size > best.size]
        if not above:
            return None
        seen = self._history.get(best.but(above[0]))
        blocked = seen.status == "oom" if seen else not self._model.may_fit(best.but(above[0]))
        return above[0] if blocked else None

    def others(self) -> Iterator[Point]:
        for key, values in self._space.choices.items():
            for value in values:
                point = self._best.but(None, **{key: value})
                if point.variant not in self._model.curves and (size := self._size_for(key, value)):
                    yield point.but(size)

    def _size_for(self, key: str, value: str) -> int | None:
        """Where to try one changed setting, or None if it cannot win."""
        best, above = self._best, self._size_above()
        if key == _CHECKPOINTING and _share(value) > _share(best[key]):
            if above is None:
                return None
            reach = max(size for size in self._space.sizes if size <= max(above, best.size * 4))
            cost = 1 + _RECOMPUTE_COST * (_share(value) - _share(best[key]))
            return above if self._model.gain(best.variant, best.size, reach) > cost else None
        if (key, value) == ("allocator", "expandable"):
            pays = above and self._model.gain(best.variant, best.size, above) > 1.005
            return above if above and pays and self._model.may_fit(best.but(above)) else None
        host_share = self._history[best].host_share
        if key == "compile" and _graphs(value) and host_share is not None and host_share < 0.5:
            return None
        return best.size if self._may_help(key, value) else None

    def _may_help(self, key: str, value: str) -> bool:
        """Judge by the most similar pair of variants that differ in this setting alone."""
        best, curves = self._best, self._model.curves
        for variant in sorted(curves, key=lambda variant: distance(variant, best.variant)):
            twin = Point(1, variant).but(None, **{key: best[key]}).variant
            if dict(variant)[key] != value or twin not in curves or not self._peak(twin)[1]:
                continue
            size, rate = self._peak(variant)
            if not rate:
                return self._history[Point(size, variant)].status == "oom"
            ratio = rate / (curves[twin].get(size) or self._peak(twin)[1])
            # The gains of compiling and fusing depend on the size and on each other.
            moved = size != best.size or dict(variant).get("compile") not in (
                value,
                dict(best.variant).get("compile"),
            )
            return ratio > (0.9 if moved and key != "attention" else _WORTH)
        return True

    def follow_ups(self) -> Iterator[Point]:
        """Other variants that could win at another size."""
        model = self._model
        for variant, curve in model.curves.items():
            if variant == self._best.variant or distance(variant, self._best.variant) > 2:
                continue
            size, rate = self._peak(variant)
            if not rate:
                yield from self._after_failure(variant, curve)
            elif larger := self._next_larger(variant):
                fitting = [s for s in self._space.sizes if model.may_fit(Point(s, variant))]
                wall = min((s for s in curve if s > size), default=math.inf)
                reach = max(s for s in fitting if s < wall and s <= max(larger, size * 8))
                hope = max(model.gain(variant, size, goal) for goal in (larger, reach))
                if rate * hope > self._rate * _WORTH:
                    yield Point(larger, variant)

    def _after_failure(self, variant: Variant, curve: dict[int, float]) -> Iterator[Point]:
        smallest, best = min(curve), self._best
        failure = self._history[Point(smallest, variant)]
        below = [size for size in self._space.sizes if size < smallest]
        tries = 3 if failure.status == "oom" else 2
        only_saves_memory = distance(variant, best.variant) == 1 and smallest > best.size
        if failure.status == "unsupported" or len(curve) >= tries or not below or only_saves_memory:
            return
        size = max((size for size in below if size <= smallest * 0.7), default=below[0])
        if self._model.gain(best.variant, best.size, size) > 0.7 or len(curve) == 1:
            yield Point(min(size, best.size), variant)

    def between(self) -> Iterator[Point]:
        """Throughput can fall as the size grows, so halve the gaps on both sides of the best."""
        best = self._best
        curve, sizes = self._model.curves[best.variant], self._space.sizes
        lower = max((size for size in curve if size < best.size), default=0)
        upper = min((size for size in curve if size > best.size), default=None)
        for end, gap in (
            (lower, [size for size in sizes if lower < size < best.size]),
            (
                upper,
                [size for size in sizes if upper and curve[upper] and best.size < size < upper],
            ),
        ):
            if not gap:
                continue
            if not end:
                yield best.but(min(gap, key=lambda size: abs(size - best.size / 2)))
            elif curve[end] * _WORTH < self._rate or not 0.5 <= end / best.size <= 2:
                yield best.but(gap[len(gap) // 2])
