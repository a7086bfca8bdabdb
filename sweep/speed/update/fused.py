"""Switch an optimizer that a script has made to torch's fused kernel, or back."""

import inspect
from typing import Any

import torch

from sweep.base.errors import Unsupported
from sweep.base.undo import Undo

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def can_fuse(optimizer: Any) -> bool:
    """A subclass with a step of its own would ignore the flag."""
    step = inspect.unwrap(type(optimizer).step)
    if not any(step is inspect.unwrap(kind.step) for kind in _FUSABLE):
        return False
    if any(group.get("dampening") for group in optimizer.param_groups):  # see `_start_momentum`
        return False
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    return all(each.is_floating_point() and (each.is_cuda or each.is_cpu) for each in parameters)


def fuse(optimizer: Any, fused: bool, undo: Undo) -> None:
    if fused and not can_fuse(optimizer):
        raise Unsupported(
            f"This {type(optimizer).__name__} has no fused kernel. torch's Adam, AdamW and SGD "
            "have one, for weights of real numbers and without dampening."
        )
    for group in (group for group in optimizer.param_groups if "fused" in group):
        undo.callback(group.update, fused=group["fused"], foreach=group.get("foreach"))
        group["fused"] = fused
        if fused:
            group["foreach"] = None
    if fused and isinstance(optimizer, torch.optim.SGD):
        undo.callback(optimizer.register_step_pre_hook(_start_momentum).remove)
    if not fused and hasattr(optimizer, "_step_supports_amp_scaling"):
        # The loss scaler would leave the unscaling to a kernel that is gone.
        undo.set(optimizer, _step_supports_amp_scaling=False)
    for parameter, state in optimizer.state.items():  # of a script that has resumed
        if torch.is_tensor(state.get("step")):
            state["step"] = state["step"].to(parameter.device if fused else "cpu")


def _start_momentum(optimizer: Any, *_: Any) -> None:
    """SGD's fused kernel fails if only some weights have momentum, as after unfreezing a layer.

    Without dampening, a momentum of zero gives the same first step as none.
    """
    for group in (group for group in optimizer.param_groups if group["momentum"]):
        for weight in (each for each in group["params"] if each.requires_grad):
            if optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
