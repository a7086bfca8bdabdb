"""Compare the trajectory of two probes, step by step: their losses, and how their weights moved.

Any rounding grows from step to step, in some models very fast. So each step has its own tolerance,
from runs that differ from the untouched one by rounding alone.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sweep.records.notes import Proof

Fields = Mapping[str, Any]  # what a worker sent
# Kernels round differently, so this many unit roundoffs (eps / 2) of the compute type are allowed.
_ROUNDING_STEPS = 4
_LEAST_TOLERANCE = 1e-4  # long sums in fp32 drift by far more than one rounding step
# In some models, such as deep ones with BatchNorm, any rounding moves the gradients far more.
_TIMES_THE_NOISE = 3
# Adam moves a weight by a whole step even if its gradient is mere rounding. The share of such
# weights follows the rounding step, so the distance follows its root.
_LEAST_FOR_WEIGHTS = 2e-3
_TELLS_NOTHING = 1.0  # weights that had not moved at all would be within this


def tolerance(untouched: Fields, noise: float = 0.0) -> float:
    rounding: float = untouched["rounding"]
    return max(_LEAST_TOLERANCE, _ROUNDING_STEPS * rounding, _TIMES_THE_NOISE * noise)


def distance(ours: Sequence[float | None], theirs: Sequence[float | None]) -> float:
    """As a share of the longer vector. A value that was not finite arrives as None."""
    first, second = ([x for x in each if x is not None] for each in (ours, theirs))
    if len(first) < len(ours) or len(second) < len(theirs) or len(first) != len(second):
        return 0.0 if list(ours) == list(theirs) else 1.0
    length = max(math.hypot(*first), math.hypot(*second))
    return math.dist(first, second) / length if length else 0.0


def losses_in(probe: Fields) -> tuple[float | None, ...]:
    return tuple(step["loss"] for step in probe["trajectory"])


def loss_differences(ours: Fields, theirs: Fields) -> list[float]:
    """As shares of the usual loss, since a single one may be near zero."""
    usual = statistics.fmean(abs(each or 0) for each in losses_in(theirs)) or 1
    pairs = zip(losses_in(ours), losses_in(theirs), strict=False)
    return [float(a != b) if a is None or b is None else abs(a - b) / usual for a, b in pairs]


def _weight_differences(ours: Fields, theirs: Fields) -> list[float]:
    pairs = zip(ours["trajectory"], theirs["trajectory"], strict=False)
    return [distance(a["moved"], b["moved"]) for a, b in pairs]


def proof_of(ours: Fields, theirs: Fields, noisy: Sequence[Fields] = ()) -> Proof | None:
    """None if a script ended before its weights could move."""
    if not (steps := min(len(each["trajectory"]) for each in (ours, theirs, *noisy))):
        return None
    least = max(_LEAST_FOR_WEIGHTS, math.sqrt(theirs["rounding"]))
    for_weights = [max(least, each) for each in _allowed(_weight_differences, theirs, noisy, steps)]
    clear = sum(each < _TELLS_NOTHING for each in for_weights)
    # Once the weights have diverged, the losses differ by chance, and alike in every step.
    for_losses = _allowed(loss_differences, theirs, noisy, steps)
    for_losses[clear:] = for_losses[-1:] * (steps - clear)
    loss, loss_allowed = _closest(loss_differences(ours, theirs), for_losses)
    weight, weight_allowed = _closest(_weight_differences(ours, theirs), for_weights)
    return Proof(
        loss_difference=loss,
        loss_allowed=loss_allowed,
        weight_difference=weight,
        weight_allowed=weight_allowed,
        clear_steps=clear,
        untouched_losses=losses_in(theirs)[:steps],
        losses=losses_in(ours)[:steps],
    )


def _allowed(
    differences: Callable[[Fields, Fields], list[float]],
    untouched: Fields,
    noisy: Sequence[Fields],
    steps: int,
) -> list[float]:
    """For each step, by the most that rounding has done up to there."""
    rows = [[0.0] * steps, *(differences(each, untouched) for each in noisy)]
    noise = itertools.accumulate(map(max, zip(*rows, strict=False)), max)
    return [tolerance(untouched, each) for each in noise]


def _closest(differences: Sequence[float], allowed: Sequence[float]) -> tuple[float, float]:
    return max(zip(differences, allowed, strict=False), key=lambda pair: pair[0] / pair[1])
