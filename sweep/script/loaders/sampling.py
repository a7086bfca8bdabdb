"""Have a loader with our workers read its sampler as it did without any.

torch begins the sampler twice for workers, and draws from it before the script asks for a batch.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from sweep.base.undo import Undo
from sweep.script.loaders.dataset_changes import Snapshot
from sweep.script.loaders.watching import stream_of
from sweep.trial.state.references import is_users_module, reachable

_WRAPPERS = 3  # so many may stand around a sampler, as Accelerate's and torch's do


def begin_without_drawing(
    original: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any
) -> None:
    """A wrapper for `_reset`. The workers get their first indices when the script reads."""
    if vars(loader).get("_stepsweep_workers") != 0 or isinstance(loader.dataset, IterableDataset):
        return original(iterator, loader, *args, **kwargs)
    with Undo() as undo:
        undo.set(iterator, _index_sampler=(), _sampler_iter=None)
        original(iterator, loader, *args, **kwargs)
    vars(iterator).pop("_stepsweep", None)
    stream_of(iterator).to_ask = iterator._prefetch_factor * iterator._num_workers
    return None


def snapshot_of_sampler(loader: Any) -> Snapshot | None:
    """None for a library's sampler. Those settle an epoch's order when it begins."""
    kinds = ((each, type(each)) for _, each in reachable([loader._index_sampler], _WRAPPERS))
    own = [
        each
        for each, kind in kinds
        if hasattr(kind, "__iter__") and is_users_module(kind.__module__)
        if not issubclass(kind, Dataset)
    ]
    return Snapshot(*own) if own else None
