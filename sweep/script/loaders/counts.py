"""Count the samples and tokens in a batch, without waiting for the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_IDS = "input_ids"
_ONE_THREAD_VALUES = 2**15 - 1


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
    texts = _texts_in(named) if named else []
    if not texts and holds_tokens and first.ndim == 2 and not first.is_floating_point():
        texts = [(first, None)]
    first = texts[0][0] if texts else first
    labels, targets = named.get("labels") if named else None, None
    if isinstance(labels, Tensor) and labels.is_cpu and labels.ndim == 2:
        targets = sum(int((part >= 0).count_nonzero()) for part in _small_parts(labels[:, 1:]))
    return Counted(
        targets=targets,
        samples=first.shape[0] if samples is None else samples,
        tokens=sum(_real_tokens(*text) for text in texts) if texts else None,
        padded_tokens=sum(ids.numel() for ids, _ in texts) if texts else None,
        shape=tuple(first.shape),
        is_longest=is_longest,
    )


def _texts_in(batch: Mapping[Any, Any]) -> list[tuple[Tensor, Any]]:
    """The ids and the mask of each. A pair has names such as `chosen_input_ids`."""
    names = [_IDS] if _IDS in batch else [key for key in batch if str(key).endswith(f"_{_IDS}")]
    return [
        (batch[name], batch.get(name.replace(_IDS, "attention_mask")))
        for name in names
        if isinstance(batch[name], Tensor)
    ]


def _real_tokens(ids: Tensor, mask: Any) -> int | Tensor:
    if not (isinstance(mask, Tensor) and mask.shape == ids.shape):
        return ids.numel()
    if not mask.is_cpu:
        return mask.count_nonzero()
    return sum(int(part.count_nonzero()) for part in _small_parts(mask))


def _small_parts(values: Tensor) -> Sequence[Tensor]:
    """For more values torch would wake its threads, which has cost a step over 20 ms."""
    if values.numel() <= _ONE_THREAD_VALUES:
        return [values]
    return values.split(max(1, len(values) * _ONE_THREAD_VALUES // values.numel()))


def _holder_of_ids(data: Any) -> Mapping[str, Any] | None:
    if isinstance(data, Mapping):
        return data if _texts_in(data) else None
    if isinstance(data, list | tuple):
        return next(filter(None, map(_holder_of_ids, data)), None)
    return None
