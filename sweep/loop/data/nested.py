"""Find, change and move the tensors of a batch, however its containers are nested."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def map_tensors(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with `change` applied to tensors and to whatever else has `.to`."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        changed = {key: map_tensors(value, change) for key, value in batch.items()}
        if type(batch) is dict or not isinstance(batch, MutableMapping):
            return changed
        same_kind = copy.copy(batch)
        for key, value in changed.items():
            same_kind[key] = value
        return same_kind
    if hasattr(batch, "to") and not isinstance(batch, type):
        return change(batch)
    if isinstance(batch, list | tuple):
        items = [map_tensors(item, change) for item in batch]
        if hasattr(batch, "_fields"):  # a named tuple takes its items as separate arguments
            return type(batch)(*items)
        return type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        clone = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(clone, field.name, map_tensors(getattr(batch, field.name), change))
        return clone
    return batch


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_tensors(batch, note)
    return [leaf for leaf in found if isinstance(leaf, Tensor)]


def move(batch: Any, device: torch.device, float_type: torch.dtype | None = None) -> Any:
    def to_device(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.to(device)
        dtype = float_type if leaf.dtype is torch.float32 else None
        return leaf.to(device, dtype, non_blocking=True)

    return map_tensors(batch, to_device)
