"""Let cuDNN time its kernels for each convolution. This holds for the whole process."""

import torch
from torch import nn

from sweep.base.errors import Unsupported
from sweep.speed.target import Target


def apply(value: bool, target: Target) -> None:
    if target.device.type != "cuda":
        raise Unsupported("cudnn_benchmark chooses among cuDNN's kernels; it needs a GPU.")
    if not any(isinstance(module, nn.modules.conv._ConvNd) for module in target.model.modules()):
        raise Unsupported("cudnn_benchmark is for convolutions, and this model has none.")
    target.undo.set(torch.backends.cudnn, benchmark=True)
