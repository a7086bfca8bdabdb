"""Where a step's time goes. These passes run after the timed blocks, never within them."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from sweep.records.record import Kernel
from sweep.worker.drivers.loop.assembly import Assembly
from sweep.worker.drivers.loop.feed import Micro, shortened
from sweep.worker.drivers.loop.runner import Runner

_PROFILED_MICRO_BATCHES = 8  # keeps a trace small enough to open
_TOP_KERNELS = 25  # about a screen of rows in the report


class Timeline:
    """On a GPU the marks are events in its queue, so that nothing has to wait for them."""

    def __init__(self, assembly: Assembly) -> None:
        self._assembly = assembly
        self.marks: list[tuple[str, float, Any]] = []

    def mark(self, phase: str) -> None:
        event = None
        if self._assembly.place.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        self.marks.append((phase, time.perf_counter(), event))
        self._assembly.mark(phase)

    def between(self, first: int, second: int) -> float:
        (_, start, began), (_, end, ended) = self.marks[first], self.marks[second]
        return end - start if began is None else began.elapsed_time(ended) / 1000

    def by_step(self, total_seconds: float) -> list[tuple[float, float]]:
        """Each step's wait for data, and its whole time. The last step ends with the total."""
        names = [name for name, _, _ in self.marks]
        steps, data, whole = [], 0.0, 0.0
        for index, name in enumerate(names[:-1]):
            seconds = self.between(index, index + 1)
            whole += seconds
            if name == "data":
                data += seconds
            if name == "optimizer":
                steps.append((data, whole))
                data = whole = 0.0
        return [*steps, (data, max(whole, total_seconds - sum(time for _, time in steps)))]


def time_phases(assembly: Assembly, micros: Iterator[Micro], steps: int) -> dict[str, Any]:
    timeline, model = Timeline(assembly), assembly.built.workload.model

    def switch(old: tuple[str, ...], new: str) -> Any:
        return lambda *_: timeline.mark(new) if timeline.marks[-1][0] in old else None

    hooks = []
    if not assembly.spec.model.computes_loss:
        hooks.append(model.register_forward_pre_hook(switch(("forward", "loss"), "model")))
        hooks.append(model.register_forward_hook(switch(("model",), "loss")))
    assembly.synchronize()
    assembly.ranks.barrier()
    for _ in range(steps):
        assembly.step(micros, timeline.mark)
    timeline.mark("phases")
    assembly.synchronize()
    for hook in hooks:
        hook.remove()
    names = [name for name, _, _ in timeline.marks]
    renamed = {"forward": "loss", "model": "forward"} if "model" in names else {}
    seconds: dict[str, float] = defaultdict(float)
    for index, name in enumerate(names[:-1]):
        seconds[renamed.get(name, name)] += timeline.between(index, index + 1) / steps
    host_share = None
    if assembly.place.device.type == "cuda":
        # The device was idle when the first micro-batch began. If the host then took as long to
        # launch its kernels as the device took to finish them, the device was waiting.
        start = names.index("forward")
        end = names.index("backward") + 1
        launching = timeline.marks[end][1] - timeline.marks[start][1]
        host_share = min(1.0, launching / timeline.between(start, end))
    # Ranks wait for each other in the backward pass, so the one that waits least tells most.
    slowest = min(assembly.ranks.gather(dict(seconds)), key=lambda phases: phases["backward"])
    return {"phase_seconds": slowest, "host_share": host_share}


def profile_step(
    assembly: Assembly, runner: Runner, micros: Iterator[Micro], trace_path: str | None
) -> list[Kernel]:
    on_gpu = assembly.place.device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with profile(activities=activities) as profiler:
        runner.block(shortened(micros, _PROFILED_MICRO_BATCHES), 1)
    if trace_path and assembly.ranks.rank == 0:
        profiler.export_chrome_trace(trace_path)
    kernels = [
        Kernel(
            name=event.key[:200],
            calls=event.count,
            seconds=(event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6,
        )
        for event in profiler.key_averages()
        if not event.is_user_annotation and (event.device_type == DeviceType.CUDA) == on_gpu
    ]
    return sorted(kernels, key=lambda kernel: -kernel.seconds)[:_TOP_KERNELS]
