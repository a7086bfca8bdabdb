"""Count the samples and tokens in a batch, without waiting for the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Counted:
    """One micro-batch."""

    samples: int | None
    tokens: int | Tensor | None = None  # a tensor, if its mask is on a GPU
    padded_tokens: int | None = None
    targets: int | None = None  # its `labels` that have a loss, if the model shifts them
    shape: tuple[int, ...] = ()  # of its first tensor
    is_longest: bool = False  # it holds the data's longest example, because we put it there


def first_tensor(data: Any) -> Tensor | None:
    if isinstance(data, Tensor):
        return data if data.ndim else None
    if isinstance(data, Mapping):
        data = [data.get("input_ids"), *data.values()]
    if isinstance(data, list | tuple):
        return next((found for item in data if (found := first_tensor(item)) is not None), None)
    return None


def count(
    data: Any, samples: int | None, *, holds_tokens: bool, is_longest: bool = False
) -> Counted:
    """Tokens are `input_ids`, or under `holds_tokens` a first tensor that is rows of integers."""
    first = first_tensor(data)
    if first is None:
        return Counted(samples=samples, is_longest=is_longest)
    named = _holder_of_ids(data)
    tokens: int | Tensor | None = None
    if named or (holds_tokens and first.ndim == 2 and not first.is_floating_point()):
        ids, mask = (named["input_ids"], named.get("attention_mask")) if named else (first, None)
        tokens, first = ids.numel(), ids
        if isinstance(mask, Tensor) and mask.shape == ids.shape:
            tokens = int(mask.count_nonzero()) if mask.is_cpu else mask.count_nonzero()
    labels, targets = named.get("labels") if named else None, None
    if isinstance(labels, Tensor) and labels.is_cpu and labels.ndim == 2:
        targets = int((labels[:, 1:] >= 0).count_nonzero())
    return Counted(
        targets=targets,
        samples=first.shape[0] if samples is None else samples,
        tokens=tokens,
        padded_tokens=None if tokens is None else first.numel(),
        shape=tuple(first.shape),
        is_longest=is_longest,
    )


def _holder_of_ids(data: Any) -> Mapping[str, Any] | None:
    if isinstance(data, Mapping):
        return data if isinstance(data.get("input_ids"), Tensor) else None
    if isinstance(data, list | tuple):
        return next(filter(None, map(_holder_of_ids, data)), None)
    return None
