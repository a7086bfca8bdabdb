"""What a larger cap would buy."""

from sweep.tuning.model import CostModel
from sweep.tuning.space import History, Point, Space, next_above

_ROOM = 1.01  # so that the figure is still enough once it has been rounded


def larger_cap(space: Space, history: History, model: CostModel, point: Point) -> dict[str, float]:
    """The model's guess at the next size up, if the cap is what rules it out."""
    above = next_above(point.size, space.sizes)
    sizes_run = {each.size for each, seen in history.items() if seen.ok}
    if not above or len(sizes_run) < 2:
        return {}
    larger = point.but(above)
    if any(
        seen.status not in ("ok", "oom", "unsupported")
        and (each == larger or max(sizes_run) < each.size <= larger.size)
        for each, seen in history.items()
    ):
        return {}
    tried = history.get(larger)
    memory = max(model.peak_bytes(larger), (tried and tried.peak_bytes) or 0)
    if memory <= model.cap_bytes or (tried and tried.ok):
        return {}
    low, high = model.gain(point, larger)
    # Beyond the measured sizes the model is too sure of its curve, so the range also covers
    # a straight line through the last two times for a micro-batch.
    times = {
        each.size: each.size / seen.rate
        for each, seen in history.items()
        if seen.ok and each.variant == point.variant
    }
    below = max((size for size in times if size < point.size), default=None)
    if below and point.size in times:
        slope = max(0.0, (times[point.size] - times[below]) / (point.size - below))
        slowdown = 1 + slope * (larger.size - point.size) / times[point.size]
        straight = larger.size / point.size / slowdown
        low, high = min(low, straight), max(high, straight)
    return {"size": larger.size, "bytes": memory * _ROOM, "gain": low, "gain_high": high}
