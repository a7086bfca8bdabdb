"""The mode of CUDA's caching allocator. It holds for memory that is reserved from then on."""

import os

import torch

from sweep.base.errors import Unsupported
from sweep.catalog.spec import TrialSpec

_EXPANDABLE = "expandable_segments:True"


def apply(value: str, device: torch.device) -> None:
    if device.type != "cuda":
        raise Unsupported("allocator=expandable is a mode of the CUDA allocator; it needs a GPU.")
    own = [each for each in _environment_settings() if not each.startswith("expandable_segments")]
    if "backend:cudaMallocAsync" in own:
        raise Unsupported("allocator=expandable needs the native allocator, not cudaMallocAsync.")
    # This call resets whatever it is not given.
    torch._C._accelerator_setAllocatorSettings(",".join([*own, _EXPANDABLE]))


def collect_above(share: float, spec: TrialSpec) -> None:
    """Free unused blocks once the allocator holds more than this share of its limit."""
    own = _environment_settings()
    if not spec.leaves("allocator"):
        own = [each for each in own if not each.startswith("expandable_segments")]
        own += [_EXPANDABLE] * (spec.speed["allocator"] == "expandable")
    threshold = f"garbage_collection_threshold:{share:.4f}"
    torch._C._accelerator_setAllocatorSettings(",".join([*own, threshold]))


def environment_asks_for_expandable() -> bool:
    return _EXPANDABLE in _environment_settings()


def _environment_settings() -> list[str]:
    """torch reads only the first of these variables that is set."""
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    text = next((os.environ[name] for name in names if name in os.environ), "")
    return [each for each in text.replace(" ", "").split(",") if each]
