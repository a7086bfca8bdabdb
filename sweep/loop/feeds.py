"""Streams of micro-batches, on the device and weighted, for the training step."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, default_collate

from sweep.base.errors import BadInput, RunError
from sweep.catalog.spec import TrialSpec
from sweep.loop.data.examples import Examples
from sweep.loop.data.nested import map_tensors, move, tensors_in
from sweep.loop.data.plan import MicroPlan, Planner, fill_budget
from sweep.loop.feed import (
    Fetcher,
    Loaded,
    Micro,
    Place,
    describe,
    make_loader,
    on_device,
    seed_everything,
    weighted,
)
from sweep.loop.models.built import Built
from sweep.loop.models.workload import Workload
from sweep.trial.memory.meters import tensor_bytes

_POOL_BYTES = 2**25  # batches that stay on the device count against the cap
_OWN_BATCHES = 4  # calls of `Workload.batch`: enough to see whether its shapes vary
_EVALUATION_SHRINK = 4


class PooledFeed:
    """A few batches, made once and kept on the device."""

    def __init__(self, make: Callable[[int], Loaded], most: int, spec: TrialSpec, place: Place):
        assert spec.accumulation is not None and spec.global_batch_size is not None
        self._accumulation, self._place = spec.accumulation, place
        self.prefetched_steps = 0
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
            for batch, share, last in weighted(batches, self._place):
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
        self._workload, self._spec, self._place = workload, spec, place
        self.fetcher = Fetcher(workload, examples)
        self.planner = make_planner(examples, spec)
        self.samples_per_step = self.planner.samples_per_step
        lengths, real = examples.lengths, examples.real_tokens()
        self.varied = spec.token_budget is not None or (
            lengths is not None and not examples.static and bool(lengths.min() != lengths.max())
        )
        self.static = examples.static and not self.varied
        self._typical = self.planner.typical(real) if self.varied and real is not None else None
        self.period = len(self._typical) if self._typical else _steps_in_a_round(spec)
        self.prefetched_steps = _prefetched_steps(spec)
        self.bytes_per_sample = 0.0  # known from the first batch on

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

        loader = iter(make_loader(self.fetcher, spec, place, sampler=requests()))
        for first in loader:
            plan = pending.popleft()
            if not self.bytes_per_sample:
                self.bytes_per_sample = tensor_bytes(tensors_in(first.data)) / first.samples
            batches = itertools.chain([first], itertools.islice(loader, len(plan) - 1))
            if self._workload.weight:  # shares need the whole step's weights first
                micros = weighted(list(batches), place)
            else:
                samples = sum(map(len, plan))
                micros = (
                    Micro(batch, batch.samples / samples, number == len(plan))
                    for number, batch in enumerate(batches, start=1)
                )
            yield from on_device(micros, place)


class IterableFeed:
    """Batches from an `IterableDataset`, which begins again when it ends. Ranks take turns."""

    varied = static = False  # nothing is known of its shapes

    def __init__(self, workload: Workload, spec: TrialSpec, place: Place):
        assert spec.accumulation is not None and spec.global_batch_size is not None
        self._workload, self._spec, self._place = workload, spec, place
        self._accumulation, self.samples_per_step = spec.accumulation, spec.global_batch_size
        self.period, self.prefetched_steps = _steps_in_a_round(spec), _prefetched_steps(spec)

    def steps(self, start: int = 0) -> Iterator[Micro]:
        ranks = self._spec.parallel.world_size
        first = start * self._accumulation * ranks + self._place.rank
        batches = itertools.islice(self._epochs(), first, None, ranks)
        while True:
            step = list(itertools.islice(batches, self._accumulation))
            yield from on_device(weighted(step, self._place), self._place)

    def typical(self) -> Iterator[Micro]:
        return self.steps()

    def worst(self) -> Iterator[Iterator[Micro]]:
        return iter(())

    def _epochs(self) -> Iterator[Loaded]:
        """Workers end with each pass, or those with few examples would repeat them more often."""
        workload, size = self._workload, self._spec.batch_size
        assert size is not None

        def collate(items: list[Any]) -> Loaded:
            data = (workload.collate or default_collate)(items)
            return describe(workload, data, len(items), None)

        stream = workload.dataset if self._spec.data.workers else _Repeated(workload.dataset, size)
        options = {"batch_size": size, "collate_fn": collate, "drop_last": True}
        loader = make_loader(stream, self._spec, self._place, **options)
        while True:
            batches = iter(loader)
            if (first := next(batches, None)) is None:
                raise RunError(
                    f"The dataset ran out: a new pass over it gives fewer than {size} examples."
                )
            yield first
            yield from batches


class _Repeated(IterableDataset[Any]):
    """Pass after pass, so that a batch may span two. It ends with a pass that is too short."""

    def __init__(self, dataset: Iterable[Any], least: int) -> None:
        self._dataset, self._least = dataset, least

    def __iter__(self) -> Iterator[Any]:
        count = self._least
        while count >= self._least:
            count = 0
            for example in self._dataset:
                count += 1  # noqa: SIM113
                yield example


Feed = PooledFeed | StreamFeed | IterableFeed


def _steps_in_a_round(spec: TrialSpec) -> int:
    """Loader processes deliver in bursts, so a block holds whole rounds of them."""
    workers = max(1, spec.data.workers)
    return workers // math.gcd(workers, spec.accumulation or 1)


def _prefetched_steps(spec: TrialSpec) -> int:
    return math.ceil(spec.data.workers * spec.data.prefetch / (spec.accumulation or 1))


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


def make_feed(built: Built, spec: TrialSpec, place: Place, *, may_pool: bool = True) -> Feed:
    """A pool may be shorter than a step, so its examples depend on how the step is split."""
    workload, examples, size = built.workload, built.examples, spec.batch_size
    if size is None:
        make_planner(examples, spec)
    if isinstance(workload.dataset, IterableDataset):
        return IterableFeed(workload, spec, place)
    if examples is None:

        def own_batch(number: int) -> Loaded:
            assert workload.batch is not None and size is not None
            seed_everything(spec.seed, number)
            return describe(workload, workload.batch(size), size, None)

        return PooledFeed(own_batch, _OWN_BATCHES, spec, place)
    real = examples.real_tokens()
    even = examples.static and (real is None or real.min() == real.max())
    if may_pool and examples.synthetic and even and size is not None and not spec.data.workers:

        def synthetic_batch(number: int) -> Loaded:
            indices = np.arange(number * size, (number + 1) * size) % len(examples.dataset)
            return Fetcher(workload, examples)[indices.tolist(), (), False]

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
    fetcher = Fetcher(built.workload, examples)
    for batch in make_loader(fetcher, spec, place, sampler=requests[:1] if longest else requests):
        yield batch._replace(data=move(batch.data, place.device, place.float_type))
