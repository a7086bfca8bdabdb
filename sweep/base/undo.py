"""Take back what a trial has changed, so that the next can run in the same process."""

import contextlib
from typing import Any


class Undo(contextlib.ExitStack):
    """`close` takes all back, latest first. `callback` adds any other way to do so."""

    def set(self, owner: Any, **values: Any) -> None:
        for name, value in values.items():
            self.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
