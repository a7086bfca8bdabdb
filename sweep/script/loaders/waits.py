"""Under `data.non_blocking`, the host does not wait for the GPU where the result is the same."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sweep.base.undo import Undo

_MOST_BYTES = 2**27  # more is a model or a data set, which must not stay in pinned memory
_ONE_THREAD_BYTES = 2**24  # one thread copies this much in less time than torch takes to wake all


def copy_without_waiting(device: torch.device, undo: Undo) -> None:
    """A copy starts from pinned memory of its own, so the script may change its source at once."""
    if device.type != "cuda":
        return

    def without_waiting(copy: Callable[..., Tensor], is_to_gpu: bool) -> Callable[..., Tensor]:
        def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            places = (*args, *kwargs.values())
            if not (_is_a_batch(tensor) and (is_to_gpu or any(map(_names_a_gpu, places)))):
                return copy(tensor, *args, **kwargs)
            is_decided = kwargs.get("non_blocking") or any(type(each) is bool for each in args)
            if is_decided or torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
                return copy(tensor, *args, **kwargs)
            return copy(_pinned_copy(tensor), *args, **kwargs | {"non_blocking": True})

        return call

    undo.set_methods(
        Tensor, to=without_waiting(Tensor.to, False), cuda=without_waiting(Tensor.cuda, True)
    )


def _pinned_copy(tensor: Tensor) -> Tensor:
    pinned = torch.empty_like(tensor, pin_memory=True)
    is_alike = pinned.stride() == tensor.stride() and not (tensor.is_conj() or tensor.is_neg())
    if not is_alike or tensor.nbytes > _ONE_THREAD_BYTES:
        return pinned.copy_(tensor)
    ctypes.memmove(pinned.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return pinned


def _is_a_batch(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or not tensor.is_cpu:
        return False
    is_plain = tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_quantized)
    return is_plain and torch._C._has_storage(tensor) and 0 < tensor.nbytes <= _MOST_BYTES


def _names_a_gpu(place: Any) -> bool:
    return isinstance(place, str | torch.device) and str(place).startswith("cuda")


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
