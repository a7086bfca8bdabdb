"""Give the script's DataLoaders other workers, where that leaves their data as it is."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from sweep.script import link
from sweep.script.loaders.dataset_changes import Snapshot
from sweep.script.loaders.watching import LOADER_KEYS, stream_of
from sweep.script.patching import around
from sweep.trial.state.dataset_state import Findings, Reseed, examine, generators_in

_PREFETCH_FACTOR = 2  # torch's default, which it leaves unset without workers


class _Settings:
    def __init__(self) -> None:
        self._keeps_streams = link.order().keeps_streams
        self._findings: dict[tuple[int, type], Findings] = {}

    def _examine(self, loader: Any) -> Findings:
        """A data set is examined once, however many epochs it has."""
        key = id(loader.dataset), type(loader.dataset)
        if key not in self._findings:
            self._findings[key] = examine(loader.dataset, loader.collate_fn, loader._auto_collation)
        return self._findings[key]

    def why_held(self, dataset: Any) -> str | None:
        return self._findings.get((id(dataset), type(dataset)), Findings()).obstacle

    def begin_epoch(self, original: Callable[..., Any], loader: Any) -> Any:
        workers, pin_memory, prefetch = map(link.given, LOADER_KEYS)
        is_iterable = isinstance(loader.dataset, IterableDataset)
        self._keeps_streams |= not is_iterable
        own_workers = vars(loader).setdefault("_stepsweep_workers", loader.num_workers)
        if is_iterable and self._keeps_streams:  # it may repeat itself in each worker
            loader.num_workers = own_workers
        elif workers not in (None, loader.num_workers):
            self._change_workers(loader, workers)
        # A single worker draws what the script's own process would, whatever the batch size.
        if link.order().is_probe and (is_iterable or generators_in(loader.dataset)):
            loader.num_workers = min(1, loader.num_workers)
        if pin_memory is not None:
            loader.pin_memory = pin_memory
        if loader.num_workers:
            loader.prefetch_factor = prefetch or loader.prefetch_factor or _PREFETCH_FACTOR
        else:
            loader.prefetch_factor, loader.timeout = None, 0
        iterator = original(loader)
        if loader.num_workers and not (own_workers or is_iterable):
            stream_of(iterator).is_stale = Snapshot(loader.dataset, loader.collate_fn).has_changed
        return iterator

    def _change_workers(self, loader: Any, workers: int) -> None:
        roots, findings = (loader.dataset, loader.collate_fn), Findings()
        if not isinstance(loader.dataset, IterableDataset):
            findings = self._examine(loader)
        if not findings.obstacle:
            loader.num_workers = workers
            if not link.order().is_probe:
                loader.worker_init_fn = Reseed(roots, findings, loader.worker_init_fn)


loader_settings = functools.cache(_Settings)


def apply_to_loaders() -> None:
    if link.order().is_probe or any(link.given(key) is not None for key in LOADER_KEYS):
        around(DataLoader, "_get_iterator", loader_settings().begin_epoch)
