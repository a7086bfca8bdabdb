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
    groups = optimizer.param_groups
    own = [{key: group[key] for key in ("fused", "foreach") if key in group} for group in groups]
    for group, flags in zip(groups, own, strict=True):
        undo.callback(group.update, flags)
    _switch(optimizer, fused)
    hooks = [
        optimizer.register_state_dict_post_hook(lambda _, saved: _with_flags(saved, own)),
        optimizer.register_load_state_dict_post_hook(lambda each: _switch(each, fused)),
    ]
    if fused:
        hooks.append(optimizer.register_step_pre_hook(_match_layouts))
    if fused and isinstance(optimizer, torch.optim.SGD):
        hooks.append(optimizer.register_step_pre_hook(_start_momentum))
    for hook in hooks:
        undo.callback(hook.remove)
    if not fused and hasattr(optimizer, "_step_supports_amp_scaling"):
        # The loss scaler would leave the unscaling to a kernel that is gone.
        undo.set(optimizer, _step_supports_amp_scaling=False)


def _switch(optimizer: Any, fused: bool) -> None:
    fused = fused and can_fuse(optimizer)  # a loaded state may have other groups
    for group in (group for group in optimizer.param_groups if "fused" in group):
        group["fused"] = fused
        if fused:
            group["foreach"] = None
    for parameter, state in optimizer.state.items():  # of a script that has resumed
        if torch.is_tensor(state.get("step")):
            state["step"] = state["step"].to(parameter.device if fused else "cpu")


def _with_flags(saved: dict[str, Any], own: list[dict[str, Any]]) -> None:
    """A checkpoint must go on as the script would, also without our hooks."""
    states = saved["state"]
    for group, flags in zip(saved["param_groups"], own, strict=False):
        group.update(flags)
        is_on_the_host = not (group.get("fused") or group.get("capturable"))
        for key in states.keys() & group["params"] if is_on_the_host else ():
            if torch.is_tensor(step := states[key].get("step")):
                states[key] = states[key] | {"step": step.cpu()}


def _match_layouts(optimizer: Any, *_: Any) -> None:
    """The fused kernels pair values by their place in memory, and a script may move a weight's."""
    for group in optimizer.param_groups:
        for weight in (each for each in group["params"] if each.ndim > 1):
            if _differ(weight, weight.grad):
                weight.grad = torch.empty_like(weight).copy_(weight.grad)
            for name, value in optimizer.state.get(weight, {}).items():
                if name != "step" and _differ(weight, value):
                    optimizer.state[weight][name] = torch.empty_like(weight).copy_(value)


def _differ(weight: torch.Tensor, other: Any) -> bool:
    if type(other) is not torch.Tensor or other.is_sparse or other.stride() == weight.stride():
        return False
    return other.shape == weight.shape and not (weight.is_contiguous() and other.is_contiguous())


def _start_momentum(optimizer: Any, *_: Any) -> None:
    """SGD's fused kernel fails if only some weights have momentum, as after unfreezing a layer.

    Without dampening, a momentum of zero gives the same first step as none.
    """
    for group in (group for group in optimizer.param_groups if group["momentum"]):
        for weight in (each for each in group["params"] if each.requires_grad):
            if optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
