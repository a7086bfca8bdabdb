"""The mode of CUDA's caching allocator. It holds for memory that is reserved from then on."""

import os

import torch

from sweep.base.errors import Unsupported

_EXPANDABLE = "expandable_segments:True"


def apply(value: str, device: torch.device) -> None:
    if device.type != "cuda":
        raise Unsupported("allocator=expandable is a mode of the CUDA allocator; it needs a GPU.")
    torch._C._accelerator_setAllocatorSettings(_EXPANDABLE)


def environment_asks_for_expandable() -> bool:
    names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    return any(_EXPANDABLE in os.environ.get(name, "") for name in names)
