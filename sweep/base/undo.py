"""Take back what a trial has changed, so that the next can run in the same process."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any


@dataclass(frozen=True)
class _OfInstances:
    original: Callable[..., Any]
    replacement: Callable[..., Any]

    def __get__(self, instance: Any, owner: Any = None) -> Callable[..., Any]:
        return self.original if instance is None else MethodType(self.replacement, instance)


class Undo(contextlib.ExitStack):
    """`close` takes all back, latest first. `callback` adds any other way to do so."""

    def set(self, owner: Any, **values: Any) -> None:
        for name, value in values.items():
            self.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

    def set_methods(self, owner: type, **methods: Callable[..., Any]) -> None:
        """The class itself still gives the originals.

        torch hands `Tensor.to` to a subclass's `__torch_function__`, which compares it with the
        one that it saw on import. With another, torchvision's masks would stop being masks.
        """
        pairs = methods.items()
        self.set(owner, **{name: _OfInstances(getattr(owner, name), new) for name, new in pairs})
