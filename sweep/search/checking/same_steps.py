"""Tell from two probes of a script whether it trains alike at two batch sizes.

Both held the weights still and read the same examples. So a sound script has the same gradients in
both, unless it draws random numbers for whole batches. Then they must agree on average.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sweep.base.stats import t_quantile

Fields = Mapping[str, Any]  # what a probe sent
_EXACT = 1e-6  # for what does not pass through the model, such as a learning rate
_SAME_AVERAGE = 1e-9  # an average of the weights is the same to the last bit, if it moves alike
_FALSE_ALARMS = 0.0005  # how often each of the three tests may take chance for a difference
_LEAST_BIAS = 0.01  # less than this does not count, however sure it is
_FEWEST_RANDOM_STEPS = 3
_SAME_NORM = 1e-3  # clipped gradients have one norm, to within this


def why_steps_differ(
    ours: Fields, theirs: Fields, *, allowed: Callable[[bool], float], is_epoch_long: bool
) -> str | None:
    """`allowed` gives the gradients' tolerance, without or with the cost of measuring rounding.

    In a long epoch, the weight of its short last step does not count.
    """
    steps = list(zip(ours["steps"], theirs["steps"], strict=False))
    fullest = max(step["samples"] or 0 for step in theirs["steps"])
    usable = [
        (a, b)
        for a, b in steps
        if _has_gradients(a) and _has_gradients(b)
        if not (is_epoch_long and (a["samples"] or 0) < fullest)
    ]
    return (
        theirs["split_matters"]
        or _other_epochs(ours, theirs)
        or _moved_within_a_step({*ours["moved"], *theirs["moved"]})
        or _other_rates(steps)
        or _other_state(ours["state"], theirs["state"])
        or _other_length(ours["bars"], theirs["bars"])
        or _other_gradients(usable, has_random_steps(ours) or has_random_steps(theirs), allowed)
    )


def _has_gradients(step: Fields) -> bool:
    """A value that was not finite arrives as None."""
    return bool(step["gradients"] and step["norm"]) and None not in step["gradients"]


def has_random_steps(probe: Fields) -> bool:
    """A shuffle draws once in an epoch, and that is the same at every batch size."""
    drew = [step["is_random"] for step in probe["steps"][1:]]
    return bool(probe.get("has_random_batches")) or 2 * sum(drew) > len(drew)


def _other_epochs(ours: Fields, theirs: Fields) -> str | None:
    first, second = ([step["samples"] for step in each["steps"]] for each in (ours, theirs))
    if first[0] != second[0]:
        return f"a step would have {first[0]} samples in place of {second[0]}"
    if first != second or ours["left_over"] != theirs["left_over"]:
        return "an epoch, or the whole run, would end with other steps"
    return None


def _moved_within_a_step(parts: set[str]) -> str | None:
    if "gradients" in parts:
        return "it clears or changes its gradients between the micro-batches of a step"
    return "the model's buffers change with each micro-batch" if parts else None


def _other_rates(steps: Sequence[tuple[Fields, Fields]]) -> str | None:
    rates = ((a["rates"], b["rates"]) for a, b in steps if a["rates"] and b["rates"])
    return (
        None if all(_close(*pair, _EXACT) for pair in rates) else "its learning rate would differ"
    )


def _other_state(ours: Fields, theirs: Fields) -> str | None:
    for name in {**ours, **theirs}:
        tolerance = _EXACT if "." in name else _SAME_AVERAGE
        if not _close(ours.get(name, ()), theirs.get(name, ()), tolerance):
            return f"{name} follows the number of micro-batches"
    return None


def _other_length(ours: Sequence[Any], theirs: Sequence[Any]) -> str | None:
    """A bar may count steps or micro-batches, but its total must count the same thing."""
    for (total, moved), (other_total, other_moved) in zip(ours, theirs, strict=False):
        if total and other_total and (total == other_total) != (moved == other_moved):
            return "its progress bar shows that its length is counted in micro-batches"
    return None


def _close(ours: Sequence[Any], theirs: Sequence[Any], tolerance: float) -> bool:
    return len(ours) == len(theirs) and all(
        a == b or (None not in (a, b) and math.isclose(a, b, rel_tol=tolerance))
        for a, b in zip(ours, theirs, strict=True)
    )


def _other_gradients(
    steps: Sequence[tuple[Fields, Fields]], is_random: bool, allowed: Callable[[bool], float]
) -> str | None:
    if not steps:
        return "none of its first steps had finite gradients to compare"
    sides = [[pair[side] for pair in steps] for side in (0, 1)]
    # A script may divide its gradients after `backward`. Clipping would hide their size.
    factors = [np.array([s["final_norm"] / s["norm"] for s in side]) for side in sides]
    if any(map(_is_always_clipped, sides)):
        factors = [np.ones(len(steps))] * 2
    ours, theirs = (
        np.array([step["gradients"] for step in side]) * factor[:, None]
        for side, factor in zip(sides, factors, strict=True)
    )
    norms = [np.linalg.norm(each, axis=1) for each in (ours, theirs)]
    worst = float(np.max(np.linalg.norm(ours - theirs, axis=1) / np.maximum(*norms)))
    if worst <= allowed(False):
        return None
    if not is_random and worst > allowed(True):
        return f"its gradients would differ by {worst:.1%}"
    if len(steps) < _FEWEST_RANDOM_STEPS:
        return "it draws random numbers, and ends too soon to compare them" if is_random else None
    differences = {
        "gradients": (ours - theirs) / np.maximum(*norms)[:, None],
        "gradients' norm": np.log(norms[0] / norms[1])[:, None],
    }
    if all(step["loss"] for side in sides for step in side):
        losses = [np.array([step["loss"] for step in side]) for side in sides]
        rescaled = np.median(factors[0] / factors[1])
        if not math.isclose(rescaled, 1, rel_tol=0.25):  # by an accumulation, not by clipping
            losses[0] *= rescaled
        differences["loss"] = ((losses[0] - losses[1]) / np.abs(losses).mean())[:, None]
    least = max(_LEAST_BIAS, allowed(False))
    biased = (name for name, rows in differences.items() if _is_biased(rows, least))
    return next((f"its {name} would differ on average" for name in biased), None)


def _is_always_clipped(steps: Sequence[Fields]) -> bool:
    norms = [step["final_norm"] for step in steps]
    return max(norms) <= min(norms) * (1 + _SAME_NORM)


def _is_biased(rows: np.ndarray, least: float) -> bool:
    """Student's test of whether the rows' mean is 0. For long rows it errs towards `no`."""
    mean = float(np.linalg.norm(rows.mean(axis=0)))
    error = math.sqrt(rows.var(axis=0, ddof=1).sum() / len(rows))
    return mean > max(least, error * t_quantile(len(rows) - 1, _FALSE_ALARMS))
