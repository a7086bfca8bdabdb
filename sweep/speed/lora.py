"""Run peft's LoRA layers and bitsandbytes' 4-bit layers through one cheaper product.

Whatever is not plain LoRA, such as DoRA or a merged adapter, goes through peft's own code.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sweep.speed.kernels.frozen_product import DENSE, adapted_linear, parts_of
from sweep.speed.structure import Forward, wrap_forward
from sweep.speed.target import Target

_PEFT_LAYERS = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit"}


def has_adapters(model: nn.Module) -> bool:
    return any("lora_" in name for name, _ in model.named_parameters())


def apply(target: Target) -> None:
    module: Any
    for module in target.model.modules():
        if _is_4_bit(module) and _is_plain(module):
            module.packed_parts = parts_of(module.weight)
            for tensor in module.packed_parts[0]:  # or a CUDA graph would copy it at each replay
                torch._dynamo.mark_static_address(tensor, guard=False)
            wrap_forward(module, _without_adapter)
        elif f"{type(module).__module__}.{type(module).__name__}" in _PEFT_LAYERS:
            parts = [module.base_layer, *module.lora_A.values(), *module.lora_B.values()]
            if all(map(_is_plain, parts)) and not _is_a_variant(module):
                wrap_forward(module, _with_adapter)


def _is_a_variant(layer: Any) -> bool:
    """Before 0.16, peft had only DoRA."""
    return (
        bool(layer.lora_variant) if hasattr(layer, "lora_variant") else any(layer.use_dora.values())
    )


def _is_4_bit(module: Any) -> bool:
    state = getattr(getattr(module, "weight", None), "quant_state", None)
    return type(module).__module__.startswith("bitsandbytes.") and state is not None


def _is_plain(module: Any) -> bool:
    """Whether nothing is lost if it is not called. Offloading and sharding hook into a call."""
    is_dense = type(module) is nn.Linear and type(module.weight) is nn.Parameter
    has_hooks = module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module)
    return (is_dense or _is_4_bit(module)) and not has_hooks


def _compute_type(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def _can_run(base: Any, x: Tensor) -> bool:
    """A script may unfreeze or move a layer later. Without autocast, a layer sets its own type."""
    if not hasattr(base, "packed_parts"):
        return not base.weight.requires_grad
    is_as_its_own = torch.is_autocast_enabled(x.device.type) or base.compute_dtype == x.dtype
    return is_as_its_own and base.packed_parts[0][0].device == x.device


def _product(base: Any, x: Tensor, down: Tensor | None, up: Tensor | None) -> Tensor:
    if hasattr(base, "packed_parts"):
        weight, packing, sizes = base.packed_parts
    else:
        weight, packing, sizes = [base.weight], DENSE, (base.out_features, base.in_features)
    rows = x.to(_compute_type(x)).reshape(-1, x.shape[-1])
    result = adapted_linear(rows, down, up, packing, sizes, weight)
    if base.bias is not None:
        result = result + base.bias.to(result.dtype)
    return result.view(*x.shape[:-1], result.shape[-1])


def _without_adapter(forward: Forward) -> Forward:
    def call(layer: nn.Module, x: Tensor) -> Any:
        return _product(layer, x, None, None) if _can_run(layer, x) else forward(layer, x)

    return call


def _with_adapter(forward: Forward) -> Forward:
    def call(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        names, base, compute = layer.active_adapters, layer.base_layer, _compute_type(x)
        is_usual = not (args or kwargs or layer.disable_adapters or layer.merged)
        if not (is_usual and len(names) == 1 and names[0] in layer.lora_A and _can_run(base, x)):
            return forward(layer, x, *args, **kwargs)
        first, second = layer.lora_A[names[0]], layer.lora_B[names[0]]
        # Without autocast, peft computes an fp32 adapter in fp32.
        is_narrower = first.weight.dtype != compute and not torch.is_autocast_enabled(x.device.type)
        if is_narrower or second.bias is not None:
            return forward(layer, x)
        down = first.weight.to(compute)
        up = (second.weight * layer.scaling[names[0]]).to(compute)
        dropout = layer.lora_dropout[names[0]]
        if isinstance(dropout, nn.Identity):
            return _product(base, x, down, up)
        return _product(base, x, None, None) + dropout(x.to(compute)) @ down.T @ up.T

    return call
