"""Intervals over fresh processes. One process is one sample."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# With this many degrees of freedom, Student's distribution is as good as the normal one.
_MAX_FREEDOM = 1e6
_MAX_LOG_HALF_WIDTH = 50  # keeps `math.exp` from overflowing on a very wide interval


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None

    def excludes(self, value: float) -> bool:
        if self.low is None or self.high is None:
            return False
        return not self.low <= value <= self.high


def t_quantile(freedom: float, alpha: float) -> float:
    from scipy.special import stdtrit  # deferred: input errors must not wait for SciPy

    return float(stdtrit(freedom, 1 - alpha / 2))


def mean_interval(values: Sequence[float], alpha: float = 0.05) -> Estimate:
    """The mean of positive values, with Student's interval if there are two or more."""
    mean = statistics.fmean(values)
    if len(values) < 2:
        return Estimate(mean)
    error = statistics.stdev(values) / math.sqrt(len(values))
    half = t_quantile(len(values) - 1, alpha) * error
    return Estimate(mean, max(0.0, mean - half), mean + half)


def ratio_interval(
    new: Sequence[float],
    old: Sequence[float],
    *,
    alpha: float = 0.05,
    drift: float = 0.0,
    assumed_noise: float | None = None,
) -> Estimate:
    """mean(new) / mean(old), with Welch's interval on the logarithms.

    `drift` is a relative standard deviation that all of one side's samples share, so that
    repeats cannot show it. `assumed_noise` stands in for the spread of a single sample;
    without it, a single sample gives no interval.
    """
    ratio = statistics.fmean(new) / statistics.fmean(old)
    variance = 2 * drift**2  # each of the two sides drifts
    doubt = 0.0  # the denominator of the Welch-Satterthwaite formula for the degrees of freedom
    for side in (new, old):
        if len(side) >= 2:
            part = statistics.variance([math.log(value) for value in side]) / len(side)
            variance += part
            doubt += part**2 / (len(side) - 1)
        elif assumed_noise is None:
            return Estimate(ratio)
        else:
            variance += assumed_noise**2
    freedom = min(variance**2 / doubt, _MAX_FREEDOM) if doubt else _MAX_FREEDOM
    half = math.exp(min(t_quantile(freedom, alpha) * math.sqrt(variance), _MAX_LOG_HALF_WIDTH))
    return Estimate(ratio, ratio / half, ratio * half)
