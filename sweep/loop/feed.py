"""Micro-batches, and how they are loaded, counted and weighted."""

import functools
import itertools
import math
import random
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from sweep.base.errors import BadInput
from sweep.catalog.spec import TrialSpec
from sweep.loop.data.collate import labelled_tokens, predicted_tokens
from sweep.loop.data.examples import Examples
from sweep.loop.data.nested import move, tensors_in
from sweep.loop.data.plan import MicroPlan
from sweep.loop.models.workload import Workload
from sweep.trial.state.dataset_state import Findings, examine, generators_in, reseed_own


class Loaded(NamedTuple):
    data: Any
    samples: int
    weight: float
    tokens: int | None
    padded_tokens: int | None
    trained_tokens: int | None = None


class Micro(NamedTuple):
    batch: Loaded
    share: float  # of the step's loss on this rank
    last: bool  # of its optimizer step


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where batches go."""

    device: torch.device
    float_type: torch.dtype | None = None
    rank: int = 0
    mean_over_ranks: Callable[[float], float] = float


def seed_everything(*numbers: int) -> None:
    seed = numbers[0]
    if len(numbers) > 1:
        seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    if get_worker_info() is None:
        torch.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def shortened(micros: Iterator[Micro], count: int) -> Iterator[Micro]:
    """The next step, cut off after `count` micro-batches."""
    for number, micro in enumerate(itertools.islice(micros, count), start=1):
        yield micro._replace(last=micro.last or number == count)


def weighted(batches: list[Loaded], place: Place) -> Iterator[Micro]:
    total = place.mean_over_ranks(sum(batch.weight for batch in batches)) or 1.0
    # A mean over nothing is NaN, and so is its gradient at a share of 0. Another batch stands in.
    stand_in = next((batch for batch in batches if batch.weight), batches[0]).data
    for number, batch in enumerate(batches, start=1):
        usable = batch if batch.weight else batch._replace(data=stand_in)
        yield Micro(usable, batch.weight / total, number == len(batches))


def describe(workload: Workload, data: Any, samples: int, tokens: int | None) -> Loaded:
    weight = float(workload.weight(data)) if workload.weight else samples
    if not 0 <= weight < math.inf:
        raise BadInput(f"Workload.weight gave {weight}; it must be a number of at least 0.")
    tokens = int(workload.tokens(data)) if workload.tokens else tokens
    counts_targets = workload.weight in (predicted_tokens, labelled_tokens)
    return Loaded(data, samples, weight, tokens, None, int(weight) if counts_targets else None)


@dataclass(frozen=True)
class Fetcher:
    """Loads, collates and counts one micro-batch, in a loader process if there are any."""

    workload: Workload
    examples: Examples

    @functools.cached_property
    def findings(self) -> Findings:
        """Ask for these before the workers start. Our own data sets keep no state."""
        is_ours = self.workload.dataset is None and self.workload.collate is None
        return Findings() if is_ours else examine(self.examples.dataset, self.examples.collate)

    @functools.cached_property
    def _generators(self) -> list[Any]:
        return generators_in(self.examples.dataset, self.examples.collate)

    def __getitem__(self, request: tuple[MicroPlan, tuple[int, ...], bool]) -> Loaded:
        indices, seed, widest = request
        if get_worker_info() is not None:
            seed_everything(*seed)  # so that augmentation does not depend on which process loads
            reseed_own(self._generators, self.findings, *seed)
        source = self.examples
        try:
            if fetch_many := getattr(source.dataset, "__getitems__", None):
                items = fetch_many(indices)
            else:
                items = [source.dataset[index] for index in indices]
            data = source.collate(source.widest(items) if widest and source.widest else items)
        except StopIteration as error:  # the loader would take it for the end of the data
            raise RuntimeError(
                "The dataset ran out before the end that its `len` gives; make that length true, "
                "or use an IterableDataset."
            ) from error
        real = source.real_tokens()
        if real is None or source.lengths is None:
            return describe(self.workload, data, len(indices), None)
        loaded = describe(self.workload, data, len(indices), int(real[indices].sum()))
        if source.slots:
            return loaded._replace(padded_tokens=source.slots(data))
        longest = real[indices].max()
        tables = [x for x in tensors_in(data) if x.ndim > 1 and len(x) == len(indices)]
        width = next((x.shape[1] for x in tables if x.shape[1] >= longest), None)
        return loaded._replace(padded_tokens=width * len(indices) if width else None)


def _outlive_sigterm(_worker: int) -> None:
    """A scheduler signals every process of a job, and `train` has a checkpoint to finish."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def make_loader(dataset: Any, spec: TrialSpec, place: Place, **options: Any) -> DataLoader[Loaded]:
    """Without `options`, each item of `dataset` is a whole micro-batch."""
    workers = spec.data.workers
    if workers and isinstance(dataset, Fetcher):
        _ = dataset.findings  # a worker cannot start the process that finds them
    options = {"batch_size": None, "collate_fn": lambda loaded: loaded, **options}
    return DataLoader(
        dataset,
        **options,
        num_workers=workers,
        prefetch_factor=spec.data.prefetch if workers else None,
        multiprocessing_context="fork" if workers else None,
        worker_init_fn=_outlive_sigterm,
        pin_memory=spec.data.pin_memory and place.device.type == "cuda",
        generator=torch.Generator().manual_seed(spec.seed),  # or it would draw from the model's
    )


def on_device(micros: Iterable[Micro], place: Place) -> Iterator[Micro]:
    for batch, share, last in micros:
        data = move(batch.data, place.device, place.float_type)
        yield Micro(batch._replace(data=data), share, last)
