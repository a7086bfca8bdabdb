"""Apply every declared speed setting. The one called KEY is implemented in `KEY.py`.

Such a file has `apply(value, target)`, or `apply(value, device)` for the stage `process`. It may
have `verify(value, target)`, which raises if the setting had no effect on a forward pass.
"""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from sweep.catalog.settings import SETTINGS
from sweep.catalog.spec import TrialSpec
from sweep.speed.kv_cache import leave_out_cache
from sweep.speed.lora import cheapen_adapters
from sweep.speed.target import Target

_MODULES = {key: import_module(f"sweep.speed.{key}") for key in SETTINGS if SETTINGS[key].stage}


def _chosen(spec: TrialSpec, *stages: str) -> Iterator[tuple[Any, Any]]:
    """The implementation and the value of each setting that is not at its default."""
    for stage in stages:
        for key, setting in SETTINGS.items():
            if setting.stage == stage and not setting.is_default(spec.speed[key]):
                yield _MODULES[key], spec.speed[key]


def prepare_process(spec: TrialSpec, device: torch.device) -> None:
    """Call this before anything is put on the device."""
    for module, value in _chosen(spec, "process"):
        module.apply(value, device)


def speed_up(target: Target) -> None:
    """Change the model in place. Its parameters and their names stay as they are."""
    chosen = list(_chosen(target.spec, "model", "last"))
    if chosen or not target.spec.script:  # a script without changes stays untouched
        leave_out_cache(target.model)
        cheapen_adapters(target.model)
    for module, value in chosen:
        module.apply(value, target)


def verify(target: Target) -> None:
    """Call this after the first forward pass, so that no row names a setting that did nothing."""
    for module, value in _chosen(target.spec, "model", "last"):
        if hasattr(module, "verify"):
            module.verify(value, target)
