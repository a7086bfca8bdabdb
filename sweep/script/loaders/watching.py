"""Watch the script's DataLoaders. Samples are best counted here, before anything packs them."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

from sweep.script.loaders.counts import Counted, count, first_tensor
from sweep.script.loaders.dataset_changes import Snapshot
from sweep.script.patching import around

LOADER_KEYS = ("data.workers", "data.pin_memory", "data.prefetch", "data.persistent_workers")
_MOST_KEPT = 2**14  # bounds what is kept in a process that draws batches but never steps
# Of two batches in a row, one adds to gradients that are already there, if a step accumulates.
_LONGEST_BATCHES = 2
_SMALL_BYTES = 2**16


class _Asked(NamedTuple):
    indices: Any = None
    samples: int | None = None
    is_longest: bool = False  # we have put the longest example into it


@dataclass(eq=False)
class Stream:
    """One pass over one loader."""

    dataset: Any
    collate: Callable[[Any], Any]
    settings: dict[str, Any]  # by the keys in `LOADER_KEYS`
    is_batched: bool
    has_plain_batches: bool  # all have one size, so any example may be in any of them
    # The batches that were asked for and have not arrived.
    asked: deque[_Asked] = field(default_factory=lambda: deque(maxlen=_MOST_KEPT))
    to_ask: int = 0  # so many are asked for when the script first reads
    to_drop: int = 0  # so many of the next batches are thrown away, and asked for again
    # An IterableDataset cannot load a batch again, so this many are buffered, and not dropped.
    to_hold: int = 0
    held: deque[Any] = field(default_factory=deque)
    drawn: deque[Counted] = field(default_factory=lambda: deque(maxlen=_MOST_KEPT))
    batch_bytes: int = 0  # of its first batch
    # Where we have added workers: whether the script has changed the data set since they started.
    is_stale: Callable[[], bool] | None = None
    fetcher: Any = None  # once it has, this loads the rest of the pass in the script's process
    sampler: Snapshot | None = None  # of the user's own, as it was after the latest batch
    is_steered: bool = False  # the script has changed that sampler between two batches
    trains: bool = False
    has_ended: bool = False
    key: tuple[int, int | None] = (0, None)  # the id of its data set, and its batch size
    count: int = 0  # of the batches that the script has got in this pass
    length: int | None = None  # if set, the pass ends after so many
    shortens_to: int | None = None  # if set, the next batch that is asked for has so many examples
    is_outdated: bool = False  # it was begun for an earlier trial


class Loaders:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.training: Stream | None = None  # the latest that fed a step
        self._active: dict[Stream, None] = {}  # drawn from in this step
        self._recent: list[Stream] = []  # drawn from since the last evaluation or backward pass
        self._lookahead: dict[int, int] = {}  # by the id of a data set
        self._longest: tuple[Any, int] = None, 0  # a data set, and an index in it
        self._longest_left = 0
        self.waited_seconds = 0.0  # by the host, for all batches so far
        # The indices that the first trial of a plain loop asked for, and those to hand out again.
        self.first_asked: dict[tuple[int, int | None], list[Any]] | None = None
        self._repeated: dict[object, deque[Any]] = {}

    def repeat(self) -> None:
        """Give the next trial of a plain loop a new pass, with the first trial's batches."""
        self._longest_left = 0
        for key, asked in (self.first_asked or {}).items():
            self._repeated[key] = deque(asked[self._lookahead.get(key[0], 0) :])
        if self.training:
            self.training.is_outdated = not self.training.has_ended

    @property
    def feeding(self) -> Stream | None:
        """The training stream. Until a step has ended, that is the one last drawn from."""
        return self.training or next(reversed(self._recent), None)

    def lengthen(self, dataset: Any, index: int, batches: int = _LONGEST_BATCHES) -> int:
        """Put one example into the next batches of `dataset`. Gives their number."""
        self._longest, self._longest_left = (dataset, index), batches
        return batches

    def empty(self) -> None:
        """Drain the prefetch queue. Its batches are loaded again or buffered, so none is lost."""
        if (stream := self.training) and isinstance(stream.dataset, IterableDataset):
            stream.to_hold = len(stream.asked) - len(stream.held)
        elif stream:
            stream.to_drop = len(stream.asked)

    def ask(self, stream: Stream, indices: Any) -> Any:
        if self._repeated.get(stream.key):
            indices = self._repeated[stream.key].popleft()
        elif self.first_asked is not None and not self._repeated:
            self.first_asked.setdefault(stream.key, []).append(indices)
        return self.queue(stream, indices)

    def queue(self, stream: Stream, indices: Any) -> Any:
        """Gives the indices to load, into which the longest example may have been put."""
        if stream.shortens_to:
            indices, stream.shortens_to = indices[: stream.shortens_to], None
        is_wanted = self._longest_left > 0 and self._longest[0] is stream.dataset
        is_longest = is_wanted and stream.has_plain_batches
        if is_longest:
            self._longest_left -= 1
            # Where padding is taken out, the batch's sum of lengths counts. That varies by the
            # root of its size, and so many copies make it about as full as one in a hundred.
            copies = math.ceil(math.sqrt(len(indices)) / 2)
            indices = [*[self._longest[1]] * copies, *indices[copies:]]
        has_size = stream.is_batched and hasattr(indices, "__len__")
        stream.asked.append(_Asked(indices, len(indices) if has_size else None, is_longest))
        return indices

    def draw(self, stream: Stream, batch: Any) -> None:
        _, samples, is_longest = stream.asked.popleft() if stream.asked else _Asked()
        if isinstance(stream.dataset, IterableDataset):  # its last batch is shorter than asked for
            first = first_tensor(batch)
            if first is not None and len(first) > 1:  # a single row may be a packed one
                samples = len(first)
        if not stream.batch_bytes:
            tensors = (each for each in tree_leaves(batch) if isinstance(each, torch.Tensor))
            stream.batch_bytes = sum(each.numel() * each.element_size() for each in tensors) or 1
        stream.count += 1
        stream.drawn.append(count(batch, samples, holds_tokens=False, is_longest=is_longest))
        self._active[stream] = None
        if torch.is_grad_enabled() and stream not in self._recent:
            self._recent.append(stream)

    def end(self, stream: Stream) -> None:
        stream.has_ended = True
        self._longest_left += sum(each.is_longest for each in stream.asked)  # these never arrive
        if stream.key in self._repeated:
            self._repeated[stream.key].extendleft(each.indices for each in reversed(stream.asked))
        stream.asked.clear()
        if stream.drawn:
            self._active[stream] = None

    def evaluation_ran(self) -> None:
        self._recent.clear()

    def forget_evaluation(self) -> None:
        self._active = {stream: None for stream in self._active if stream.trains}

    def backward_ran(self) -> None:
        for stream in self._recent:
            stream.trains = True
        self._recent.clear()

    def take(self, backward_passes: int) -> tuple[list[list[Counted]], bool]:
        """The step's batches from each training data set, and whether other loaders ran in it."""
        taken: dict[int, list[Counted]] = {}
        active, self._active = self._active, {}
        # Beside a stream, indexed data counts as the training data, since it may get workers.
        for stream in sorted(
            active, key=lambda each: not isinstance(each.dataset, IterableDataset)
        ):
            batches = [stream.drawn.popleft() for _ in range(self._used(stream, backward_passes))]
            if stream.trains and batches:
                taken.setdefault(id(stream.dataset), []).extend(batches)
                self.training = stream
        return list(taken.values()), not all(stream.trains for stream in active)

    def has_a_short_one(self, batches: list[list[Counted]]) -> bool:
        """Whether a step's batches, as `take` gave them, include one like an epoch's last."""
        stream = self.training
        size = stream and stream.has_plain_batches and stream.key[1]
        return bool(size and batches and any((each.samples or size) < size for each in batches[-1]))

    def _used(self, stream: Stream, backward_passes: int) -> int:
        """Accelerate and Lightning draw one batch ahead, to learn which is an epoch's last."""
        if stream.has_ended or not stream.trains:
            return len(stream.drawn)
        ahead = int(len(stream.drawn) > backward_passes)
        return max(0, len(stream.drawn) - self._lookahead.setdefault(id(stream.dataset), ahead))


LOADERS = Loaders()
STEERED: set[type] = set()  # the kinds of data set whose sampler the script changes in an epoch


def watch_loaders(keeps_indices: bool) -> None:
    LOADERS.first_asked = {} if keeps_indices else None
    around(_BaseDataLoaderIter, "_next_index", _next_index)
    around(_BaseDataLoaderIter, "_reset", _begin_epoch)
    around(_BaseDataLoaderIter, "__next__", _next_batch)


def stream_of(iterator: Any) -> Stream:
    if "_stepsweep" not in vars(iterator):
        is_indexed = iterator._auto_collation and not isinstance(iterator._dataset, IterableDataset)
        is_plain = is_indexed and getattr(iterator._index_sampler, "batch_size", None) is not None
        prefetch = getattr(iterator, "_prefetch_factor", None)
        keeps = bool(iterator._persistent_workers and iterator._num_workers)
        values = iterator._num_workers, bool(iterator._pin_memory), prefetch, keeps
        settings = dict(zip(LOADER_KEYS, values, strict=True))
        iterator._stepsweep = Stream(
            iterator._dataset, iterator._collate_fn, settings, iterator._auto_collation, is_plain
        )
        size = getattr(iterator._index_sampler, "batch_size", None)
        iterator._stepsweep.key = id(iterator._dataset), size
    return iterator._stepsweep  # type: ignore[no-any-return, unused-ignore]


def _next_index(original: Callable[..., Any], iterator: Any) -> Any:
    stream = stream_of(iterator)
    if stream.to_drop:  # the oldest batch has just arrived, and the loader asks for another
        return LOADERS.queue(stream, stream.asked.popleft().indices)
    return LOADERS.ask(stream, original(iterator))


def _begin_epoch(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
    """Persistent workers serve each epoch through the same iterator."""
    vars(iterator).pop("_stepsweep", None)
    return original(iterator, *args, **kwargs)


def _next_batch(original: Callable[..., Any], iterator: Any) -> Any:
    iterator = _current(iterator)
    start, stream = time.perf_counter(), stream_of(iterator)
    try:
        if stream.length is not None and stream.count >= stream.length:
            raise StopIteration
        if stream.count and stream.sampler and stream.sampler.has_changed():
            stream.sampler, stream.is_steered = None, True
            STEERED.add(type(stream.dataset))
        if stream.is_stale and (stream.is_steered or stream.is_stale()):
            _stop_workers(iterator, stream)
        while stream.to_ask and not stream.fetcher:
            iterator._try_put_index()
            stream.to_ask -= 1
        while stream.to_drop and not stream.fetcher:
            original(iterator)
            stream.to_drop -= 1
        if stream.fetcher:
            batch = _fetch_here(iterator, stream)
        elif stream.to_hold or stream.held:
            batch = _next_from_buffer(stream, functools.partial(original, iterator))
        else:
            batch = original(iterator)
            if stream.is_stale:
                _unshare_small_tensors(batch)
    except StopIteration:
        LOADERS.end(stream)
        raise
    finally:
        LOADERS.waited_seconds += time.perf_counter() - start
    if stream.sampler:
        stream.sampler.renew()
    LOADERS.draw(stream, batch)
    return batch


def _unshare_small_tensors(batch: Any) -> None:
    """A script may keep every batch's labels, and a process can map only about 65,000 files."""
    for each in tree_leaves(batch):
        is_plain = type(each) is torch.Tensor and each.layout is torch.strided
        if is_plain and each.is_cpu and each.nbytes <= _SMALL_BYTES and each.is_shared():
            each.data = each.data.clone()


def _next_from_buffer(stream: Stream, draw: Callable[[], Any]) -> Any:
    count, stream.to_hold = stream.to_hold + 1, 0
    try:
        for _ in range(count):
            stream.held.append(draw())
    except StopIteration:
        if not stream.held:
            raise
    return stream.held.popleft()


def _current(held: Any) -> Any:
    """A later trial reads from a new pass behind the iterator that the script holds."""
    iterator = vars(held).get("_stepsweep_pass", held)
    if not ((old := stream_of(iterator)).is_outdated and hasattr(held, "_stepsweep_loader")):
        return iterator
    if iterator._num_workers:
        iterator._shutdown_workers()
    held._stepsweep_pass = held._stepsweep_loader._get_iterator()
    stream = stream_of(held._stepsweep_pass)
    stream.count, stream.trains, stream.drawn, old.drawn = old.count, True, old.drawn, deque()
    with contextlib.suppress(TypeError):  # its sampler may have no length
        stream.length = len(held)  # so that the epoch ends where it would have
    return held._stepsweep_pass


def _stop_workers(iterator: Any, stream: Stream) -> None:
    iterator._shutdown_workers()
    parts = stream.dataset, stream.is_batched, stream.collate, iterator._drop_last
    stream.is_stale, stream.fetcher = None, _DatasetKind.create_fetcher(_DatasetKind.Map, *parts)


def _fetch_here(iterator: Any, stream: Stream) -> Any:
    """First the batches that the workers had been asked for."""
    stream.to_drop = 0
    indices = stream.asked[0].indices if stream.asked else iterator._next_index()
    return stream.fetcher.fetch(indices)
