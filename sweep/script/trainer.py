"""The trainer that runs the script's loop, and what the adapters in `trainers/` share."""

import itertools
import math
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from sweep.base.errors import Unsupported
from sweep.catalog.script import BATCH_KEYS
from sweep.script import link
from sweep.script.loaders.longest import NONE_LONGER, longest_index
from sweep.script.loaders.watching import LOADERS
from sweep.script.stages import STAGES


@dataclass(kw_only=True)
class Trainer:
    """The trainer that runs the script's loop, with the batch that it now has on one rank."""

    name: str
    batch_size: int | None = None
    accumulation: int | None = None
    batch_held_by: str | None = None  # why we cannot change its batch
    is_resized: bool = False  # we have changed it
    has_own_loader: bool = False  # so only its batches can show that it follows its arguments
    own_global_batch: int | None = None
    # Why it would learn otherwise at another batch size. Its schedules exist only once it trains.
    split_matters: Callable[[], str | None] = lambda: None
    planned_steps: Callable[[], float] = lambda: 0  # known once it trains; 0 or infinite: never
    computes_in: torch.dtype | None = None  # under its mixed precision
    evaluate: Callable[[], None] | None = None  # runs one batch; None if it never evaluates

    def length(self) -> int | None:
        return int(steps) if 0 < (steps := self.planned_steps()) < math.inf else None


running: list[Trainer] = []  # the latest is last


def batch_for(
    size: int, accumulation: int, ranks: int, held_by: str | None, kind: object
) -> tuple[int, int]:
    """A trainer's batch size and accumulation, with those that were given in place of its own.

    `kind` stands for its loss and weights. A later stage with others keeps its own batch.
    """
    spec, own = link.spec(), (size, accumulation)
    assert spec.script is not None
    if not STAGES.gets_the_settings(kind, held_by):
        if spec.batch_size or spec.accumulation:
            link.channel().warn("own_batch", "A later trainer of another kind keeps its own batch.")
        return own
    if is_another_training(size * accumulation * ranks):
        return own
    if spec.batch_size and not spec.script.takes("batch_size"):
        size = spec.batch_size
    if spec.accumulation and not spec.script.takes("accumulation"):
        accumulation = spec.accumulation
    total = spec.global_batch_size
    if total and not (spec.accumulation or spec.script.takes("global_batch_size")):
        accumulation = max(1, total // (size * ranks))
    is_ours = not any(map(spec.script.takes, BATCH_KEYS))
    if total and is_ours and size * accumulation * ranks != total:
        problem = (
            f"{size} samples, accumulated {accumulation} times on {ranks} devices, are not "
            f"global_batch_size={total}; give batch_size and parallel.world_size to match."
        )
        link.give_up(Unsupported(problem))
    if held_by and (size, accumulation) != own:
        link.give_up(Unsupported(f"The batch cannot be changed from outside: {held_by}."))
    return size, accumulation


def is_another_training(own_global_batch: int | None) -> bool:
    """Whether a study's answer is for another global batch. The script's own then stands."""
    spec, tuned_for = link.spec(), link.order().own_global_batch
    assert spec.script is not None
    is_ours = not any(map(spec.script.takes, BATCH_KEYS))
    return is_ours and None not in (own_global_batch, tuned_for) and own_global_batch != tuned_for


def drops_other_examples(dataset: Any, drops_last: bool, samples_per_step: int) -> str | None:
    """Both trainers still step on the micro-batches that are left over at an epoch's end."""
    if not (drops_last and isinstance(dataset, Sized) and len(dataset) % samples_per_step):
        return None
    return (
        f"its {len(dataset):,} examples are no multiple of {samples_per_step}, so under drop_last "
        "an epoch would have other steps"
    )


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
