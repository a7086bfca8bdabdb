"""Build a model for FSDP without ever holding it whole.

It is made on the meta device, and gets stand-ins for its weights. Each layer then gets its real
weights just before it is sharded.
"""

import math
from collections.abc import Iterable

import torch
from torch import nn

from sweep.catalog.spec import TrialSpec
from sweep.speed.structure import count_parameters

# A smaller model is built whole, which gives it the same random weights as in one process.
_LEAST_PARAMETERS = 2**26
_STAND_IN_DEVIATION = 0.02


def is_sharded(spec: TrialSpec) -> bool:
    return spec.parallel.kind == "fsdp" and spec.parallel.world_size > 1


def is_large(model: nn.Module) -> bool:
    return count_parameters(model) >= _LEAST_PARAMETERS


def give_stand_ins(model: nn.Module, device: torch.device) -> None:
    """Random weights whose rows overlap. The model can run with them, and they take no memory."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight not in made:  # tied weights stay tied
                values = torch.randn(sum(weight.shape) + 1, device=device, dtype=weight.dtype)
                view = (values * _STAND_IN_DEVIATION).as_strided(weight.shape, [1] * weight.ndim)
                made[weight] = nn.Parameter(view, weight.requires_grad)
            setattr(module, name, made[weight])


def unsharded_modules(part: nn.Module) -> list[nn.Module]:
    """`part` and what is in it, without what FSDP has taken already."""
    if hasattr(part, "reshard"):
        return []
    return [part, *(each for child in part.children() for each in unsharded_modules(child))]


def weights_of(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    return list(dict.fromkeys(each for m in modules for each in m.parameters(recurse=False)))


def make_room(weight: nn.Parameter) -> None:
    """Replace a stand-in by memory of its own. Whatever is not then initialized shows as NaN."""
    weight.data = weight.new_full(weight.shape, math.nan)
