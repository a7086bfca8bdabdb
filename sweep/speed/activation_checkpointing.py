"""Recompute some layers' activations in the backward pass, in place of keeping them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sweep.speed.structure import Forward, wrap_forward


def checkpoint_layers(layers: Sequence[nn.Module], share: float) -> None:
    """The first layers are chosen: they are recomputed last, when most memory is free again."""
    for layer in layers[: math.ceil(share * len(layers) - 1e-9)]:
        wrap_forward(layer, _recomputed)


def _recomputed(forward: Forward) -> Forward:
    def recomputed(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(module, *args, **kwargs)
        return checkpoint(forward, module, *args, use_reentrant=False, **kwargs)

    return recomputed
