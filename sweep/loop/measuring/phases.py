"""Where a step's time goes. These passes run after the timed blocks, never within them."""

from collections.abc import Iterator
from typing import Any

from sweep.loop.assembly import Assembly
from sweep.loop.feed import Micro, shortened
from sweep.loop.feeds import PooledFeed
from sweep.loop.runner import Runner
from sweep.trial.memory.modules import ModuleCosts
from sweep.trial.memory.step_memory import MemoryTimeline
from sweep.trial.timeline import profiler_for, top_kernels

_PHASED_MICRO_BATCHES = 8
_PROFILED_MICRO_BATCHES = 8  # keeps a trace small enough to open


def time_phases(assembly: Assembly, micros: Iterator[Micro], steps: int) -> dict[str, Any]:
    timeline, model = MemoryTimeline(assembly.place.device), assembly.built.workload.model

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
    # Batches that stay on the device are all alike, so a few stand for a long step.
    count, real = _PHASED_MICRO_BATCHES, assembly.spec.accumulation or 1
    is_cut = isinstance(assembly.feed, PooledFeed) and assembly.feed.static and real > count
    for _ in range(steps):
        assembly.step(shortened(assembly.feed.steps(), count) if is_cut else micros, mark)
    mark("phases")
    assembly.synchronize()
    for hook in hooks:
        hook.remove()
    host_share = timeline.host_share()
    if "model" in timeline.names:  # what the forward phase does outside the model is the loss
        renamed = {"forward": "loss", "model": "forward"}
        timeline.names = [renamed.get(name, name) for name in timeline.names]
    if assembly.meter.always_on and not assembly.spec.replays:
        assembly.channel.send(step_memory=timeline.step_memory())
    phases = timeline.by_phase(steps)
    if is_cut:
        phases = {k: v if k == "optimizer" else v * real / count for k, v in phases.items()}
    # Ranks wait for each other in the backward pass, so the one that waits least tells most.
    every = assembly.ranks.gather(phases)
    slowest = min(every, key=lambda phases: phases["backward"])
    return {"phase_seconds": slowest, "host_share": host_share}


def profile_step(
    assembly: Assembly, runner: Runner, micros: Iterator[Micro], trace_path: str | None
) -> dict[str, Any]:
    with profiler_for(assembly.place.device) as profiler:
        runner.block(shortened(micros, _PROFILED_MICRO_BATCHES), 1)
    if trace_path and assembly.ranks.rank == 0:
        profiler.export_chrome_trace(trace_path)
    costs = ModuleCosts(assembly.target.model, assembly.target.layers, assembly.place.device)
    if assembly.spec.compile.scope != "model" and not assembly.spec.replays:
        with costs.watching():
            runner.block(shortened(micros, _PROFILED_MICRO_BATCHES), 1)
    return {**top_kernels(profiler, assembly.place.device), "modules": costs.costs()}
