"""Settings that hold for the whole process: the attention kernel and the CUDA allocator."""

from collections.abc import Iterable
from pathlib import Path

import torch
import torch.compiler.config
from torch import nn

from sweep.base.errors import Unsupported


def uses_attention(model: nn.Module, files: Iterable[str]) -> bool:
    """Whether the model seems to call `scaled_dot_product_attention`. `files` are its sources."""
    implementation = getattr(getattr(model, "config", None), "_attn_implementation", None)
    if isinstance(implementation, str):  # transformers knows
        return implementation == "sdpa"
    names = (f"{name} {type(module).__name__}".lower() for name, module in model.named_modules())
    sources = (Path(file).read_bytes() for file in files if file.endswith(".py"))
    return any("attention" in name or "attn" in name for name in names) or any(
        b"scaled_dot_product_attention" in source for source in sources
    )


def choose_attention(name: str, device: torch.device) -> None:
    if name == "auto":
        return
    if device.type != "cuda" and name in ("cudnn", "efficient"):
        raise Unsupported(f"attention={name} needs a GPU; a CPU has flash and math.")
    # The compile cache's key leaves these flags out, and would serve another kernel's graph.
    torch.compiler.config.cache_key_tag += f" attention={name}"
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
