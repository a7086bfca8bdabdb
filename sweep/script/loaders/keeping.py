"""Keep a loader's workers between epochs, with the very data that new workers would give.

torch's own persistent workers go on with their random numbers, and never see a change to the data
set. Ours are seeded anew in each epoch, and are given up once the script has changed the data set.
"""

import contextlib
import random
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.worker import _generate_state
from torch.utils.data.dataloader import _DatasetKind

from sweep.base.undo import Undo
from sweep.script.loaders.dataset_changes import contents_of
from sweep.script.loaders.watching import stream_of
from sweep.trial.state.dataset_state import FETCH_SECONDS, examples_at, first_indices
from sweep.trial.state.forking import can_have_workers, in_a_copy


def can_keep_workers(dataset: Any, collate: Any, is_batched: bool) -> bool:
    """Not if reading changes the data set, since each new worker begins without that change."""

    def stays_as_it_is(_: object) -> bool:
        with contextlib.suppress(Exception):
            before = contents_of(dataset, collate)
            collate(examples_at(dataset, first_indices(dataset, is_batched)))
            return before is not None and contents_of(dataset, collate) == before
        return False

    with contextlib.suppress(TimeoutError, EOFError):
        return can_have_workers() and in_a_copy(stays_as_it_is, FETCH_SECONDS)
    return False


@dataclass
class _EachEpoch:
    """A `worker_init_fn` that has the worker begin each later epoch as a new one would."""

    seed: torch.Tensor  # the epoch's, in shared memory
    then: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        create, epochs = _DatasetKind.create_fetcher, list[None]()

        def create_fetcher(*args: Any) -> Any:  # a worker calls this as an epoch begins
            if epochs:
                _seed_as_torch_does(int(self.seed), worker)
            epochs.append(self.then(worker) if self.then else None)
            return create(*args)

        _DatasetKind.create_fetcher = create_fetcher  # type: ignore[method-assign]


def _seed_as_torch_does(base_seed: int, worker: int) -> None:
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    object.__setattr__(get_worker_info(), "seed", base_seed + worker)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(_generate_state(base_seed, worker))


class KeptWorkers:
    def __init__(self) -> None:
        # Each loader's iterator, its seed, and what its workers began with. None: that changes.
        self._kept: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def forget(self) -> None:
        self._kept.clear()

    def begin_epoch(self, original: Callable[..., Any], loader: Any) -> Any:
        if self._kept.get(loader, ()) is None:
            return original(loader)
        workers = loader.num_workers, loader.prefetch_factor, loader.pin_memory
        contents = contents_of(loader.dataset, loader.collate_fn, loader.worker_init_fn)
        iterator, seed, began_with = self._kept.get(loader, (None, None, (contents, workers)))
        if contents is None or began_with != (contents, workers):
            self._kept[loader] = None
            return original(loader)
        if iterator is not None and stream_of(iterator).has_ended and not iterator._shutdown:
            # A new iterator does these two first, and both may draw.
            iterator._sampler_iter = iter(loader._index_sampler)
            seed.random_(generator=loader.generator)
            iterator._reset(loader)
            return iterator
        with Undo() as undo:
            seed = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
            undo.set(loader, worker_init_fn=_EachEpoch(seed, loader.worker_init_fn))
            undo.callback(vars(loader).update, persistent_workers=False)
            vars(loader)["persistent_workers"] = True  # torch refuses to set it as an attribute
            self._kept[loader] = (iterator := original(loader)), seed, began_with
        return iterator
