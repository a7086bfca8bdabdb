"""What the script saves must load without stepsweep, so our changes stay out of it."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from sweep.base.undo import Undo
from sweep.script.patching import after_import, around

_UNDO = "_stepsweep_undo"  # an attribute of a changed module: its other attributes, as they were
_FORWARD = "_stepsweep_forward"  # another: the forward that we left it with
_ABSENT = ...  # a copy of it is still the same object
listeners: list[Callable[[], None]] = []  # each is called when the script saves something


@contextlib.contextmanager
def noting_changes(modules: Iterable[nn.Module], undo: Undo) -> Iterator[None]:
    """Remember which attributes of `modules` are set within this context."""
    before = {module: dict(vars(module)) for module in modules}
    try:
        yield
    finally:
        for module, old in before.items():
            now = vars(module)
            if theirs := {k: old.get(k, _ABSENT) for k in now if old.get(k, _ABSENT) is not now[k]}:
                now[_UNDO], now[_FORWARD] = theirs | old.get(_UNDO, {}), now.get("forward")
                undo.callback(_take_back, module, now.get("forward"))


def _take_back(module: nn.Module, forward: Any) -> None:
    if vars(module).get("forward") is not forward:
        raise RuntimeError("The script has wrapped a forward method that stepsweep had changed.")
    _set_attributes(module, _theirs(vars(module)))


def _theirs(ours: dict[str, Any]) -> dict[str, Any]:
    theirs = ours | ours.get(_UNDO, {}) | {_UNDO: _ABSENT, _FORWARD: _ABSENT}
    if ours.get("forward") is not ours.get(_FORWARD):  # the script has set another since
        theirs["forward"] = ours.get("forward", _ABSENT)
    return {name: value for name, value in theirs.items() if value is not _ABSENT}


@contextlib.contextmanager
def _unchanged(modules: Iterable[nn.Module]) -> Iterator[None]:
    changed = {module: vars(module) for module in modules if _UNDO in vars(module)}
    for module, ours in changed.items():
        _set_attributes(module, _theirs(ours))
    try:
        yield
    finally:
        for module, ours in changed.items():
            _set_attributes(module, ours)


def _set_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__dict__", attributes)


def watch_torch() -> None:
    around(torch, "save", _save)
    around(nn.Module, "__reduce_ex__", _pickle)
    for owner, name in ((torch.jit, "trace"), (torch.jit._recursive, "create_script_module")):
        around(owner, name, _convert)
    for package in ("torch.onnx", "torch.export"):
        after_import(package, lambda module: around(module, "export", _convert))
    after_import("PIL.Image", lambda module: around(module.Image, "save", _save_picture))


def _save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for listener in listeners:
        listener()
    return original(*args, **kwargs)


def _save_picture(
    original: Callable[..., Any], image: Any, fp: Any, *args: Any, **kwargs: Any
) -> Any:
    """torchvision and matplotlib save through PIL too. An augmentation may save to memory."""
    if isinstance(fp, io.BytesIO):
        return original(image, fp, *args, **kwargs)
    return _save(original, image, fp, *args, **kwargs)


def _pickle(original: Callable[..., Any], module: nn.Module, protocol: int) -> Any:
    """This also serves `copy.deepcopy`, so an averaged copy of the model is a plain one."""
    with _unchanged([module]):
        return original(module, protocol)


def _convert(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    models = [each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)]
    with _unchanged(module for model in models for module in model.modules()):
        return original(*args, **kwargs)


def watch_safetensors(module: ModuleType) -> None:
    for name in ("save", "save_file"):
        around(module, name, _save)
