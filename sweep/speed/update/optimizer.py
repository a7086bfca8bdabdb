"""Build the optimizer and its learning-rate schedule."""

import importlib.util
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from hydra.utils import get_object
from torch import nn

from sweep.base.errors import BadInput, Unsupported, install_hint, nearest
from sweep.catalog.groups import Scheduler
from sweep.speed.structure import named_head

ParamGroups = Iterable[dict[str, Any]] | Callable[[nn.Module], Iterable[dict[str, Any]]]


def optimizer_class(node: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The class that the `optimizer` group names, and its arguments."""
    target = node["_target_"]
    if target.startswith("torchao.") and importlib.util.find_spec("torchao") is None:
        raise Unsupported(install_hint("torchao", "torchao"))
    try:
        cls = get_object(target)
        accepted = inspect.signature(cls).parameters
    except (ImportError, ValueError, TypeError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise BadInput(f"optimizer._target_={target} cannot be loaded: {reason}") from None
    arguments = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in node.items()
        if key not in ("_target_", "preset") and value is not None
    }
    if not any(part.kind is part.VAR_KEYWORD for part in accepted.values()):
        for key in arguments.keys() - accepted.keys():
            raise BadInput(
                f"optimizer.{key} is not an argument of {target}; correct it, or set it to null. "
                f"{nearest(key, accepted)}"
            )
    return cls, arguments


def build_optimizer(
    node: dict[str, Any],
    model: nn.Module,
    groups: Iterable[dict[str, Any]] | None,
    head: nn.Module | None,
) -> torch.optim.Optimizer:
    """Norms and biases get no weight decay, unless their group states one."""
    cls, arguments = optimizer_class(node)
    by_role = getattr(cls, "wants_hidden_groups", False)
    head = head or named_head(model)  # a guessed one would regroup the state in saved checkpoints
    edges = [m for m in model.modules() if isinstance(m, nn.Embedding)] + [head]
    outer = {id(p) for module in edges if module is not None for p in module.parameters()}
    split: list[dict[str, Any]] = []
    for group in [{"params": model.parameters()}] if groups is None else groups:
        kinds: dict[tuple[bool, bool], list[nn.Parameter]] = {}
        for parameter in group["params"]:
            spared = parameter.ndim < 2 and "weight_decay" not in group
            hidden = by_role and parameter.ndim == 2 and id(parameter) not in outer
            if parameter.requires_grad:
                kinds.setdefault((spared, hidden), []).append(parameter)
        for (spared, hidden), parameters in sorted(kinds.items()):
            split.append({**group, "params": parameters})
            split[-1] |= {"weight_decay": 0.0} if spared else {}
            split[-1] |= {"hidden": hidden} if by_role else {}
    if not split:
        raise BadInput("The model has no parameters that require gradients.")
    try:
        return cls(split, **arguments)  # type: ignore[no-any-return, unused-ignore]
    except (ValueError, TypeError) as error:
        raise BadInput(f"optimizer: {node['_target_']} refuses its arguments: {error}") from None


def rate_factor(step: int, schedule: Scheduler, total_steps: int) -> float:
    """The share of the full learning rate at `step`, counted from 0."""
    if step < schedule.warmup_steps:
        rising = schedule.start + (1 - schedule.start) * step / schedule.warmup_steps
        return max(rising, schedule.floor) if schedule.kind == "constant" else rising
    done = min(1.0, (step - schedule.warmup_steps) / max(1, total_steps - schedule.warmup_steps))
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return schedule.floor + (1 - schedule.floor) * left[schedule.kind]


def build_scheduler(
    optimizer: torch.optim.Optimizer, schedule: Scheduler, total_steps: int
) -> torch.optim.lr_scheduler.LambdaLR | None:
    if schedule.kind == "constant" and not schedule.warmup_steps:
        return None
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: rate_factor(step, schedule, total_steps)
    )
