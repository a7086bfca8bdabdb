"""A Hugging Face model for FSDP, whose layers get their weights one by one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sweep.catalog.models import HfModel
from sweep.loop.models import in_parts
from sweep.loop.models.hugging_face.weights import instantiate

Fill = Callable[[nn.Module], None]


def instantiate_in_parts(
    named: HfModel,
    config: Any,
    auto_class: Any,
    device: torch.device,
    dtype: torch.dtype,
    trained_type: torch.dtype,
) -> tuple[Any, Fill]:
    """The model, and the function that gives a part its weights. `dtype` is for frozen ones."""
    host = torch.device("cpu")
    settle = functools.partial(_settle, device=device, types=(dtype, trained_type))
    if named.pretrained:  # in their stored type, the weights are only mapped from their files
        return instantiate(named, config, auto_class, host, "auto"), settle
    with torch.random.fork_rng(devices=[]):
        model = instantiate(named, config, auto_class, torch.device("meta"), dtype)
    if not in_parts.is_large(model):
        return instantiate(named, config, auto_class, host, dtype), settle
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device=device))
    _initialize(model, list(model.modules()))  # this reaches only the buffers
    in_parts.give_stand_ins(model, device)

    def fill(part: nn.Module) -> None:
        adapters = {each for name, each in part.named_modules() if "lora_" in name}
        modules = [each for each in in_parts.unsharded_modules(part) if each not in adapters]
        for weight in in_parts.weights_of(modules):
            in_parts.make_room(weight)
        for module in modules:  # transformers leaves some of torch's layers to their constructors
            if type(module).__module__.startswith("torch.") and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]
        _initialize(model, modules)
        settle(part)

    return model, fill


def _initialize(model: Any, modules: list[nn.Module]) -> None:
    """Have transformers initialize these modules, and no others."""
    chosen = set(modules)
    for module in model.modules():
        module._is_hf_initialized = module not in chosen
    model.initialize_weights()


def _settle(part: nn.Module, device: torch.device, types: tuple[torch.dtype, torch.dtype]) -> None:
    for weight in in_parts.weights_of(in_parts.unsharded_modules(part)):
        frozen, trained = types
        dtype = trained if weight.requires_grad else frozen
        weight.data = weight.data.to(device, dtype if weight.is_floating_point() else None)
