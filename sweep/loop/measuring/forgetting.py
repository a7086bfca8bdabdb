"""Run a forward and a backward pass in little memory, where the gradients need not be right."""

from typing import Any

import torch
from torch import Tensor

_SMALL_ELEMENTS = 2**16  # forgetting a smaller tensor saves next to nothing


def forgetting() -> torch.autograd.graph.saved_tensors_hooks:
    """Within this context, the backward pass gets zeros in place of the saved activations."""
    return torch.autograd.graph.saved_tensors_hooks(_forget, _make_up)


def _forget(saved: Tensor) -> Any:
    """Keep only the layout of a large activation. Indices must stay valid, so they are kept."""
    if (
        type(saved) is not Tensor
        or not saved.is_floating_point()
        or saved.numel() < _SMALL_ELEMENTS
    ):
        return saved.detach()
    return saved.shape, saved.stride(), saved.dtype, saved.device


def _make_up(kept: Any) -> Tensor:
    if isinstance(kept, Tensor):
        return kept
    shape, strides, dtype, device = kept
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.zeros(span, dtype=dtype, device=device).as_strided(shape, strides)
