"""Keep images with their channels innermost, which is how matrix units want them.

Only the convolutions' weights are changed. A convolution gives its output the format of its
weight, and most other operations keep the format that they are given.
"""

import torch
from torch import nn

from sweep.base.errors import Unsupported
from sweep.speed.target import Target

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}  # by a weight's number of axes


def apply(value: bool, target: Target) -> None:
    kinds = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d
    convolutions = [module for module in target.model.modules() if isinstance(module, kinds)]
    if not convolutions:
        raise Unsupported("channels_last is for 2D and 3D convolutions, and this model has none.")
    if target.spec.parallel.kind == "fsdp":
        raise Unsupported("FSDP cannot shard channels_last weights; use parallel=ddp.")
    for weight in (weight for module in convolutions for weight in module.parameters()):
        if weight.ndim in _FORMATS:
            weight.data = weight.data.to(memory_format=_FORMATS[weight.ndim])
