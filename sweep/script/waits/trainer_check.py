"""Move the check that transformers' Trainer makes of each loss to the GPU."""

from typing import Any

import torch
from torch import Tensor

from sweep.base.undo import Undo


class _Finite(Tensor):
    """A loss that answers `isnan` and `isinf` without the GPU."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.isnan, torch.isinf):
            return False
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def check_losses_on_the_device(trainer: Any, undo: Undo) -> None:
    """transformers' Trainer logs the mean so far in place of a loss that is not finite."""
    if not trainer.args.logging_nan_inf_filter:
        return
    step, total, logged_at = trainer.training_step, torch.zeros(()), -1

    def training_step(*args: Any, **kwargs: Any) -> Tensor:
        nonlocal total, logged_at
        loss = step(*args, **kwargs)
        if logged_at != trainer._globalstep_last_logged:
            total, logged_at = torch.zeros_like(loss), trainer._globalstep_last_logged
        mean = total / (1 + trainer.state.global_step - logged_at)
        loss = torch.where(loss.isfinite(), loss, mean)
        total = total + loss
        return loss.as_subclass(_Finite)

    undo.set(trainer, training_step=training_step)
