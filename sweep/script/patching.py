"""Change other packages inside the script's process. This imports only the standard library."""

import builtins
import contextlib
import functools
import importlib.util
import io
import os
import pathlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], object]
_DONE: set[str] = set()  # see `is_first_to`


class _ImportWatcher:
    """A finder that finds nothing itself, and calls back once a module has been executed."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callback]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            for callback in self.callbacks.pop(module.__name__, []):
                callback(module)

        loader.exec_module = exec_module
        return spec


_WATCHER = _ImportWatcher()


def after_import(name: str, callback: Callback) -> None:
    """Call `callback(module)` when the script has imported `name`, or now if it already has."""
    if module := sys.modules.get(name):
        callback(module)
        return
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    _WATCHER.callbacks.setdefault(name, []).append(callback)


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Have each call of `owner.name` go to `wrapper(original, ...)`. Gives a way to undo that."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, replacement)
    return lambda: setattr(owner, name, original)


def is_first_to(what: str, undo: contextlib.ExitStack) -> bool:
    """A script may train many models, and a patch of the whole process must not pile up."""
    if what in _DONE:
        return False
    _DONE.add(what)
    undo.callback(_DONE.discard, what)
    return True


def patch(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """`around` for a dotted name, which some versions of the module may lack."""
    *parents, leaf = name.split(".")
    owner: Any = module
    for part in parents:
        owner = getattr(owner, part, None)
    if isinstance(getattr(owner, leaf, None), type):
        setattr(owner, leaf, _made_through(getattr(owner, leaf), wrapper))
    elif hasattr(owner, leaf):
        is_static = isinstance(vars(owner).get(leaf), staticmethod)
        around(owner, leaf, wrapper)
        if is_static:
            setattr(owner, leaf, staticmethod(getattr(owner, leaf)))


def _made_through(kind: type, wrapper: Callable[..., Any]) -> type:
    """A stand-in for a class of native code, which cannot be changed."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return wrapper(kind, *args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, kind)

        def __getattr__(cls, name: str) -> Any:
            return getattr(kind, name)

    return StandIn(kind.__name__, (), {})


def patch_after_import(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    after_import(module, lambda loaded: patch(loaded, name, wrapper))


class LikeBuiltin(staticmethod):  # type: ignore[type-arg, unused-ignore]
    """It does not become a method when a class holds it, and it is pickled by its name."""

    def __init__(self, function: Callable[..., Any], module: str) -> None:
        super().__init__(function)
        self.__module__ = module

    def __reduce__(self) -> str:
        return self.__func__.__name__


def around_builtin(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(module, name)
    around(module, name, wrapper)
    setattr(module, name, replacement := LikeBuiltin(getattr(module, name), module.__name__))
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in functions:
            functions.add(replacement)
    _tell_pathlib(original, replacement)


def replace_open(function: Callable[..., Any]) -> None:
    _tell_pathlib(io.open, replacement := LikeBuiltin(function, "io"))
    builtins.open = io.open = replacement


def _tell_pathlib(original: Any, replacement: Any) -> None:
    """In Python 3.10 it keeps the functions that `os` and `io` had when it was imported."""
    if accessor := getattr(pathlib, "_NormalAccessor", None):
        for name in [name for name, value in vars(accessor).items() if value is original]:
            setattr(accessor, name, replacement)
