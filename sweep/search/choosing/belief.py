"""A Bayesian linear model that also learns from bounds, such as "more than the cap"."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr, softmax


@dataclass(frozen=True)
class Evidence:
    row: int
    value: float
    noise: float
    side: int = 0  # 0: the quantity is `value`; 1: it is above; -1: it is below


class Belief:
    """A quantity at each row is `features[row] @ weights`, and the weights are Gaussian."""

    def __init__(
        self, features: np.ndarray, mean: np.ndarray, spread: np.ndarray, seen: Sequence[Evidence]
    ) -> None:
        self.features, self.weights = features.astype(np.float32, copy=False), mean.astype(float)
        self._prior, self._seen = (mean, spread), seen
        self.covariance = np.diag(spread**2.0)
        self.log_likelihood = 0.0  # of all the evidence, up to a constant
        # A bound is absorbed by matching moments, which is best done once the values are in.
        for evidence in sorted(seen, key=lambda each: each.side != 0):
            self._absorb(evidence)

    def but(self, place: int, prior: tuple[float, float]) -> "Belief":
        """With another prior for one weight."""
        mean, spread = (each.copy() for each in self._prior)
        mean[place], spread[place] = prior
        return Belief(self.features, mean, spread, self._seen)

    def _absorb(self, evidence: Evidence) -> None:
        row = self.features[evidence.row]
        direction = self.covariance @ row
        deviation = np.sqrt(row @ direction + evidence.noise**2)
        shift, shrink = (evidence.value - row @ self.weights) / deviation, 1.0
        if not evidence.side:
            self.log_likelihood -= shift**2 / 2 + np.log(deviation)
        else:
            edge = shift * evidence.side
            self.log_likelihood += log_ndtr(-edge)
            beyond = np.exp(-(edge**2) / 2 - log_ndtr(-edge)) / np.sqrt(2 * np.pi)
            shift, shrink = beyond * evidence.side, min(1.0, beyond * (beyond - edge))
        self.weights += direction * shift / deviation
        self.covariance -= np.outer(direction, direction) * shrink / deviation**2

    def mean(self) -> np.ndarray:
        return np.asarray(self.features @ self.weights)

    def draw(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Plausible values, by row and by draw."""
        variances, axes = np.linalg.eigh(self.covariance)
        noise = generator.standard_normal((len(variances), count))
        weights = self.weights[:, None] + (axes * np.sqrt(variances.clip(0))) @ noise
        return np.asarray(self.features @ weights.astype(np.float32))


class Mixture:
    """Several beliefs about one quantity, each with its chance before the evidence."""

    def __init__(self, beliefs: Sequence[tuple[Belief, float]]) -> None:
        self._beliefs = [belief for belief, _ in beliefs]
        self._shares = softmax([each.log_likelihood + np.log(chance) for each, chance in beliefs])

    def draw(self, count: int, generator: np.random.Generator) -> np.ndarray:
        counts = np.diff(np.round(np.cumsum(self._shares) * count), prepend=0).astype(int)
        pairs = zip(self._beliefs, counts, strict=True)
        return np.hstack([each.draw(count, generator) for each, count in pairs if count])
