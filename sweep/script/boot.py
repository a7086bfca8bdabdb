"""The first thing in each Python that the command starts. It imports nothing heavy.

Launchers and loader workers get no further than this, because they never make an optimizer.
"""

import functools
import random
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from sweep.base.bytecode import keep_bytecode
from sweep.script import link
from sweep.script.config_files import fill_config_files
from sweep.script.patching import after_import, around
from sweep.script.versions import is_too_old, refuse_if_too_old

_SEED = 0  # a script that seeds nothing must still see the same data in every trial
_TRAINERS = {
    "transformers.trainer": "trainers.transformers_trainer",
    "lightning.pytorch": "trainers.lightning_trainer",
    "pytorch_lightning": "trainers.lightning_trainer",
}


def boot() -> None:
    keep_bytecode()
    if link.order().kind != "train":
        _part("guard.install").install(link.SCRATCH)
        random.seed(_SEED)
        after_import("numpy.random", lambda module: module.seed(_SEED))
    fill_config_files()
    after_import("torch", lambda _: refuse_if_too_old("torch"))
    if link.order().is_probe:
        _part("probe.bars").watch_bars()
        after_import("torch", lambda _: _part("probe.data").make_data_repeatable())
    after_import("torch", _watch_torch)
    after_import("safetensors.torch", lambda module: _part("saving").watch_safetensors(module))
    for package, adapter in _TRAINERS.items():
        after_import(package, functools.partial(_adapt, adapter))


def _adapt(adapter: str, module: ModuleType) -> None:
    """A script may import an old trainer and never use it."""
    package = module.__name__.partition(".")[0]
    if is_too_old(package):
        around(module.Trainer, "__init__", lambda *_, **__: refuse_if_too_old(package))
    else:
        _part(adapter).adapt(module)


def _part(name: str) -> ModuleType:
    return import_module(f"{__package__}.{name}")


def _watch_torch(torch: ModuleType) -> None:
    manual_updates = _part("seeing.manual_updates").ManualUpdates()
    if link.order().kind != "train":
        torch.manual_seed(_SEED)
        around(torch.autograd, "backward", manual_updates.backward)
    _part("loaders.watching").watch_loaders(keeps_indices=link.order().may_go_on)
    _part("loaders.settings").apply_to_loaders()
    _part("saving").watch_torch()

    def make_optimizer(
        original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(optimizer, *args, **kwargs)
        manual_updates.has_optimizer = True
        _part("training").training().add(optimizer)

    around(torch.optim.Optimizer, "__init__", make_optimizer)
