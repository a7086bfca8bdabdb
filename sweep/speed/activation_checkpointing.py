"""Recompute some layers' activations in the backward pass, in place of keeping them."""

import contextlib
import functools
import math
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sweep.speed.structure import Forward, is_under_a_transform, wrap_forward
from sweep.speed.target import Target

_CACHES = ("past_key_values", "past_key_value", "layer_past")  # as transformers' layers name it
_ROUNDING = 1e-9  # so that 0.3 of 10 layers is 3, although the product is a little more


def apply(share: float, target: Target) -> None:
    """The first layers are chosen: they are recomputed last, when most memory is free again.

    The share holds for each class of layer, such as a vision tower's and a decoder's.
    """
    layers = target.needed_layers("activation_checkpointing")
    for kind in set(map(type, layers)):
        alike = [layer for layer in layers if type(layer) is kind]
        for layer in alike[: math.ceil(share * len(alike) - _ROUNDING)]:
            wrap_forward(layer, _recomputed)


def _recomputed(forward: Forward) -> Forward:
    def recomputed(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A second pass would add to a cache of keys and values again.
        has_cache = any(kwargs.get(name) is not None for name in _CACHES)
        if has_cache or not torch.is_grad_enabled() or is_under_a_transform():
            return forward(module, *args, **kwargs)
        if not torch.compiler.is_compiling():  # a compiled graph changes its buffers only once
            kwargs["context_fn"] = functools.partial(_contexts, module)
        return checkpoint(forward, module, *args, use_reentrant=False, **kwargs)

    return recomputed


def _contexts(layer: nn.Module) -> tuple[Any, Any]:
    """For the first pass, and for the second. That one works on the buffers as the first did."""
    parts = (part for part in layer.modules() if part._buffers)
    before = {
        part: {name: each if each is None else each.clone() for name, each in part._buffers.items()}
        for part in parts
    }
    return contextlib.nullcontext(), _OtherBuffers(before)


class _OtherBuffers:
    """So that running statistics, such as BatchNorm's, are not updated a second time."""

    def __init__(self, buffers: dict[nn.Module, dict[str, Any]]) -> None:
        self._buffers = buffers

    def _swap(self, *_: Any) -> None:
        for part, others in self._buffers.items():
            self._buffers[part] = dict(part._buffers)
            part._buffers.update(others)

    __enter__ = __exit__ = _swap
