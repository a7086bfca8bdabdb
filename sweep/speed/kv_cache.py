"""Keep transformers' cache of keys and values out of training.

Only generation reads it. In training it breaks checkpointing, which would fill it twice, and
makes the compiler build a graph for each layer.
"""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from sweep.speed.structure import Forward, wrap_forward
from sweep.speed.target import Target


def apply(target: Target) -> None:
    _leave_out_cache(target.model)


def _leave_out_cache(module: nn.Module) -> None:
    """The model's config stays as it is, so a saved model still generates with its cache."""
    config: Any = getattr(module, "config", None)
    caches = hasattr(config, "get_text_config") and getattr(
        config.get_text_config(), "use_cache", False
    )
    if caches and "use_cache" in inspect.signature(type(module).forward).parameters:
        wrap_forward(module, functools.partial(_without_cache, in_any_mode=not module.training))
        return
    for child in module.children():
        _leave_out_cache(child)


def _without_cache(forward: Forward, in_any_mode: bool) -> Forward:
    """A script may generate without `no_grad`. One that trains in eval mode shows no difference."""

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_open = kwargs.get("use_cache") is None and kwargs.get("past_key_values") is None
        trains = torch.is_grad_enabled() and (module.training or in_any_mode)
        if is_open and len(args) <= 1 and trains:
            kwargs["use_cache"] = False
        return forward(module, *args, **kwargs)

    return call
