"""Streams of micro-batches, on the device and weighted, for the training step."""

import itertools
import math
import random
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from sweep.base.errors import BadInput
from sweep.catalog.spec import TrialSpec
from sweep.data.collate import labelled_tokens, predicted_tokens
from sweep.data.examples import Examples
from sweep.data.nested import map_tensors, move, tensors_in
from sweep.data.plan import MicroPlan, Planner, fill_budget
from sweep.models.built import Built
from sweep.models.workload import Workload

_POOL_BYTES = 2**25  # batches that stay on the device count against the cap
_OWN_BATCHES = 4  # calls of `Workload.batch`: enough to see whether its shapes vary
_EVALUATION_SHRINK = 4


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


def _weighted(batches: list[Loaded], place: Place) -> Iterator[Micro]:
    total = place.mean_over_ranks(sum(batch.weight for batch in batches)) or 1.0
    # A mean over nothing is NaN, and so is its gradient at a share of 0. Another batch stands in.
    stand_in = next((batch for batch in batches if batch.weight), batches[0]).data
    for number, batch in enumerate(batches, start=1):
        usable = batch if batch.weight else batch._replace(data=stand_in)
        yield Micro(usable, batch.weight / total, number == len(batches))


def _describe(workload: Workload, data: Any, samples: int, tokens: int | None) -> Loaded:
    weight = float(workload.weight(data)) if workload.weight else samples
    if not 0 <= weight < math.inf:
        raise BadInput(f"Workload.weight gave {weight}; it must be a number of at least 0.")
    tokens = int(workload.tokens(data)) if workload.tokens else tokens
    counts_targets = workload.weight in (predicted_tokens, labelled_tokens)
    return Loaded(data, samples, weight, tokens, None, int(weight) if counts_targets else None)


@dataclass(frozen=True)
class _Fetcher:
    """Loads, collates and counts one micro-batch, in a loader process if there are any."""

    workload: Workload
    examples: Examples

    def __getitem__(self, request: tuple[MicroPlan, tuple[int, ...], bool]) -> Loaded:
        indices, seed, widest = request
        if get_worker_info() is not None:
            seed_everything(*seed)  # so that augmentation does not depend on which process loads
        source = self.examples
        try:
            if fetch_many := getattr(source.dataset, "__getitems__", None):
                items = fetch_many(indices)
            else:
                items = [source.dataset[index] for index in indices]
            data = source.collate(source.widest(items) if widest and source.widest else items)
        except StopIteration as error:  # the loader would take it for the end of the data
            raise RuntimeError(
                f"The dataset ran out, although its length is {len(source.dataset):,}; "
                "make its length true."
            ) from error
        real = source.real_tokens()
        if real is None or source.lengths is None:
            return _describe(self.workload, data, len(indices), None)
        loaded = _describe(self.workload, data, len(indices), int(real[indices].sum()))
        if source.slots:
            return loaded._replace(padded_tokens=source.slots(data))
        longest = real[indices].max()
        tables = [x for x in tensors_in(data) if x.ndim > 1 and len(x) == len(indices)]
        width = next((x.shape[1] for x in tables if x.shape[1] >= longest), None)
        return loaded._replace(padded_tokens=width * len(indices) if width else None)


class PooledFeed:
    """A few batches, made once and kept on the device."""

    def __init__(self, make: Callable[[int], Loaded], most: int, spec: TrialSpec, place: Place):
        assert spec.accumulation is not None and spec.global_batch_size is not None
        self._accumulation, self._place = spec.accumulation, place
        self.samples_per_step = spec.global_batch_size
        self._pool: list[Loaded] = []
        shapes, size_bytes = set(), 0
        while len(self._pool) < most and size_bytes < _POOL_BYTES:
            loaded = make(len(self._pool) * spec.parallel.world_size + place.rank)
            tensors = tensors_in(loaded.data)
            shapes.add(tuple(tensor.shape for tensor in tensors))
            size_bytes += sum(x.numel() * x.element_size() for x in tensors)
            moved = move(loaded.data, place.device, place.float_type)
            self._pool.append(loaded._replace(data=moved))
        # Flat batches, as of graphs or packed rows, show their size nowhere, so this only warns.
        self.shows_size = any(spec.batch_size in each[:2] for shape in shapes for each in shape)
        self.varied = place.mean_over_ranks(len(shapes)) > 1
        self.static = not self.varied
        self.period = most // math.gcd(most, spec.accumulation) if self.varied else 1

    def steps(self, start: int = 0) -> Iterator[Micro]:
        for step in itertools.count(start):
            first = step * self._accumulation
            numbers = range(first, first + self._accumulation)
            batches = [self._pool[number % len(self._pool)] for number in numbers]
            for batch, share, last in _weighted(batches, self._place):
                # New containers each time, since a loss may pop from its batch.
                data = map_tensors(batch.data, lambda tensor: tensor)
                yield Micro(batch._replace(data=data), share, last)

    def typical(self) -> Iterator[Micro]:
        return self.steps()

    def worst(self) -> Iterator[Iterator[Micro]]:
        return map(self.steps, range(self.period if self.varied else 0))


class StreamFeed:
    """Batches that are loaded as they are needed, as in a real run."""

    def __init__(self, workload: Workload, examples: Examples, spec: TrialSpec, place: Place):
        self._workload, self._examples, self._spec, self._place = workload, examples, spec, place
        self.planner = make_planner(examples, spec)
        self.samples_per_step = self.planner.samples_per_step
        lengths, real = examples.lengths, examples.real_tokens()
        self.varied = spec.token_budget is not None or (
            lengths is not None and not examples.static and bool(lengths.min() != lengths.max())
        )
        self.static = examples.static and not self.varied
        self._typical = self.planner.typical(real) if self.varied and real is not None else None
        # Loader processes deliver in bursts, so a block holds whole rounds of them.
        workers = max(1, spec.data.workers)
        rounds = workers // math.gcd(workers, spec.accumulation or 1)
        self.period = len(self._typical) if self._typical else rounds

    def steps(self, start: int = 0) -> Iterator[Micro]:
        return self._numbered(itertools.count(start))

    def typical(self) -> Iterator[Micro]:
        return self._numbered(itertools.cycle(self._typical)) if self._typical else self.steps()

    def worst(self) -> Iterator[Iterator[Micro]]:
        """One step for each batch that could need the most memory."""
        if not self.varied:
            return
        for batch in self.planner.worst():
            plan = [batch] * (2 if self.planner.can_accumulate() else 1)
            yield self._load([(0, plan)], widest=True)

    def _numbered(self, numbers: Iterable[int]) -> Iterator[Micro]:
        return self._load((n, self.planner.step(n)[self._place.rank]) for n in numbers)

    def _load(
        self, plans: Iterable[tuple[int, list[MicroPlan]]], widest: bool = False
    ) -> Iterator[Micro]:
        spec, place = self._spec, self._place
        pending: deque[list[MicroPlan]] = deque()

        def requests() -> Iterator[tuple[MicroPlan, tuple[int, ...], bool]]:
            for step, plan in plans:
                pending.append(plan)
                for number, indices in enumerate(plan):
                    yield indices, (spec.seed, step, place.rank, number), widest

        loader = iter(_loader(_Fetcher(self._workload, self._examples), requests(), spec, place))
        for first in loader:
            plan = pending.popleft()
            batches = itertools.chain([first], itertools.islice(loader, len(plan) - 1))
            if self._workload.weight:  # shares need the whole step's weights first
                micros = _weighted(list(batches), place)
            else:
                samples = sum(map(len, plan))
                micros = (
                    Micro(batch, batch.samples / samples, number == len(plan))
                    for number, batch in enumerate(batches, start=1)
                )
            for batch, share, last in micros:
                data = move(batch.data, place.device, place.float_type)
                yield Micro(batch._replace(data=data), share, last)


Feed = PooledFeed | StreamFeed


def _outlive_sigterm(_worker: int) -> None:
    """A scheduler signals every process of a job, and `train` has a checkpoint to finish."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _loader(fetcher: Any, requests: Any, spec: TrialSpec, place: Place) -> DataLoader[Loaded]:
    return DataLoader(
        fetcher,
        batch_size=None,
        sampler=requests,
        collate_fn=lambda loaded: loaded,
        num_workers=spec.data.workers,
        multiprocessing_context="fork" if spec.data.workers else None,
        worker_init_fn=_outlive_sigterm,
        pin_memory=spec.data.pin_memory and place.device.type == "cuda",
        generator=torch.Generator(),  # or it would draw from the model's random state
    )


def make_planner(examples: Examples | None, spec: TrialSpec) -> Planner:
    if spec.token_budget and (examples is None or examples.lengths is None):
        raise BadInput(
            "token_budget needs each example's length; set Workload.dataset and lengths."
        )
    assert examples is not None
    samples = spec.global_batch_size
    if samples is None:  # about as many examples as fill `accumulation` budgets
        assert spec.token_budget and spec.accumulation and examples.lengths is not None
        fit = int(np.clip(spec.token_budget // examples.lengths.mean(), 1, spec.data.max_items))
        samples = fit * spec.accumulation * spec.parallel.world_size
    return Planner(
        examples=len(examples.dataset),
        lengths=examples.lengths,
        samples_per_step=samples,
        batch_size=spec.batch_size,
        token_budget=spec.token_budget,
        max_items=spec.data.max_items,
        world_size=spec.parallel.world_size,
        seed=spec.seed,
    )


def make_feed(built: Built, spec: TrialSpec, place: Place) -> Feed:
    workload, examples, size = built.workload, built.examples, spec.batch_size
    if size is None:
        make_planner(examples, spec)
    if examples is None:

        def own_batch(number: int) -> Loaded:
            assert workload.batch is not None and size is not None
            seed_everything(spec.seed, number)
            return _describe(workload, workload.batch(size), size, None)

        return PooledFeed(own_batch, _OWN_BATCHES, spec, place)
    real = examples.real_tokens()
    even = examples.static and (real is None or real.min() == real.max())
    if examples.synthetic and even and size is not None and not spec.data.workers:

        def synthetic_batch(number: int) -> Loaded:
            indices = np.arange(number * size, (number + 1) * size) % len(examples.dataset)
            return _Fetcher(workload, examples)[indices.tolist(), (), False]

        return PooledFeed(synthetic_batch, max(2, spec.accumulation or 1), spec, place)
    return StreamFeed(workload, examples, spec, place)


def held_out_batches(
    built: Built, spec: TrialSpec, place: Place, *, longest: bool
) -> Iterator[Loaded]:
    """The first train.eval_examples held-out examples, or just the largest batch of them."""
    examples = built.held_out
    assert examples is not None
    lengths = examples.lengths
    indices = list(range(min(len(examples.dataset), spec.train.eval_examples)))
    if lengths is not None:
        indices.sort(key=lambda index: -lengths[index])
    # No trial has measured the examples that `train` sets aside by itself, and evaluation is
    # eager, so they go in smaller batches.
    measured = built.workload.eval_dataset is not None or getattr(spec.data, "eval_path", None)
    shrink = 1 if measured else _EVALUATION_SHRINK
    if spec.token_budget and lengths is not None:
        budget = max(spec.token_budget // shrink, int(lengths[indices[0]]))
        plan = fill_budget(indices, lengths, budget, spec.data.max_items)
    else:
        size = max(1, (spec.batch_size or 1) // shrink)
        plan = [indices[start : start + size] for start in range(0, len(indices), size)]
    requests = [(batch, (spec.seed, number), False) for number, batch in enumerate(plan)]
    fetcher = _Fetcher(built.workload, examples)
    for batch in _loader(fetcher, requests[:1] if longest else requests, spec, place):
        yield batch._replace(data=move(batch.data, place.device, place.float_type))
