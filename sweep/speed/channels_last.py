"""Keep images and sound with their channels innermost, which is how matrix units want them.

A 2D or 3D convolution gives its output the format of its weight, and most other operations keep the
format that they are given. torch has no such format for 1D, so those run as 2D ones of height 1.

A user's script may `view` any weight or activation at any time, which fails in that format. So its
weights keep theirs, each convolution's input is converted instead, and `view` copies where it must.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from sweep.base.errors import Unsupported
from sweep.base.undo import Undo
from sweep.speed.structure import (
    Forward,
    is_under_a_transform,
    replace_tensor_methods,
    wrap_forward,
)
from sweep.speed.target import Target

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}  # by a weight's number of axes


def apply(value: bool, target: Target) -> None:
    kinds = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d
    convolutions = [module for module in target.model.modules() if isinstance(module, kinds)]
    in_1d = list(filter(_is_plain_1d, target.model.modules()))
    if not (convolutions or in_1d):
        raise Unsupported(
            "channels_last is for convolutions, and this model has none that it can change."
        )
    if target.spec.parallel.kind == "fsdp":
        raise Unsupported("FSDP cannot shard channels_last weights; use parallel=ddp.")
    for module in in_1d:
        wrap_forward(module, _as_2d)
    if target.is_foreign:
        for module in convolutions:
            wrap_forward(module, _with_converted_input)
        for entry in target.entries:
            wrap_forward(entry, _with_contiguous_outputs)
        _let_views_copy(target.undo)
        return
    for weight in (weight for module in convolutions for weight in module.parameters()):
        if weight.ndim in _FORMATS:
            weight.data = weight.data.to(memory_format=_FORMATS[weight.ndim])


def _with_converted_input(forward: Forward) -> Forward:
    def call(conv: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        has_batch_axis = input.ndim == len(conv.kernel_size) + 2
        if has_batch_axis and not is_under_a_transform():
            input = input.to(memory_format=_FORMATS[input.ndim])
        return forward(conv, input, *args, **kwargs)

    return call


def _with_contiguous_outputs(forward: Forward) -> Forward:
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = forward(module, *args, **kwargs)
        is_plain = not any(map(_is_converted, tree_leaves(result)))
        return result if is_plain else tree_map_only(_is_converted, Tensor.contiguous, result)

    return call


def _is_converted(value: Any) -> bool:
    """Not a subclass: asking the fused loss's logits for their layout would compute them."""
    is_dense = type(value) is Tensor and value.layout is torch.strided
    return is_dense and value.ndim > 2 and not value.is_contiguous()


def _let_views_copy(undo: Undo) -> None:
    view = Tensor.view

    def view_or_copy(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return view(tensor, *args, **kwargs)
        except (RuntimeError, ValueError):  # the compiler's fake tensors raise the second
            if tensor.is_contiguous():
                raise
        return view(tensor.contiguous(), *args, **kwargs)

    replace_tensor_methods(
        undo, view=view_or_copy, view_as=lambda tensor, other: tensor.view(other.shape)
    )


def _is_plain_1d(module: nn.Module) -> bool:
    if not isinstance(module, nn.Conv1d):
        return False
    runs_as_torchs = getattr(module.forward, "__func__", None) is nn.Conv1d.forward
    has_own_kernel = type(module)._conv_forward is not nn.Conv1d._conv_forward
    return runs_as_torchs and not has_own_kernel and module.padding_mode == "zeros"


def _as_2d(_: Forward) -> Forward:
    def forward(conv: nn.Conv1d, input: Tensor) -> Tensor:
        row = input.mT.contiguous().unsqueeze(-3).movedim(-1, -3)  # an image of one row
        padding = conv.padding if isinstance(conv.padding, str) else (0, *conv.padding)
        weight, stride, dilation = conv.weight.unsqueeze(2), (1, *conv.stride), (1, *conv.dilation)
        return F.conv2d(row, weight, conv.bias, stride, padding, dilation, conv.groups).squeeze(-2)

    return forward
