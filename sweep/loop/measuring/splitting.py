"""Find out whether a workload's loss couples the samples of a batch, as a contrastive one does."""

import itertools
import math
import statistics
from typing import Any

import torch
from torch.utils.data import default_collate

from sweep.loop.assembly import Assembly
from sweep.loop.data.nested import map_tensors, move, tensors_in
from sweep.loop.step import named

_SAMPLES = 6  # few, and seldom the length of another axis
_HALVES = (slice(_SAMPLES // 2), slice(_SAMPLES // 2, None))
_FP32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2  # of the loss; rounding stays well below these
_DRAWS = 8  # of a random loss
_STANDARD_ERRORS = 6  # so many that chance seldom warns, even once in a whole study


def warn_if_splitting_matters(assembly: Assembly) -> None:
    """Call this last in a trial, since the user's code may keep state."""
    try:
        change = _change_by_splitting(assembly)
    except Exception as error:  # the figures are in; the loss may need gradients, or more samples
        print(f"Splitting was not checked: {type(error).__name__}: {error}")
        return
    is_wide = assembly.numerics.compute is torch.float32
    if change > (_FP32_TOLERANCE if is_wide else _HALF_TOLERANCE):
        assembly.channel.warn(
            "split_changes_loss",
            f"Splitting a batch in two changes this loss by {change:.1%}, so another batch_size "
            "changes the maths.",
        )


def _change_by_splitting(assembly: Assembly) -> float:
    """In eval mode, so without dropout. A loss that is random even so is judged by its mean."""
    workload, place = assembly.built.workload, assembly.place
    whole, *halves = _batches(assembly)
    weights = [float(workload.weight(half)) if workload.weight else 1.0 for half in halves]
    with assembly.evaluating() as call:

        def loss_of(batch: Any) -> float:
            data = move(batch, place.device, place.float_type)
            return float(call(lambda model: named(workload.loss(model, data)))["loss"])

        def split_loss() -> float:
            parts = zip(halves, weights, strict=True)
            return sum(weight * loss_of(half) for half, weight in parts if weight) / sum(weights)

        first, again = loss_of(whole), loss_of(whole)
        if abs(first - again) <= _FP32_TOLERANCE / 100 * abs(first):
            return _change([first], [split_loss()])
        draws = range(_DRAWS)
        return _change([loss_of(whole) for _ in draws], [split_loss() for _ in draws])


def _change(wholes: list[float], splits: list[float]) -> float:
    """As a share of the larger mean. It is 0 if chance could explain it."""
    whole, split = statistics.mean(wholes), statistics.mean(splits)
    error = math.sqrt((statistics.pvariance(wholes) + statistics.pvariance(splits)) / len(wholes))
    if abs(split - whole) <= _STANDARD_ERRORS * error:
        return 0.0
    return abs(split - whole) / max(abs(whole), abs(split))


def _batches(assembly: Assembly) -> list[Any]:
    """A batch, and its two halves."""
    workload, examples = assembly.built.workload, assembly.built.examples
    if workload.batch is not None:
        whole = workload.batch(_SAMPLES)
        if any(each.shape[:1] != (_SAMPLES,) for each in tensors_in(whole)):
            raise ValueError("not every tensor has a row for each sample")
        return [whole, *(map_tensors(whole, lambda each: each[half]) for half in _HALVES)]  # noqa: B023
    if examples is None:
        items = list(itertools.islice(workload.dataset, _SAMPLES))
    else:
        items = [examples.dataset[index] for index in range(_SAMPLES)]
    collate = examples.collate if examples else workload.collate or default_collate
    return [collate(items), *(collate(items[half]) for half in _HALVES)]
