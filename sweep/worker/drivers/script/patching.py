"""Change other packages inside the script's process. This imports only the standard library."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], object]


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
