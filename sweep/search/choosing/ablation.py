"""Undo each change in turn, which measures what it contributes and whether it is needed."""

from sweep.job.space import History, Point, Space
from sweep.records.verdict import TIE
from sweep.search.choosing.cost_model import CostModel

_MOST_LEADERS = 3  # as many as are confirmed by default


def without_each_change(space: Space, history: History, model: CostModel) -> list[Point]:
    """Any of the leaders may win its confirmation. One comparison serves all with that change."""
    ranked = sorted(history, key=lambda point: -history[point].rate)
    floor = history[ranked[0]].rate * (1 - TIE)
    leaders = [point for point in ranked[:_MOST_LEADERS] if history[point].rate >= floor]
    started = dict(space.start.variant)
    missing: dict[tuple[str, object], list[list[Point]]] = {}
    for leader in leaders:
        for key, value in leader.variant:
            if value != started[key]:
                undone = leader.but(None, **{key: started[key]})
                missing.setdefault((key, value), []).append(_best_of(undone, space, history, model))
        paired = any(
            point.but(space.start.size) in history
            for point, seen in history.items()
            if seen.ok and point.size == leader.size
        )
        if not paired:
            missing.setdefault(("size", leader.size), []).append([leader.but(space.start.size)])
    return list(dict.fromkeys(point for ways in missing.values() for point in min(ways, key=len)))


def _best_of(undone: Point, space: Space, history: History, model: CostModel) -> list[Point]:
    """What is left to measure: the largest size that fits, up to this one, and one above it."""
    points = [undone.but(size) for size in space.sizes if size <= undone.size]
    ran = [index for index, point in enumerate(points) if point in history and history[point].ok]
    points = points[max(ran, default=0) :]
    if failed := next((p for p in points if p in history and not history[p].ok), None):
        if history[failed].status != "oom":
            return []
        points = points[: points.index(failed)]
    fitting = [index for index, p in enumerate(points) if model.peak_bytes(p) <= model.cap_bytes]
    largest = max(fitting, default=0)
    return [point for point in points[largest : largest + 2] if point not in history]
