"""Apply every declared speed setting. The one called KEY is implemented in `KEY.py`.

Such a file has `apply(value, target)`, or `apply(value, device, undo)` for the stage `process`. It
may have `verify(value, target)`, which raises if the setting had no effect on a forward pass.
"""

from importlib import import_module
from typing import Any

import torch

from sweep.base.undo import Undo
from sweep.catalog.settings import SETTINGS
from sweep.catalog.spec import TrialSpec
from sweep.speed.target import Target

_BROUGHT = dict.fromkeys(name for each in SETTINGS.values() for name in each.brings)
_NAMES = (*_BROUGHT, *(key for key in SETTINGS if SETTINGS[key].stage))
_MODULES: dict[str, Any] = {name: import_module(f"{__package__}.{name}") for name in _NAMES}


def _chosen(spec: TrialSpec, *stages: str) -> list[str]:
    keys = [key for key in SETTINGS if key in spec.turned_on]
    return [key for stage in stages for key in keys if SETTINGS[key].stage == stage]


def prepare_process(spec: TrialSpec, device: torch.device, undo: Undo) -> None:
    """Call this before anything is put on the device."""
    for key in _chosen(spec, "process"):
        _MODULES[key].apply(spec.speed[key], device, undo)


def speed_up(target: Target) -> None:
    """Change the model in place. Its parameters and their names stay as they are."""
    turned_on = [SETTINGS[key] for key in target.spec.turned_on if key in SETTINGS]
    for name in _BROUGHT:
        if not target.is_foreign or any(name in each.brings for each in turned_on):
            _MODULES[name].apply(target)
    for key in _chosen(target.spec, "model", "last"):
        _MODULES[key].apply(target.spec.speed[key], target)


def verify(target: Target) -> None:
    """Call this after the first forward pass, so that no row names a setting that did nothing."""
    for key in _chosen(target.spec, "model", "last"):
        if hasattr(_MODULES[key], "verify"):
            _MODULES[key].verify(target.spec.speed[key], target)
