"""The cost model: what the trials so far say about other points.

A micro-batch takes the longest of the host's, the device's and the loader's time. Without workers,
the loader's time is added instead. Memory is a fixed part plus activations in proportion to the
size. Each is a product of one factor for each trait and a curve over the size. Predictions only
order the candidates; a point is certified by measuring it.
"""

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from sweep.catalog.declaration import Effect, Normal
from sweep.catalog.settings import EVERY_SETTING
from sweep.job.space import History, Point, Seen, Space, Variant, declaration
from sweep.records.record import DATA_BOUND
from sweep.search.choosing.belief import Belief, Evidence, Mixture
from sweep.search.choosing.blame import chance_of_running
from sweep.search.choosing.points import Points

# All of these are standard deviations of logarithms, so 0.01 is about 1%.
_GPU_NOISE, _CPU_NOISE = 0.008, 0.025  # of a screening trial's rate
_MEMORY_NOISE = 0.02
_HOST_NOISE = 0.02  # where the host is the limit, the step's time is the host's
_HOST_GUESS_NOISE = 0.3  # elsewhere there is only the launch time of one micro-batch
_LOADER_NOISE = 0.04  # loading is never as steady as a device
_LEVEL_SPREAD = 2.0  # so wide that the first trial alone sets a quantity's level
_GPU_WOBBLE, _CPU_WOBBLE = 0.006, 0.06  # of the device's time, from one size to twice that size
_INTERACTION = 0.004  # what one point differs by from the product of its factors

# Above some size, such as one that outgrows a cache, each sample may take far longer.
_CHANCE_OF_A_CLIFF, _CLIFF = 0.2, (0.55, 0.25)
_CHANCE_OF_A_DECLINE, _DECLINE = 0.2, (0.035, 0.025)  # or a little longer at each doubling
_MEMORY_ROUNDING = 0.05
_CROWDED_NOISE = 0.3  # workers that take cores from the model slow it erratically
_HANDOVER = 0.25  # up to this share of a step, a wait beside workers may be only for handing over
_LEAST_ACTIVATIONS = 1e-3  # of the peak; keeps the logarithm finite
_SCRATCH_OF_FIXED, _SCRATCH_OF_REST = 1 / 2, 1 / 3  # the lesser is about right for recorded grids
_LIGHT_SAMPLES = 48  # a GPU's overheads are judged by the work of at least so many images
_UNKNOWN = Effect(loader=(0, 0.02))  # a key of the user's may be one of the loader's
_GAIN_DRAWS = 256
Columns = list[tuple[np.ndarray, Normal]]


class CostModel:
    """Needs at least one trial that ended well.

    It has a row for each size of the variants in the history and in `variants`.
    """

    def __init__(self, space: Space, history: History, variants: Iterable[Variant] = ()) -> None:
        self._space, self._history = space, history
        self.points = Points(space, [*(point.variant for point in history), *variants])
        self._octaves = np.log2(self.points.sizes / space.start.size)
        self._good = {point: seen for point, seen in history.items() if seen.ok}
        self._noise = _GPU_NOISE if space.on_gpu else _CPU_NOISE
        caps = [seen.cap_bytes for seen in history.values() if seen.cap_bytes]
        self.cap_bytes = min(caps, default=math.inf)

    def _covering(self, *points: Point) -> "CostModel":
        if all(point in self.points for point in points):
            return self
        return CostModel(self._space, self._history, [point.variant for point in points])

    def _prior(self, trait: str) -> Effect:
        known = (each.priors[trait] for each in EVERY_SETTING.values() if trait in each.priors)
        effect = self._space.priors.get(trait) or next(known, _UNKNOWN)
        if effect.cpu and not self._space.on_gpu:
            return effect._replace(device=effect.cpu)
        return effect

    def _belief(self, part: str, columns: Columns, seen: list[Evidence]) -> Belief:
        level = (np.ones(len(self.points)), (seen[0].value, _LEVEL_SPREAD))
        effects = [
            (column, getattr(self._prior(trait), part))
            for trait, column in self.points.traits.items()
        ]
        features, priors = zip(level, *effects, *columns, strict=True)
        means, spreads = np.array(priors).T
        return Belief(np.stack(features, axis=1), means, spreads, seen)

    @functools.cached_property
    def _device(self) -> Belief | Mixture:
        return self._fit_device(doubts_workers=False)

    @functools.cached_property
    def _device_without_workers(self) -> Belief | Mixture | None:
        """Where workers have lost, their trials say little about a point that has none."""
        fastest = max(self._good, key=lambda point: self._good[point].rate)
        with_workers = [point for point in self._good if self._space.has_workers(point.variant)]
        return self._fit_device(True) if with_workers and fastest not in with_workers else None

    def _fit_device(self, doubts_workers: bool) -> Belief | Mixture:
        """Seconds for a sample. Overheads fade as the size grows, and there may be cliffs."""
        on_gpu, sizes = self._space.on_gpu, self._space.sizes
        seen = []
        for point, trial in self._good.items():
            # A device that was waiting for the host needs less than the time that was measured.
            side = -1 if trial.is_host_bound else 0
            seconds, doubt = 1 / trial.rate, self._noise
            if trial.data_share > DATA_BOUND:
                seconds, doubt = seconds * (1 - trial.data_share), _LOADER_NOISE
            if doubts_workers and self._space.has_workers(point.variant):
                doubt = _CROWDED_NOISE
            seen.append(Evidence(self.points.row(point), math.log(seconds), doubt, side))
        # Three overheads, as large as the work of 1/16, of 1/2 and of 4 times the start's size.
        least = _LIGHT_SAMPLES if on_gpu and self._space.light_samples else 1
        small = max(self._space.start.size, least) / self.points.sizes
        smooth: Columns = [
            (np.log1p(small / 16), (0.4, 0.3)),
            (np.log1p(small / 2), (0.1, 0.15) if on_gpu else (0.3, 0.25)),
            (np.log1p(small * 4), (0.01, 0.02) if on_gpu else (0.3, 0.25)),
            (self._octaves, (0, 0.01)),
        ]
        if len(sizes) == 1:
            return self._belief("device", smooth, seen)
        steps = [(self.points.sizes >= size).astype(float) for size in sizes[1:]]
        calm = (_GPU_WOBBLE if on_gpu else _CPU_WOBBLE) * np.sqrt(np.diff(np.log2(sizes)))

        smooth += [(step, (0.0, spread)) for step, spread in zip(steps, calm, strict=True)]
        usual = self._belief("device", smooth, seen)
        if self._space.is_smooth:
            return usual
        places = [
            place for place in range(-len(steps), 0) if least == 1 or sizes[place] > 2 * least
        ]
        others = [(usual.but(place, _CLIFF), _CHANCE_OF_A_CLIFF / len(steps)) for place in places]
        others.append((usual.but(-len(steps) - 1, _DECLINE), _CHANCE_OF_A_DECLINE))
        return Mixture([(usual, 1 - sum(chance for _, chance in others)), *others])

    @functools.cached_property
    def _host(self) -> Belief | None:
        """Seconds for a micro-batch. On a CPU the host is the device."""
        seen = []
        for point, trial in self._good.items():
            if not trial.host_share:
                continue
            seconds, noise = point.size / trial.rate, _HOST_NOISE
            if trial.data_share > DATA_BOUND:
                seconds, noise = seconds * (1 - trial.data_share), _LOADER_NOISE
            if not trial.is_host_bound:
                seconds, noise = seconds * trial.host_share, _HOST_GUESS_NOISE
            seen.append(Evidence(self.points.row(point), math.log(seconds), noise))
        return self._belief("host", [(self._octaves, (0, 0.02))], seen) if seen else None

    @functools.cached_property
    def _loader(self) -> Belief | None:
        """Seconds for a sample. A step that did not wait only shows that loading takes less."""
        seen = []
        for point, trial in sorted(self._good.items(), key=lambda item: -item[1].data_share):
            waited, doubt, side = DATA_BOUND, _LOADER_NOISE, -1
            if trial.data_share > (
                _HANDOVER if self._space.has_workers(point.variant) else DATA_BOUND
            ):
                waited, doubt, side = trial.data_share, doubt / math.sqrt(trial.data_share), 0
            seconds = (1 if self._space.has_workers(point.variant) else waited) / trial.rate
            seen.append(Evidence(self.points.row(point), math.log(seconds), doubt, side))
        is_waited_for = any(each.data_share > DATA_BOUND for each in self._good.values())
        return (
            None
            if not is_waited_for
            else self._belief("loader", [(self._octaves, (0, 0.02))], seen)
        )

    @functools.cached_property
    def _fixed_bytes(self) -> np.ndarray:
        def state(variant: Variant) -> Variant:
            return tuple(pair for pair in variant if declaration(pair[0]).changes_state)

        known = {
            state(point.variant): seen.fixed_bytes
            for point, seen in self._history.items()
            if seen.fixed_bytes
        }
        hopeful = min(known.values(), default=0) / 2  # so that an untried state gets a trial
        scratch = min(map(_scratch_bytes, self._good.values()))
        return scratch + self.points.by_variant(lambda variant: known.get(state(variant), hopeful))

    @functools.cached_property
    def _memory(self) -> Belief | None:
        """Bytes for a sample."""
        seen = []
        for point, trial in self._history.items():
            peak = trial.peak_bytes or self.cap_bytes
            if trial.status not in ("ok", "oom") or peak == math.inf:
                continue
            row, side, needed = self.points.row(point), 0, peak
            if not trial.ok and peak <= self.cap_bytes:  # all that is known is that it needs more
                side, needed = 1, self.cap_bytes
            activations = max(needed - self._fixed_bytes[row], _LEAST_ACTIVATIONS * peak)
            seen.append(Evidence(row, math.log(activations / point.size), _MEMORY_NOISE, side))
        # Buffers of a fixed size look like activations that grow more slowly than the size.
        bends: Columns = [(self._octaves, (-0.02, 0.05))]
        for trait, column in self.points.traits.items():
            if bend := self._prior(trait).memory_bend:
                bends.append((self._octaves * column, bend))
        return self._belief("memory", bends, seen) if seen else None

    def _log_rates(self, values: Callable[[Belief | Mixture], np.ndarray]) -> np.ndarray:
        seconds, overlaps = (
            values(self._device),
            self.points.by_variant(self._space.has_workers)[:, None],
        )
        if self._device_without_workers is not None:
            seconds = np.where(overlaps, seconds, values(self._device_without_workers))
        if self._space.is_smooth:
            by_size = seconds.reshape(-1, len(self._space.sizes), seconds.shape[1])[:, ::-1]
            seconds = np.maximum.accumulate(by_size, axis=1)[:, ::-1].reshape(seconds.shape)
        if self._host is not None:
            log_sizes = np.log(self.points.sizes, dtype=np.float32)[:, None]
            seconds = np.maximum(seconds, values(self._host) - log_sizes)
        if self._loader is not None:
            both = seconds, values(self._loader)
            seconds = np.where(overlaps, np.maximum(*both), np.logaddexp(*both))
        return -seconds

    def _peaks(self, values: Callable[[Belief], np.ndarray]) -> np.ndarray:
        activations = np.exp(values(self._memory)) if self._memory else 0.0
        return np.asarray(self._fixed_bytes[:, None] + self.points.sizes[:, None] * activations)

    def peak_bytes(self, point: Point) -> float:
        model = self._covering(point)
        return float(model._peaks(_means)[model.points.row(point), 0])

    def gain(self, old: Point, new: Point) -> tuple[float, float]:
        """A 99% interval for the ratio of their throughputs, if both were to fit."""
        model, generator = self._covering(old, new), np.random.default_rng(0)
        rates = model._log_rates(lambda belief: belief.draw(_GAIN_DRAWS, generator))
        gains = rates[model.points.row(new)] - rates[model.points.row(old)]
        low, high = np.exp(np.quantile(gains, [0.005, 0.995]))
        return float(low), float(high)

    def draw(self, count: int) -> np.ndarray:
        """Plausible log throughputs, by row and by draw; minus infinity where it would fail."""
        generator = np.random.default_rng(len(self._history))

        def values(belief: Belief | Mixture) -> np.ndarray:
            return belief.draw(count, generator)

        # One draw decides for all points that share a doubt, since they share its cause.
        runs = generator.random(count) < chance_of_running(self.points, self._history)[:, None]
        # Allocators round, so each size needs a little more or less than a smooth curve says.
        rounding = generator.standard_normal((len(self._space.sizes), count)) * _MEMORY_ROUNDING
        rounding = np.tile(rounding, (len(self.points.variants), 1))
        peaks = self._peaks(lambda belief: values(belief) + rounding)
        too_large = [point for point, trial in self._history.items() if trial.status == "oom"]
        # What needs about as much as a trial that ran out of memory will run out too.
        rows = self.points.rows(too_large)
        enough = peaks[rows] - _MEMORY_NOISE * (peaks[rows] - self._fixed_bytes[rows, None])
        works = runs & (peaks <= enough.min(axis=0, initial=self.cap_bytes))
        if self._space.listed:  # only a listed key can leave a size that does not fit its variant
            works[[not self._space.allows(self.points[row]) for row in range(len(works))]] = False
        for point in too_large:
            larger = [point.but(size) for size in self._space.sizes if size > point.size]
            works[self.points.rows(larger)] = False
        works[self.points.rows(self._history)] = False
        works[self.points.rows(self._good)] = True
        rates = self._log_rates(values)
        own = generator.standard_normal(rates.shape, dtype=np.float32) * _INTERACTION
        for point, trial in self._good.items():  # however badly the model fits, these are known
            row, seen = self.points.row(point), math.log(trial.rate)
            unhindered = seen - math.log1p(-min(trial.data_share, _HANDOVER))
            own[row], rates[row] = 0, rates[row].clip(seen - self._noise, unhindered + self._noise)
        return np.where(works, rates + own, -np.inf)


def _scratch_bytes(seen: Seen) -> float:
    """A guess at the buffers of one size, such as the weights' casts and the fused loss's chunk.

    Taken for activations, they would make a larger batch seem not to fit.
    """
    fixed = seen.fixed_bytes or 0
    return min(fixed * _SCRATCH_OF_FIXED, ((seen.peak_bytes or 0) - fixed) * _SCRATCH_OF_REST)


def _means(belief: Belief) -> np.ndarray:
    return belief.mean()[:, None]
