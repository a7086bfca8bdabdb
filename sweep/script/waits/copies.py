"""Copy a script's batches to the GPU without waiting for it."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sweep.base.undo import Undo
from sweep.speed.structure import replace_tensor_methods

_MOST_BYTES = 2**27  # more is a model or a data set, which must not stay in pinned memory
_ONE_THREAD_BYTES = 2**24  # one thread copies this much in less time than torch takes to wake all


@dataclass
class OwnCopies:
    """The script's own, to or from the GPU. It may count on a later wait to end them."""

    may_be_running: bool = False  # set at each one that does not wait, and for others to clear
    use_other_streams: bool = False


def copy_without_waiting(device: torch.device, undo: Undo) -> OwnCopies:
    """A copy starts from pinned memory of its own, so the script may change its source at once."""
    own = OwnCopies()

    def replacing(copy: Callable[..., Tensor]) -> Callable[..., Tensor]:
        name = copy.__name__

        @torch.compiler.disable
        def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            is_decided = kwargs.get("non_blocking") or any(type(each) is bool for each in args)
            places = (*args, *kwargs.values())
            if _is_a_batch(tensor) and (name == "cuda" or any(map(_names_a_gpu, places))):
                if not is_on_the_default_stream(device):
                    own.use_other_streams = True
                elif not is_decided:
                    return copy(_pinned_copy(tensor), *args, **kwargs | {"non_blocking": True})
            result = copy(tensor, *args, **kwargs)
            if is_decided:
                ends = (each for each in (tensor, result, *places) if isinstance(each, Tensor))
                own.may_be_running |= len({each.is_cpu for each in ends}) > 1
            return result

        return call

    methods = Tensor.to, Tensor.cuda, Tensor.copy_
    replace_tensor_methods(undo, **{each.__name__: replacing(each) for each in methods})
    return own


def is_on_the_default_stream(device: torch.device) -> bool:
    return not torch._C._cuda_getCurrentRawStream(device.index)  # a `Stream` is slow to make


def _pinned_copy(tensor: Tensor) -> Tensor:
    pinned = torch.empty_like(tensor, pin_memory=True)
    is_alike = pinned.stride() == tensor.stride() and not (tensor.is_conj() or tensor.is_neg())
    if not is_alike or tensor.nbytes > _ONE_THREAD_BYTES:
        return pinned.copy_(tensor)
    ctypes.memmove(pinned.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return pinned


def _is_a_batch(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or not tensor.is_cpu:
        return False
    is_plain = tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_quantized)
    return is_plain and torch._C._has_storage(tensor) and 0 < tensor.nbytes <= _MOST_BYTES


def _names_a_gpu(place: Any) -> bool:
    return isinstance(place, str | torch.device) and str(place).startswith("cuda")
