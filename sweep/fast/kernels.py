"""Settings that hold for the whole process: the attention kernel and the CUDA allocator."""

import torch

from sweep.errors import Unsupported


def choose_attention(name: str, device: torch.device) -> None:
    if name == "auto":
        return
    if device.type != "cuda" and name in ("cudnn", "efficient"):
        raise Unsupported(f"attention={name} needs a GPU; a CPU has flash and math.")
    torch.backends.cuda.enable_cudnn_sdp(name == "cudnn")
    torch.backends.cuda.enable_flash_sdp(name == "flash")
    torch.backends.cuda.enable_mem_efficient_sdp(name == "efficient")
    torch.backends.cuda.enable_math_sdp(name == "math")


def choose_allocator(name: str, device: torch.device) -> None:
    """This holds for memory that is reserved from now on."""
    if name == "default":
        return
    if device.type != "cuda":
        raise Unsupported("allocator=expandable is a mode of the CUDA allocator; it needs a GPU.")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
