"""The cost model: what the trials so far say about every point of the space.

A micro-batch takes max(host time, device time), and memory is a fixed part plus activations in
proportion to the size. Each of the three is a product of one factor for each setting and a curve
over the size. Predictions only order the candidates; a point is certified by measuring it.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from sweep.records.record import HOST_BOUND
from sweep.search.belief import Belief, Evidence
from sweep.search.priors import Normal, effect_of, traits_of
from sweep.search.space import History, Point, Space

_STATE_KEYS = ("precision", "optimizer", "parallel")  # these change the fixed part of memory
_WOBBLE = 0.006  # of the device's time, from one size to twice that size
Columns = list[tuple[np.ndarray, Normal]]


class CostModel:
    """Needs at least one trial that ended well."""

    def __init__(self, space: Space, history: History) -> None:
        self._space, self._history = space, history
        keys = list(space.choices)
        variants = [
            tuple(zip(keys, v, strict=True)) for v in itertools.product(*space.choices.values())
        ]
        self.points = [Point(size, variant) for variant in variants for size in space.sizes]
        self.rows = {point: row for row, point in enumerate(self.points)}
        self.sizes = np.tile(np.array(space.sizes, dtype=float), len(variants))
        traits = [traits_of(variant) for variant in variants]
        self._traits = {
            name: np.repeat([each.get(name, 0.0) for each in traits], len(space.sizes))
            for name in sorted({name for each in traits for name in each})
        }
        self._octaves = np.log2(self.sizes / space.start.size)
        self._good = {point: seen for point, seen in history.items() if seen.ok}
        self.cap_bytes = min(
            (s.cap_bytes for s in history.values() if s.cap_bytes), default=math.inf
        )
        self._noise = 0.008 if space.on_gpu else 0.025

    def _belief(self, part: str, level: float, columns: Columns, seen: list[Evidence]) -> Belief:
        effects = [
            (column, getattr(effect_of(name, self._space.on_gpu), part))
            for name, column in self._traits.items()
        ]
        features, priors = zip(
            (np.ones_like(self.sizes), (level, 2.0)), *effects, *columns, strict=True
        )
        means, spreads = np.array(priors).T
        return Belief(np.stack(features, axis=1), means, spreads, seen)

    @functools.cached_property
    def _device(self) -> Belief:
        """Seconds for a sample. Overheads fade as the size grows, and there may be cliffs."""
        seen = []
        for point, trial in self._good.items():
            hidden = (trial.host_share or 0) > HOST_BOUND  # the device was waiting for the host
            seen.append(Evidence(self.rows[point], -math.log(trial.rate), self._noise, -hidden))
        sizes, start = self._space.sizes, self._space.start.size
        smooth: Columns = [
            (np.log1p(scale * start / self.sizes), (mean, 0.3))
            for scale, mean in ((1 / 16, 0.4), (1 / 2, 0.1), (4, 0.01))
        ]
        smooth[2] = (smooth[2][0], (0.01, 0.02 if self._space.on_gpu else 0.3))
        smooth.append((self._octaves, (0, 0.01)))
        steps = [(self.sizes >= size).astype(float) for size in sizes[1:]]
        calm = _WOBBLE * np.sqrt(np.diff(np.log2(sizes)))

        def fit(spreads: np.ndarray) -> Belief:
            columns = [(step, (0.0, spread)) for step, spread in zip(steps, spreads, strict=True)]
            return self._belief("device", seen[0].value, smooth + columns, seen)

        # Allow a cliff between two measured sizes wherever a loose fit finds time rising there.
        rises = fit(np.full_like(calm, 0.15)).weights[-len(calm) :] if steps else calm
        gaps = np.searchsorted(sorted({point.size for point in self._good}), sizes[1:])
        totals, counts = np.bincount(gaps, rises)[gaps], np.bincount(gaps)[gaps]
        return fit(np.hypot(calm, np.where(totals > 0.06, totals, 0) / np.sqrt(counts)))

    @functools.cached_property
    def _host(self) -> Belief | None:
        """Seconds for a micro-batch. On a CPU the host is the device."""
        seen = [
            Evidence(
                self.rows[point],
                math.log(point.size / trial.rate * (1 if share > HOST_BOUND else share)),
                0.02 if share > HOST_BOUND else 0.3,
            )
            for point, trial in self._good.items()
            if (share := trial.host_share)
        ]
        return (
            self._belief("host", seen[0].value, [(self._octaves, (0, 0.02))], seen)
            if seen
            else None
        )

    @functools.cached_property
    def _fixed_bytes(self) -> np.ndarray:
        def state(point: Point) -> tuple[str, ...]:
            return tuple(value for key, value in point.variant if key in _STATE_KEYS)

        known = {
            state(p): seen.fixed_bytes for p, seen in self._history.items() if seen.fixed_bytes
        }
        hopeful = min(known.values(), default=0) / 2
        return np.array([known.get(state(point), hopeful) for point in self.points])

    @functools.cached_property
    def _memory(self) -> Belief | None:
        """Bytes for a sample."""
        seen = []
        for point, trial in self._history.items():
            size = trial.peak_bytes or self.cap_bytes
            if (trial.ok or trial.status == "oom") and size < math.inf:
                row, over = self.rows[point], not trial.ok and size <= self.cap_bytes
                beyond = (self.cap_bytes if over else size) - self._fixed_bytes[row]
                seen.append(
                    Evidence(row, math.log(max(beyond, 1e-3 * size) / point.size), 0.02, over)
                )
        # Buffers of a fixed size look like activations that grow more slowly than the size.
        fused = self._traits.get("fused_loss=true", 0.0)
        bends = [(self._octaves, (-0.02, 0.05)), (self._octaves * fused, (-0.02, 0.05))]
        return self._belief("memory", seen[0].value, bends, seen) if seen else None

    def _log_rates(self, values: Callable[[Belief], np.ndarray]) -> np.ndarray:
        seconds = values(self._device)
        if self._host is not None:
            seconds = np.maximum(
                seconds, values(self._host) - np.log(self.sizes, dtype=np.float32)[:, None]
            )
        return -seconds

    def _peaks(self, values: Callable[[Belief], np.ndarray]) -> np.ndarray:
        activations = np.exp(values(self._memory)) if self._memory else 0.0
        return np.asarray(self._fixed_bytes[:, None] + self.sizes[:, None] * activations)

    def rate(self, point: Point) -> float:
        return math.exp(self._log_rates(_means)[self.rows[point], 0])

    def peak_bytes(self, point: Point) -> float:
        return float(self._peaks(_means)[self.rows[point], 0])

    def gain(self, old: Point, new: Point) -> tuple[float, float]:
        """A 95% interval for the ratio of their throughputs, if both were to fit."""
        generator = np.random.default_rng(0)
        rates = self._log_rates(lambda belief: belief.draw(256, generator))
        low, high = np.exp(
            np.quantile(rates[self.rows[new]] - rates[self.rows[old]], [0.025, 0.975])
        )
        return float(low), float(high)

    def draw(self, count: int) -> np.ndarray:
        """Plausible log throughputs, by point and by draw; minus infinity where it would fail."""
        generator = np.random.default_rng(len(self._history))

        def values(belief: Belief) -> np.ndarray:
            return belief.draw(count, generator)

        # One draw decides for all points that share a doubt, since they share its cause.
        runs = generator.random(count) < self._chance_of_running()[:, None]
        works = runs & (self._peaks(values) <= self.cap_bytes)
        for point, trial in self._history.items():
            larger = [size for size in self._space.sizes if size > point.size]
            ruled_out = [point, *map(point.but, larger if trial.status == "oom" else ())]
            works[[self.rows[each] for each in ruled_out]] = False
        for point in self._good:
            works[self.rows[point]] = True
        return np.where(works, self._log_rates(values), -np.inf)

    def _chance_of_running(self) -> np.ndarray:
        """Blame each error on what no good trial has: a setting, a size, or that very variant."""
        failed = [p for p, seen in self._history.items() if not seen.ok and seen.status != "oom"]
        chance = np.ones(len(self.points))
        good, bad = ([self.rows[point] for point in points] for points in (self._good, failed))
        for point, row in zip(failed, bad, strict=True):
            causes = [
                (1.0, np.array([pair in p.variant for p in self.points])) for pair in point.variant
            ]
            causes += [(0.5, column > 0) for column in self._traits.values()]
            causes.append((0.05, np.array([p.variant == point.variant for p in self.points])))
            if self._history[point].status != "unsupported":
                sizes = self._space.sizes
                causes += [(2 / len(sizes), self.sizes >= size) for size in sizes]
                causes += [(0.5 / len(sizes), self.sizes <= size) for size in sizes]
            causes.append((1e-3, np.arange(len(self.points)) == row))
            fitting = [
                (weight * 8.0 ** hit[bad].sum(), hit)
                for weight, hit in causes
                if hit[row] and not hit[good].any()
            ]
            blame = sum(weight * hit for weight, hit in fitting) / sum(w for w, _ in fitting)
            chance = np.minimum(chance, 1 - blame)
        return chance


def _means(belief: Belief) -> np.ndarray:
    return belief.mean()[:, None]
