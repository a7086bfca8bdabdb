"""What a larger cap would buy."""

from sweep.job.space import History, Point, Space, next_above
from sweep.search.choosing.cost_model import CostModel

_ROOM = 1.01  # for what the peak varies by


def larger_cap(space: Space, history: History, model: CostModel, point: Point) -> dict[str, float]:
    """A guess at the next size up, if the cap is what rules it out."""
    above = next_above(point.size, space.sizes)
    sizes_run = {each.size for each, seen in history.items() if seen.ok}
    if not above or len(sizes_run) < 2:
        return {}
    larger = point.but(above)
    if not space.allows(larger) or any(
        seen.status not in ("ok", "oom", "unsupported")
        and (each == larger or max(sizes_run) < each.size <= larger.size)
        for each, seen in history.items()
    ):
        return {}
    tried = history.get(larger)
    memory = max(model.peak_bytes(larger), (tried and tried.peak_bytes) or 0)
    if memory <= model.cap_bytes or (tried and tried.ok):
        return {}
    if tried and tried.fixed_bytes and (tried.peak_bytes or 0) > model.cap_bytes:
        memory = tried.peak_bytes or 0  # it ran whole steps, so this is what it needs
    else:
        memory = max(memory, _in_proportion(history, point, larger))
    low, high = model.gain(point, larger)
    # A device that waits for the host hides its own limit, which may lie just ahead. So the range
    # always includes no gain.
    return {
        "size": larger.size,
        "bytes": memory * _ROOM,
        "gain": min(low, 1.0),
        "gain_high": max(high, _straight_gain(history, point, larger)),
    }


def _in_proportion(history: History, point: Point, larger: Point) -> float:
    """The peak if all but the model's state grows with the size. The model's curve falls short."""
    if (seen := history.get(point)) is None or not seen.peak_bytes:
        return 0.0
    fixed = seen.fixed_bytes or 0
    return fixed + (seen.peak_bytes - fixed) * larger.size / point.size


def _straight_gain(history: History, point: Point, larger: Point) -> float:
    """Along a straight line through the last two times for a micro-batch, if there are two."""
    times = {
        each.size: each.size / seen.rate
        for each, seen in history.items()
        if seen.ok and each.variant == point.variant
    }
    below = max((size for size in times if size < point.size), default=None)
    if below is None or point.size not in times:
        return 0.0
    slope = max(0.0, (times[point.size] - times[below]) / (point.size - below))
    slowdown = 1 + slope * (larger.size - point.size) / times[point.size]
    return larger.size / point.size / slowdown
