"""The kernel behind `scaled_dot_product_attention`. The choice holds for the whole process."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.compiler.config
from torch import nn
from torch.nn.attention import SDPBackend

from sweep.base.errors import Unsupported
from sweep.base.undo import Undo
from sweep.speed.structure import nodes_behind
from sweep.speed.target import Target

KERNELS = {"cudnn": "cudnn", "flash": "flash", "efficient": "mem_efficient", "math": "math"}
_BACKWARD = re.compile("ScaledDotProduct(Cudnn|Flash|Efficient)Attention")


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


def facts_behind(losses: Any) -> dict[str, Any]:
    """The `Facts` that the losses' autograd graph shows. Compiled code hides its own part."""
    nodes = nodes_behind(losses)
    found = filter(None, (_BACKWARD.match(node.name()) for node in nodes))
    types = {each.dtype for node in nodes for each in getattr(node, "_input_metadata", ())}
    is_hidden = not types or any("Compiled" in node.name() for node in nodes)
    return {
        "attention_kernels": tuple(sorted({match[1].lower() for match in found})),
        "attends_in_fp32": not (is_hidden or types & {torch.bfloat16, torch.float16}),
    }


def apply(name: str, target: Target) -> None:
    if target.facts and not target.facts.has_attention:
        raise Unsupported("This model does not use torch's attention kernels; use attention=auto.")
    if target.facts and target.spec.data.batching == "pack":
        raise Unsupported("Packed rows have an attention kernel of their own; use attention=auto.")
    if target.device.type != "cuda" and name in ("cudnn", "efficient"):
        raise Unsupported(f"attention={name} needs a GPU; a CPU has flash and math.")
    # The compile cache's key leaves these flags out, and would serve another kernel's graph.
    config = torch.compiler.config
    target.undo.set(config, cache_key_tag=f"{config.cache_key_tag} attention={name}")
    enable_only([name], target.undo)


def enable_only(names: Collection[str], undo: Undo) -> None:
    for name, flag in KERNELS.items():
        enable = getattr(torch.backends.cuda, f"enable_{flag}_sdp")
        undo.callback(enable, getattr(torch.backends.cuda, f"{flag}_sdp_enabled")())
        enable(name in names)


def allow_other_kernels(name: str) -> None:
    """Keep `name` first, and let the others take the inputs that it cannot, as in generation."""
    if name == "math":  # it takes every input
        return
    enable_only(KERNELS, Undo())
    first = int(getattr(SDPBackend, f"{name.upper()}_ATTENTION"))
    order = torch._C._get_sdp_priority_order()
    torch._C._set_sdp_priority_order(sorted(order, key=lambda kernel: kernel != first))
