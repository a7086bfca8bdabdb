"""Keep images and sound with their channels innermost, which is how matrix units want them.

A 2D or 3D convolution gives its output the format of its weight, and most other operations keep the
format that they are given. torch has no such format for 1D, so those run as 2D ones of height 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sweep.base.errors import Unsupported
from sweep.speed.structure import Forward, wrap_forward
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
    for weight in (weight for module in convolutions for weight in module.parameters()):
        if weight.ndim in _FORMATS:
            weight.data = weight.data.to(memory_format=_FORMATS[weight.ndim])
    for module in in_1d:
        wrap_forward(module, _as_2d)


def _is_plain_1d(module: nn.Module) -> bool:
    runs_as_torchs = getattr(module.forward, "__func__", None) is nn.Conv1d.forward
    has_own_kernel = getattr(type(module), "_conv_forward", None) is not nn.Conv1d._conv_forward
    return runs_as_torchs and not has_own_kernel and module.padding_mode == "zeros"


def _as_2d(_: Forward) -> Forward:
    def forward(conv: nn.Conv1d, input: Tensor) -> Tensor:
        row = input.mT.contiguous().unsqueeze(-3).movedim(-1, -3)  # an image of one row
        padding = conv.padding if isinstance(conv.padding, str) else (0, *conv.padding)
        weight, stride, dilation = conv.weight.unsqueeze(2), (1, *conv.stride), (1, *conv.dilation)
        return F.conv2d(row, weight, conv.bias, stride, padding, dilation, conv.groups).squeeze(-2)

    return forward
