"""The kernel behind `scaled_dot_product_attention`. The choice holds for the whole process."""

from collections.abc import Iterable
from pathlib import Path

import torch
import torch.compiler.config
from torch import nn

from sweep.base.errors import Unsupported
from sweep.speed.target import Target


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


def apply(name: str, target: Target) -> None:
    if target.facts and not target.facts.has_attention:
        raise Unsupported("This model does not use torch's attention kernels; use attention=auto.")
    if target.facts and target.spec.data.batching == "pack":
        raise Unsupported("Packed rows have an attention kernel of their own; use attention=auto.")
    if target.device.type != "cuda" and name in ("cudnn", "efficient"):
        raise Unsupported(f"attention={name} needs a GPU; a CPU has flash and math.")
    # The compile cache's key leaves these flags out, and would serve another kernel's graph.
    torch.compiler.config.cache_key_tag += f" attention={name}"
    torch.backends.cuda.enable_cudnn_sdp(name == "cudnn")
    torch.backends.cuda.enable_flash_sdp(name == "flash")
    torch.backends.cuda.enable_mem_efficient_sdp(name == "efficient")
    torch.backends.cuda.enable_math_sdp(name == "math")
