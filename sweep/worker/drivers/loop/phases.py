"""Where a step's time goes. These passes run after the timed blocks, never within them."""

from collections.abc import Iterator
from typing import Any

from sweep.records.record import Kernel
from sweep.worker.drivers.loop.assembly import Assembly
from sweep.worker.drivers.loop.feed import Micro, shortened
from sweep.worker.drivers.loop.runner import Runner
from sweep.worker.measure.timeline import Timeline, profiler_for, top_kernels

_PROFILED_MICRO_BATCHES = 8  # keeps a trace small enough to open


def time_phases(assembly: Assembly, micros: Iterator[Micro], steps: int) -> dict[str, Any]:
    timeline, model = Timeline(assembly.place.device), assembly.built.workload.model

    def mark(phase: str) -> None:
        timeline.mark(phase)
        assembly.mark(phase)

    def switch(old: tuple[str, ...], new: str) -> Any:
        return lambda *_: mark(new) if timeline.names[-1] in old else None

    hooks = []
    if not assembly.spec.model.computes_loss:
        hooks.append(model.register_forward_pre_hook(switch(("forward", "loss"), "model")))
        hooks.append(model.register_forward_hook(switch(("model",), "loss")))
    assembly.synchronize()
    assembly.ranks.barrier()
    for _ in range(steps):
        assembly.step(micros, mark)
    mark("phases")
    assembly.synchronize()
    for hook in hooks:
        hook.remove()
    host_share = timeline.host_share()
    if "model" in timeline.names:  # what the forward phase does outside the model is the loss
        renamed = {"forward": "loss", "model": "forward"}
        timeline.names = [renamed.get(name, name) for name in timeline.names]
    # Ranks wait for each other in the backward pass, so the one that waits least tells most.
    every = assembly.ranks.gather(timeline.by_phase(steps))
    slowest = min(every, key=lambda phases: phases["backward"])
    return {"phase_seconds": slowest, "host_share": host_share}


def profile_step(
    assembly: Assembly, runner: Runner, micros: Iterator[Micro], trace_path: str | None
) -> list[Kernel]:
    with profiler_for(assembly.place.device) as profiler:
        runner.block(shortened(micros, _PROFILED_MICRO_BATCHES), 1)
    if trace_path and assembly.ranks.rank == 0:
        profiler.export_chrome_trace(trace_path)
    return top_kernels(profiler, assembly.place.device)
