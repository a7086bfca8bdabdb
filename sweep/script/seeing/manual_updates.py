"""End the trial of a script that updates its weights without a torch optimizer.

Its steps cannot be seen, so it would train on until the timeout.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from sweep.base.errors import BadInput
from sweep.script import link
from sweep.speed.structure import nodes_behind

_PASSES = 50  # backward passes between two looks at a weight


class ManualUpdates:
    """Passes that change no weight are allowed, such as those that rank weights for pruning."""

    def __init__(self) -> None:
        self.has_optimizer, self._passes = False, 0
        self._weight: Callable[[], Tensor | None] = lambda: None
        self._norm = 0.0

    def backward(
        self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.has_optimizer:
            if self._passes % _PASSES == 0:
                self._look(tensors)
            self._passes += 1
        return original(tensors, *args, **kwargs)

    def _look(self, loss: Any) -> None:
        if (before := self._weight()) is not None and _norm_of(before) != self._norm:
            link.give_up(
                BadInput(
                    "The script changes its weights without a torch optimizer, so its steps "
                    "cannot be seen. Update them with one, such as torch.optim.SGD. If it has one "
                    "for later, make that before these backward passes."
                )
            )
        leaves = (getattr(node, "variable", None) for node in nodes_behind(loss))
        if (weight := next((w for w in leaves if type(w) is nn.Parameter), None)) is not None:
            self._weight, self._norm = weakref.ref(weight), _norm_of(weight)


def _norm_of(weight: Tensor) -> float:
    return float(weight.detach().norm().nan_to_num())
