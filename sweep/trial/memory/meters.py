"""Measure memory and hold it to the cap: the process's on a GPU, the tensors' on a CPU."""

import contextlib
import ctypes
import dataclasses
import gc
import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from sweep.base.host import host_memory
from sweep.base.sizes import describe_need, format_size, parse_size
from sweep.base.undo import Undo
from sweep.catalog.spec import TrialSpec
from sweep.records.record import Memory
from sweep.speed.allocator import collect_above
from sweep.trial.channel import Channel
from sweep.trial.failures import OverCap
from sweep.trial.memory.nvml import Nvml, Usage
from sweep.trial.timeline import profiling

_NEARLY_ALL = 0.999
_LOG_LEVEL, _ONLY_ERRORS = "FLAGS_caffe2_log_level", 2  # of torch's native code
# For one stream, as CUDA graphs need, torch makes a pool of about 70 MiB that stays in the process.
# A later trial without streams would not have it in a new process. By the GPU's uuid.
_STREAM_BYTES: dict[str, int] = {}


def tensor_bytes(tensors: Iterable[Any]) -> int:
    """This rank's bytes behind `tensors`, looking inside sharded and quantized ones."""
    total = 0
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):
            total += tensor_bytes(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif isinstance(tensor, Tensor):
            values = tensor._values() if tensor.is_sparse else tensor
            total += values.numel() * values.element_size()
    return total


def release_memory(device: torch.device) -> None:
    """Let a trial that follows others begin with the memory and the counts of a new process."""
    gc.unfreeze()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(1.0, device)
        torch.cuda.synchronize(device)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.reset_accumulated_memory_stats(device)


def _cap_bytes(spec: TrialSpec, total: int, free: int, channel: Channel) -> int:
    if (cap := spec.cap_bytes(total)) is None:
        margin = parse_size(spec.memory_margin, "memory_margin", allow_zero=True)
        return max(0, free - margin.bytes_of(total))
    if cap > free:
        channel.warn(
            "cap_above_free",
            f"memory_cap={spec.memory_cap} is more than the {format_size(free)} that are free, "
            "so a setting may fail here that would fit under the cap.",
        )
    return cap


class Meter:
    nvml: Nvml | None = None
    # Whether it sees every step unasked and stops it at the cap, as a GPU's allocator does.
    always_on = False
    # Live tensors at each change during the latest `watch`: nanoseconds and bytes. On a CPU only.
    curve: Sequence[tuple[int, int]] = ()

    def __init__(self, limits: Memory) -> None:
        self.limits = limits

    def held_bytes(self) -> int:
        """Live tensors, between steps."""
        raise NotImplementedError

    def watch(self, work: Callable[[], object]) -> int:
        """Run `work`, count it towards the peak, and give its own peak of live tensors."""
        raise NotImplementedError

    def read(self) -> Memory:
        raise NotImplementedError

    def enforce(self, phase: str) -> None:
        memory = self.read()
        if (memory.peak_bytes or 0) > memory.cap_bytes:
            need = describe_need(memory.peak_bytes or 0, memory.cap_bytes)
            raise OverCap(f"Out of memory in {phase}: {need}")

    def forgive_retries(self) -> None:
        """Leave the allocator's retries so far uncounted. Trying out kernels causes some."""

    def release(self) -> None:
        """Stop holding the process to the cap, once the peak has been read."""

    def notice_others(self) -> None:
        """Warn if other processes share the device."""


class GpuMeter(Meter):
    """Make this before anything else touches the device, or give the GPUs' usage from then."""

    nvml: Nvml
    always_on = True

    def __init__(
        self,
        spec: TrialSpec,
        device: torch.device,
        channel: Channel,
        usage_before: Mapping[str, Usage] | None = None,
        *,
        makes_streams: bool = False,
    ) -> None:
        self._spec, self._device, self._channel = spec, device, channel
        card = torch.cuda.get_device_properties(device)
        uuid, self._shares_host_memory = str(card.uuid), bool(card.is_integrated)
        self.nvml = Nvml(uuid)
        before, self._used_before = (usage_before or {}).get(uuid) or self.nvml.usage()
        torch.cuda.set_device(device)
        free, self._total = torch.cuda.mem_get_info(device)
        if self._shares_host_memory:  # CUDA counts the page cache as used, though it gives way
            free = host_memory()[1]
        now = self.nvml.process_bytes() or {}
        new = now.keys() - set(before)
        # In a container NVML may give the host's process ids. Ours is then the one that is new.
        self._pid: int | None = os.getpid()
        if self._pid not in now:
            self._pid = new.pop() if len(new) == 1 else None
        self._context = self._reserved = self._allocated = self._forgiven_retries = 0
        if self._shares_host_memory and not now.get(self._pid or -1):
            channel.warn(
                "no_nvml",
                "NVML does not report this GPU's memory, so the peak leaves out the CUDA context.",
            )
        elif self._used_before is None and not self._shares_host_memory:
            channel.warn(
                "no_nvml",
                "NVML is not available, so other processes' memory on this GPU counts as this "
                "trial's; use an idle GPU, or install the driver's NVML library.",
            )
        cap = _cap_bytes(spec, self._total, free + self._process_bytes(), channel)
        super().__init__(Memory(kind="process", cap_bytes=cap, device_bytes=self._total))
        makes_streams = makes_streams or spec.replays
        self._of_earlier_trials = 0 if makes_streams else _STREAM_BYTES.get(uuid, 0)
        if makes_streams and uuid not in _STREAM_BYTES:
            without = self._process_bytes()
            torch.cuda.Stream(device)
            _STREAM_BYTES[uuid] = max(0, self._process_bytes() - without)

    def _process_bytes(self) -> int:
        if own := (self.nvml.process_bytes() or {}).get(self._pid or -1):
            return own
        if self._shares_host_memory:  # the device's use would include every other program's
            return torch.cuda.memory_reserved(self._device)
        if self._used_before is not None and (used := self.nvml.used_bytes()):
            return used - self._used_before
        return self._total - torch.cuda.mem_get_info(self._device)[0]

    def notice_others(self) -> None:
        processes = self.nvml.process_bytes() or {}
        others = {pid: size or 0 for pid, size in processes.items() if pid != self._pid}
        if others and (self._pid is not None or len(others) > 1):
            self._channel.warn(
                "shared_gpu",
                f"Other processes hold {format_size(sum(others.values()))} on this GPU (ids "
                f"{', '.join(map(str, others))}) and may slow the trial; measure on an idle one.",
            )

    def held_bytes(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def watch(self, work: Callable[[], object]) -> int:
        self.read()
        torch.cuda.reset_peak_memory_stats(self._device)
        work()
        return torch.cuda.max_memory_allocated(self._device)

    def keep_peaks(self) -> dict[str, Any]:
        """Call this before torch's peak statistics are reset. Gives all its statistics."""
        stats = torch.cuda.memory_stats(self._device)
        self._reserved = max(self._reserved, stats.get("reserved_bytes.all.peak", 0))
        self._allocated = max(self._allocated, stats.get("allocated_bytes.all.peak", 0))
        return stats

    def forgive_retries(self) -> None:
        self._forgiven_retries = self.keep_peaks().get("num_alloc_retries", 0)

    def read(self) -> Memory:
        stats = self.keep_peaks()
        # The context grows as kernels load and graphs are captured.
        outside = self._process_bytes() - stats.get("reserved_bytes.all.current", 0)
        self._context = max(self._context, outside - self._of_earlier_trials)
        return dataclasses.replace(
            self.limits,
            peak_bytes=self._reserved + self._context,
            allocated_bytes=self._allocated,
            reserved_bytes=self._reserved,
            context_bytes=self._context,
            allocator_retries=stats.get("num_alloc_retries", 0) - self._forgiven_retries,
        )

    def enforce(self, phase: str) -> None:
        super().enforce(phase)
        self.hold()

    def hold(self) -> None:
        """Have the allocator refuse what would take the process over the cap."""
        self.read()
        share = (self.limits.cap_bytes - self._context) / self._total
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, share)), self._device)

    def release(self) -> None:
        torch.cuda.set_per_process_memory_fraction(1.0, self._device)

    def hold_loosely(self) -> None:
        """Have the allocator give back its cache above the cap, but refuse nothing that fits."""
        self.read()
        # The threshold is a share of the allocator's limit, and works only if there is one.
        torch.cuda.set_per_process_memory_fraction(_NEARLY_ALL, self._device)
        share = min((self.limits.cap_bytes - self._context) / self._total, _NEARLY_ALL)
        collect_above(max(share, 1 - _NEARLY_ALL), self._spec)

    def trim(self) -> None:
        """Give the cache back if it has taken the process over the cap."""
        if torch.cuda.memory_reserved(self._device) + self._context > self.limits.cap_bytes:
            torch.cuda.empty_cache()


class CpuMeter(Meter):
    def __init__(self, spec: TrialSpec, channel: Channel) -> None:
        total, free = host_memory()
        cap = _cap_bytes(spec, total, free, channel)
        super().__init__(Memory(kind="tensors", cap_bytes=cap, device_bytes=total))
        self._tensors: list[weakref.ref[Tensor]] = []
        self._held = self._transient = self._latest_peak = 0

    def held_bytes(self) -> int:
        gc.collect()
        self._tensors = [reference for reference in self._tensors if reference() is not None]
        self._tensors += [weakref.ref(x) for x in gc.get_objects() if issubclass(type(x), Tensor)]
        gc.freeze()  # the next scan sees new objects only, and takes no time
        storages = {}
        for tensor in (reference() for reference in self._tensors):
            gradient = tensor.grad if isinstance(tensor, torch.nn.Parameter) else None
            for candidate in (tensor, gradient):
                if _has_plain_storage(candidate):
                    storage = candidate.untyped_storage()  # type: ignore[union-attr]
                    storages[storage.data_ptr()] = storage.nbytes()
        held = sum(storages.values())
        self._held = max(self._held, held)
        return held

    def watch(self, work: Callable[[], object]) -> int:
        with self.watching():
            work()
        return self._latest_peak

    @contextlib.contextmanager
    def watching(self, leaving: Iterable[Tensor] = ()) -> Iterator[None]:
        """The profiler misses the end of older tensors, so name those that go as `leaving`."""
        held = self.held_bytes()
        changes: list[tuple[int, int]] = []  # each one's time in nanoseconds, and its bytes

        def note_end(size: int) -> None:
            changes.append((time.time_ns(), -size))

        ends = [weakref.finalize(each, note_end, tensor_bytes([each])) for each in leaving]
        try:
            options: Any = {"activities": [ProfilerActivity.CPU], "profile_memory": True}
            with _without_native_warnings(), profiling(**options) as profiler:
                yield
        finally:
            for end in ends:
                end.detach()
        results: Any = profiler.profiler and profiler.profiler.kineto_results
        changes += [(e.start_ns(), e.nbytes()) for e in results.events() if e.name() == "[memory]"]
        changes.sort(key=lambda change: change[0])
        levels = itertools.accumulate((size for _, size in changes), initial=held)
        self.curve = list(zip([0, *(moment for moment, _ in changes)], levels, strict=True))
        peak = max(level for _, level in self.curve) - held
        self._transient = max(self._transient, peak)
        self._latest_peak = held + peak

    def read(self) -> Memory:
        peak = self._held + self._transient
        return dataclasses.replace(self.limits, peak_bytes=peak, allocated_bytes=peak)


@contextlib.contextmanager
def _without_native_warnings() -> Iterator[None]:
    """The profiler would warn, in the script's own output, of each tensor that is older than it."""
    library = ctypes.CDLL(torch._C.__file__)  # the search for a name goes on in what it links to
    with Undo() as undo:
        if hasattr(library, _LOG_LEVEL):  # a build that logs through glog lacks it
            level = ctypes.c_int.in_dll(library, _LOG_LEVEL)
            undo.set(level, value=max(level.value, _ONLY_ERRORS))
        yield


def _has_plain_storage(tensor: Tensor | None) -> bool:
    """Not a wrapper, whose inner tensors are found on their own, nor the compiler's fake."""
    return (
        tensor is not None
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and tensor.is_cpu
        and not torch._is_functional_tensor(tensor)
        and torch._C._has_storage(tensor)
    )
