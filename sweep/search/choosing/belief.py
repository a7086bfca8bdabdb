"""A Bayesian linear model that also learns from bounds, such as "more than the cap"."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr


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
        self.features, self.weights = features, mean.astype(float)
        self.covariance = np.diag(spread**2.0)
        # A bound is absorbed by matching moments, which is best done once the values are in.
        for evidence in sorted(seen, key=lambda each: each.side != 0):
            self._absorb(evidence)

    def _absorb(self, evidence: Evidence) -> None:
        row = self.features[evidence.row]
        direction = self.covariance @ row
        deviation = np.sqrt(row @ direction + evidence.noise**2)
        shift, shrink = (evidence.value - row @ self.weights) / deviation, 1.0
        if evidence.side:
            edge = shift * evidence.side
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
        return np.asarray(self.features.astype(np.float32) @ weights.astype(np.float32))
