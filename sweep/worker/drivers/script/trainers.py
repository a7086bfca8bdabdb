"""What the adapters for transformers' Trainer and for Lightning share."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from sweep.base.errors import Unsupported
from sweep.worker.drivers.script import link
from sweep.worker.drivers.script.loaders import LOADERS
from sweep.worker.drivers.script.longest import NONE_LONGER, longest_index


@dataclass(kw_only=True)
class Trainer:
    """The trainer that runs the script's loop, with the batch that it now has on one rank."""

    name: str
    batch_size: int | None = None
    accumulation: int | None = None
    batch_held_by: str | None = None  # why we cannot change its batch
    computes_in: torch.dtype | None = None  # under its mixed precision
    evaluate: Callable[[], None] | None = None  # runs one batch; None if it never evaluates


running: list[Trainer] = []  # the latest is last


def batch_for(size: int, accumulation: int, ranks: int, held_by: str | None) -> tuple[int, int]:
    """A trainer's batch size and accumulation, with those that were given in place of its own."""
    spec, own = link.spec(), (size, accumulation)
    assert spec.script is not None
    if spec.batch_size and not spec.script.takes("batch_size"):
        size = spec.batch_size
    if spec.accumulation and not spec.script.takes("accumulation"):
        accumulation = spec.accumulation
    total = spec.global_batch_size
    if total and not (spec.accumulation or spec.script.takes("global_batch_size")):
        accumulation = max(1, total // (size * ranks))
    is_ours = not any(map(spec.script.takes, ("batch_size", "accumulation", "global_batch_size")))
    if total and is_ours and size * accumulation * ranks != total:
        problem = (
            f"{size} samples, accumulated {accumulation} times on {ranks} devices, are not "
            f"global_batch_size={total}; give batch_size and parallel.world_size to match."
        )
        link.give_up(Unsupported(problem))
    if held_by and (size, accumulation) != own:
        link.give_up(Unsupported(f"The batch cannot be changed from outside: {held_by}."))
    return size, accumulation


def compute_type(device: torch.device) -> str:
    """What the given precision computes in on `device`: fp32, bf16 or fp16."""
    from sweep.speed.precision import resolve_precision  # deferred: most runs give no precision

    try:
        compute = resolve_precision(link.spec().precision, device).compute
    except Unsupported as error:
        link.give_up(error)
    return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(compute, "fp32")


def longest_batch(loader: Any) -> list[Any]:
    """A loader's first batch, with its longest example put in. Empty if it has no batches."""
    dataset = getattr(loader, "dataset", None)
    if hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset):
        index = longest_index(dataset)
        if index is not None and index != NONE_LONGER:
            LOADERS.lengthen(dataset, index, batches=1)
    batches = iter(loader)
    try:
        return list(itertools.islice(batches, 1))
    finally:
        if hasattr(loader, "end"):  # Accelerate would take it for the loader that trains
            loader.end()
