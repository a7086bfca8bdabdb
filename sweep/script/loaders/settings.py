"""Give the script's DataLoaders other workers, where that leaves their data as it is."""

import atexit
import contextlib
import functools
import resource
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from sweep.base.undo import Undo
from sweep.script import link
from sweep.script.loaders.dataset_changes import Snapshot
from sweep.script.loaders.keeping import KeptWorkers, can_keep_workers
from sweep.script.loaders.sampling import begin_without_drawing, snapshot_of_sampler
from sweep.script.loaders.watching import LOADER_KEYS, LOADERS, STEERED, stream_of
from sweep.script.patching import around
from sweep.trial.state.dataset_state import Findings, Reseed, examine, generators_in
from sweep.trial.state.forking import can_have_workers
from sweep.trial.state.random_state import restore, state_of

_CHANGED = ("num_workers", "pin_memory", "prefetch_factor", "timeout")
_PREFETCH_FACTOR = 2  # torch's default, which it leaves unset without workers


@dataclass
class _Known:
    findings: Findings | None = None
    can_keep_workers: bool | None = None


class _Settings:
    def __init__(self) -> None:
        self._keeps_streams = False
        self._known: dict[tuple[object, ...], _Known] = {}
        self._kept = KeptWorkers()

    def _known_of(self, dataset: Any, collate: Any) -> _Known:
        """A data set is examined once with each collate function, however many epochs it has."""
        function = collate.func if isinstance(collate, functools.partial) else collate
        key = id(dataset), type(dataset), getattr(function, "__code__", type(function))
        if key not in self._known:
            self._known[key] = _Known()
            # Another may get its address. A list has no weak references, nor code of its own.
            with contextlib.suppress(TypeError):
                weakref.finalize(dataset, self._known.pop, key)
        return self._known[key]

    def examine(self, dataset: Any, collate: Any, is_batched: bool) -> Findings:
        if (known := self._known_of(dataset, collate)).findings is None:
            known.findings = examine(dataset, collate, is_batched)
        return known.findings

    def can_keep_workers(self, dataset: Any, collate: Any, is_batched: bool) -> bool:
        if (known := self._known_of(dataset, collate)).can_keep_workers is None:
            is_indexed = not isinstance(dataset, IterableDataset)
            known.can_keep_workers = is_indexed and can_keep_workers(dataset, collate, is_batched)
        return known.can_keep_workers

    def why_held(self, dataset: Any, collate: Any) -> str | None:
        """Why it has kept its own workers, although others were asked for."""
        if type(dataset) in STEERED:
            return "it changes its sampler within an epoch, and workers read that ahead"
        return (self._known_of(dataset, collate).findings or Findings()).obstacle

    def begin_epoch(self, original: Callable[..., Any], loader: Any) -> Any:
        if not can_have_workers():  # as for a loader within another's worker
            return original(loader)
        workers, pin_memory, prefetch, keeps = map(link.given, LOADER_KEYS)
        is_iterable = isinstance(loader.dataset, IterableDataset)
        self._keeps_streams |= link.order().keeps_streams or not is_iterable
        if link.order().may_go_on and "_stepsweep_workers" not in vars(loader):
            link.undo.set(loader, **{name: getattr(loader, name) for name in _CHANGED})
            link.undo.callback(setattr, loader, "_iterator", None)  # it may hold persistent workers
            link.undo.callback(self._kept.forget)
            link.undo.callback(vars(loader).update, persistent_workers=loader.persistent_workers)
            for generator in generators_in(loader.generator, loader.sampler, depth=1):
                link.undo.callback(restore, generator, state_of(generator))
            link.undo.callback(delattr, loader, "_stepsweep_workers")
        if link.order().kind == "trial" and not LOADERS.training:  # before reading fills a cache
            self.can_keep_workers(loader.dataset, loader.collate_fn, loader._auto_collation)
        own_workers = vars(loader).setdefault("_stepsweep_workers", loader.num_workers)
        if is_iterable and self._keeps_streams:  # it may repeat itself in each worker
            loader.num_workers = own_workers
        elif workers is not None:
            is_held = workers != own_workers and self._is_held(loader)
            loader.num_workers = own_workers if is_held else workers
        # A single worker draws what the script's own process would, whatever the batch size.
        if link.order().is_probe and (is_iterable or generators_in(loader.dataset)):
            loader.num_workers = min(1, loader.num_workers)
        if pin_memory is not None:
            loader.pin_memory = pin_memory
        if loader.num_workers:
            loader.prefetch_factor = prefetch or loader.prefetch_factor or _PREFETCH_FACTOR
        else:
            loader.prefetch_factor, loader.timeout = None, 0
        if keeps is False:
            vars(loader)["persistent_workers"] = False  # torch refuses to set it as an attribute
        with Undo() as undo:  # the script may save its loader
            if loader.num_workers not in (0, own_workers):
                undo.set(loader, worker_init_fn=self._start_of_a_worker(loader, own_workers))
            if loader.num_workers and not own_workers:  # spawned ones need a data set that pickles
                undo.set(loader, multiprocessing_context="fork")
            is_kept = self._keeps(loader)
            iterator = self._kept.begin_epoch(original, loader) if is_kept else original(loader)
        if is_kept or (loader.persistent_workers and loader.num_workers and iterator._pin_memory):
            atexit.register(_stop_workers, weakref.ref(loader), weakref.ref(iterator))
        if link.order().may_go_on and not is_iterable:
            iterator._stepsweep_loader = loader
        if loader.num_workers != own_workers:
            stream_of(iterator).sampler = snapshot_of_sampler(loader)
        if loader.num_workers and not (own_workers or is_iterable):
            stream_of(iterator).is_stale = Snapshot(loader.dataset, loader.collate_fn).has_changed
            # Each tensor from a worker holds a file open, and the script may keep its batches.
            most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        return iterator

    def _is_held(self, loader: Any) -> bool:
        obstacle = self._findings_of(loader).obstacle
        return bool(obstacle or self.why_held(loader.dataset, loader.collate_fn))

    def _keeps(self, loader: Any) -> bool:
        is_asked = link.given("data.persistent_workers") and not link.order().is_probe
        if not (is_asked and loader.num_workers) or loader.persistent_workers:
            return False
        return self.can_keep_workers(loader.dataset, loader.collate_fn, loader._auto_collation)

    def _findings_of(self, loader: Any) -> Findings:
        if isinstance(loader.dataset, IterableDataset):
            return Findings()
        return self.examine(loader.dataset, loader.collate_fn, loader._auto_collation)

    def _start_of_a_worker(self, loader: Any, own_workers: int) -> Callable[[int], None] | None:
        """A `worker_init_fn` that has never run may give each epoch the same seed.

        That of a stream is kept, since it may be what gives each worker its share.
        """
        has_run = own_workers or isinstance(loader.dataset, IterableDataset)
        own = loader.worker_init_fn if has_run else None
        roots = loader.dataset, loader.collate_fn
        return own if link.order().is_probe else Reseed(roots, self._findings_of(loader), own)


loader_settings = functools.cache(_Settings)


def _stop_workers(loader: weakref.ref[Any], iterator: weakref.ref[Any]) -> None:
    """With pinned memory, torch would wait five seconds at exit for each persistent worker."""
    if (alive := iterator()) is not None and alive._persistent_workers:
        alive._shutdown_workers()
    if (alive := loader()) is not None:  # the script's own handlers may still read from it
        alive._iterator = None


def _pin_if_possible(original: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
    """Another of the script's loaders may give tensors that are on the GPU already."""
    if isinstance(data, torch.Tensor) and not (data.is_cpu and data.layout is torch.strided):
        return data
    return original(data, *args, **kwargs)


def apply_to_loaders() -> None:
    if link.order().kind != "train" or any(link.given(k) is not None for k in LOADER_KEYS):
        around(DataLoader, "_get_iterator", loader_settings().begin_epoch)
        around(_MultiProcessingDataLoaderIter, "_reset", begin_without_drawing)
        around(torch.utils.data._utils.pin_memory, "pin_memory", _pin_if_possible)
