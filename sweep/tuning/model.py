"""The cost model: what the trials so far suggest about a point that has not been measured.

Memory is `fixed + slope * size`. A micro-batch takes `overhead + cost * size` seconds. These
predictions only order the candidates. A point is certified by measuring it, never otherwise.
"""

from sweep.tuning.space import History, Point, Variant


class CostModel:
    def __init__(self, history: History) -> None:
        self._history = history
        caps = [seen.cap_bytes for seen in history.values() if seen.cap_bytes]
        self.cap_bytes = min(caps, default=float("inf"))
        self.curves: dict[Variant, dict[int, float]] = {}  # throughput by size; 0 where it failed
        for point, seen in sorted(history.items()):
            self.curves.setdefault(point.variant, {})[point.size] = seen.rate * seen.ok

    def memory(self, point: Point, *, at_least: bool = False) -> float | None:
        """The peak, from this variant's own trials. `at_least` assumes no allocator slack."""
        known = [
            (other.size, seen.needed_bytes if at_least else seen.peak_bytes, seen.fixed_bytes)
            for other, seen in sorted(self._history.items())
            if other.variant == point.variant and seen.peak_bytes and seen.needed_bytes
        ]
        if not known:
            return None
        size, peak, fixed = min(known, key=lambda each: abs(each[0] - point.size))
        assert peak is not None
        slope = max(0.0, peak - (fixed or 0)) / size
        if others := [each for each in known if each[0] != size]:
            other_size, other_peak, _ = min(others, key=lambda each: abs(each[0] - point.size))
            slope = max(0.0, (peak - (other_peak or 0)) / (size - other_size))
        elif at_least and point.size > size:
            slope *= 0.7  # one trial cannot tell fixed buffers from activations
        return peak + slope * (point.size - size)

    def memory_guess(self, point: Point) -> float | None:
        """As `memory`, borrowing from the most similar variant where there is no trial yet."""
        variants = sorted(self.curves, key=lambda variant: distance(variant, point.variant))
        guesses = (self.memory(Point(point.size, variant)) for variant in variants)
        return next(filter(None, guesses), None)

    def may_fit(self, point: Point) -> bool:
        return (self.memory(point, at_least=True) or 0) <= self.cap_bytes * 1.02

    def gain(self, variant: Variant, old: int, new: int) -> float:
        """The factor by which throughput changes between two sizes."""
        for other in sorted(self.curves, key=lambda other: distance(other, variant)):
            curve = {size: rate for size, rate in self.curves[other].items() if rate}
            if len(curve) >= 2:
                return _rate_at(curve, new) / _rate_at(curve, old)
        return (new / old) ** 0.5  # halfway between bound by the host and by the device


def _rate_at(curve: dict[int, float], size: int) -> float:
    if size in curve:
        return curve[size]
    below, above = [s for s in curve if s < size], [s for s in curve if s > size]
    low, high = (below[-1], above[0]) if below and above else below[-2:] or above[:2]
    # The time for one sample is linear in 1 / size.
    overhead = (1 / curve[low] - 1 / curve[high]) / (1 / low - 1 / high)
    if not (below and above):
        overhead = max(0.0, overhead)
    nearest = high if below else low
    seconds = 1 / curve[nearest] + overhead * (1 / size - 1 / nearest)
    # Noise must not make a larger micro-batch take less time than a smaller one.
    return 1 / max(seconds, high / size / curve[high] if not above else 0.0)


def distance(first: Variant, second: Variant) -> int:
    return sum(a != b for a, b in zip(first, second, strict=True))
