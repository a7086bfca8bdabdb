"""Recompute some layers' activations in the backward pass, in place of keeping them."""

import math
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sweep.speed.structure import Forward, wrap_forward
from sweep.speed.target import Target

_ROUNDING = 1e-9  # so that 0.3 of 10 layers is 3, although the product is a little more


def apply(share: float, target: Target) -> None:
    """The first layers are chosen: they are recomputed last, when most memory is free again."""
    layers = target.needed_layers("activation_checkpointing")
    for layer in layers[: math.ceil(share * len(layers) - _ROUNDING)]:
        wrap_forward(layer, _recomputed)


def _recomputed(forward: Forward) -> Forward:
    def recomputed(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(module, *args, **kwargs)
        return checkpoint(forward, module, *args, use_reentrant=False, **kwargs)

    return recomputed
