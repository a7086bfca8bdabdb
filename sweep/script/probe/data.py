"""Give a probe the same data, however its steps are split and whoever loads them."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sized
from typing import Any

from torch.utils.data import BatchSampler, Subset
from torch.utils.data._utils import fetch

from sweep.script import link
from sweep.script.patching import around
from sweep.trial.state.random_state import global_generators, keeping_state, reseed, state_of

_MOST_RANKS = 1024  # that may share an epoch


def make_data_repeatable() -> None:
    link.undo.callback(around(fetch._BaseDatasetFetcher, "__init__", _make_fetcher))
    if link.order().ragged_epoch:
        around(BatchSampler, "__len__", lambda original, each: original(each) - _cut_from(each))
        around(BatchSampler, "__iter__", _shortened)


def _make_fetcher(original: Callable[..., None], fetcher: Any, *args: Any, **kwargs: Any) -> None:
    original(fetcher, *args, **kwargs)
    fetcher.collate_fn = _noting_draws(fetcher.collate_fn)
    if isinstance(fetcher, fetch._MapDatasetFetcher):
        fetcher.dataset = _SeededByIndex(fetcher.dataset)


class _SeededByIndex:
    def __init__(self, dataset: Any) -> None:
        self._dataset = inner = dataset
        while type(inner) is Subset:
            inner = inner.dataset
        if getattr(inner, "__getitems__", None):  # it makes a batch's examples together
            self.__getitems__ = _noting_draws(dataset.__getitems__)

    def __getitem__(self, index: Any) -> Any:
        with keeping_state(generators := global_generators()):
            for generator in generators:
                reseed(generator, zlib.crc32(repr(index).encode()))
            return self._dataset[index]


def _noting_draws(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What is drawn for a whole batch depends on its size. This may run in a loader's worker."""

    def call(batch: Any) -> Any:
        before = list(map(state_of, global_generators()))
        result = function(batch)
        if list(map(state_of, global_generators())) != before:
            link.channel().send(has_random_batches=True)
        return result

    return call


def _cut_from(batches: BatchSampler) -> int:
    """How many batches to leave out. They make whole steps, so the epoch ends as it would have."""
    order = link.order()
    assert order.ragged_epoch is not None
    examples, samples = order.ragged_epoch
    length = len(batches.sampler) if isinstance(batches.sampler, Sized) else 0
    ranks = round(examples / length) if length else 0  # a distributed sampler has one's share
    if not (0 < ranks <= _MOST_RANKS and math.isclose(length * ranks, examples, abs_tol=ranks - 1)):
        return 0
    if samples % (ranks * batches.batch_size):
        return 0
    steps = max(0, examples // samples - order.probe_steps - order.proof_steps)
    return steps * samples // ranks // batches.batch_size


def _shortened(original: Callable[..., Iterator[Any]], batches: BatchSampler) -> Iterator[Any]:
    """The last batch is cut down to size, so that all probes end on the same examples."""
    if not _cut_from(batches):
        yield from original(batches)
        return
    size, examples = batches.batch_size, len(batches.sampler)  # type: ignore[arg-type]
    yield from itertools.islice(
        (
            batch
            if number < len(batches) or batches.drop_last
            else batch[: examples % size or size]
            for number, batch in enumerate(original(batches), start=1)
        ),
        len(batches),
    )
