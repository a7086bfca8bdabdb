"""The mode of CUDA's caching allocator. It holds for memory that is reserved from then on."""

import os

import torch

from sweep.base.errors import Unsupported
from sweep.base.undo import Undo
from sweep.catalog.spec import TrialSpec

_EXPANDABLE = "expandable_segments:True"
_SETTERS = (  # older versions of torch have only the second
    "_accelerator_setAllocatorSettings",
    "_cuda_cudaCachingAllocator_set_allocator_settings",
)


def apply(value: str, device: torch.device, undo: Undo) -> None:
    if device.type != "cuda":
        raise Unsupported("allocator=expandable is a mode of the CUDA allocator; it needs a GPU.")
    if "backend:cudaMallocAsync" in _environment_settings():
        raise Unsupported("allocator=expandable needs the native allocator, not cudaMallocAsync.")
    make_expandable(True, undo)


def make_expandable(is_on: bool, undo: Undo) -> None:
    _configure(is_on)
    undo.callback(_configure, environment_asks_for_expandable())


def _configure(is_expandable: bool, *more: str) -> None:
    """This call resets whatever it is not given."""
    own = [each for each in _environment_settings() if not each.startswith("expandable_segments")]
    settings = [*own, f"expandable_segments:{is_expandable}", *more]
    name = next(each for each in _SETTERS if hasattr(torch._C, each))
    getattr(torch._C, name)(",".join(settings))


def collect_above(share: float, spec: TrialSpec) -> None:
    """Free unused blocks once the allocator holds more than this share of its limit."""
    is_own = spec.leaves("allocator") and environment_asks_for_expandable()
    _configure(is_own or "allocator" in spec.turned_on, f"garbage_collection_threshold:{share:.4f}")


def environment_asks_for_expandable() -> bool:
    return _EXPANDABLE in _environment_settings()


def _environment_settings() -> list[str]:
    """torch reads only the first of these variables that is set."""
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    text = next((os.environ[name] for name in names if name in os.environ), "")
    return [each for each in text.replace(" ", "").split(",") if each]
