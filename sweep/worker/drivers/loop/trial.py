"""One measured trial, pass by pass."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

from torch._inductor.async_compile import shutdown_compile_workers

from sweep.records.record import Block, Memory
from sweep.worker.channel import Channel
from sweep.worker.drivers.loop.assembly import Assembly, assemble
from sweep.worker.drivers.loop.feed import Micro, held_out_batches
from sweep.worker.drivers.loop.flops import utilization
from sweep.worker.drivers.loop.phases import profile_step, time_phases
from sweep.worker.drivers.loop.runner import Runner, cache_was_cold
from sweep.worker.failures import Diverged, OverCap
from sweep.worker.measure.memory import tensor_bytes
from sweep.worker.measure.timing import drift, time_blocks, warm_up
from sweep.worker.order import WorkOrder

_SPARE_STEPS = 3


def run_trial(order: WorkOrder, channel: Channel) -> None:
    assembly = assemble(order, channel)
    spec, meter, runner = assembly.spec, assembly.meter, Runner(assembly)
    meter.held_bytes()
    sizes: dict[str, Any] = {"after_init_bytes": meter.read().peak_bytes}
    try:
        if meter.always_on:  # a CPU trial goes on, to say how much it needs
            meter.enforce("build")
        _first_step(assembly, runner)
        sizes |= _find_peak(assembly, runner)
        micros = assembly.feed.typical()
        blocks, sizes["held_bytes"] = _time(assembly, runner, micros, order.stop_below)
        meter.enforce("timing")
    except OverCap:
        if not meter.always_on:  # a GPU trial stops before its peak is known
            sizes |= state_sizes(assembly)
        channel.send(memory=dataclasses.replace(meter.read(), **sizes))
        raise
    memory = fullest_memory(assembly, sizes)
    metrics = {name: value for name, value in runner.values.items() if name != "loss"}
    channel.send(blocks=blocks, memory=memory, last_loss=runner.values.get("loss"), metrics=metrics)
    meter.release()
    channel.enter("phases")
    channel.send(**time_phases(assembly, micros, blocks[-1].steps))
    if spec.profile:
        channel.enter("profile")
        channel.send(kernels=profile_step(assembly, runner, micros, order.trace_path))
    channel.send(mfu=utilization(assembly, blocks))


def _first_step(assembly: Assembly, runner: Runner) -> None:
    seconds = runner.first_step(assembly.feed.steps()).block.seconds
    assembly.channel.send(first_step_seconds=seconds, first_loss=runner.values.get("loss"))
    if assembly.spec.compile.enabled:
        cold = cache_was_cold()
        assembly.channel.send(compile_cache="cold" if cold else "warm")
        if cold:
            assembly.channel.send(compile_seconds=seconds, compile_contended=False)


def state_sizes(assembly: Assembly) -> dict[str, int]:
    parameters = list(assembly.caller.parameters())
    state = assembly.step.setup.optimizer.state.values()
    return {
        "weights_bytes": tensor_bytes([*parameters, *assembly.caller.buffers()]),
        "gradients_bytes": tensor_bytes(p for p in parameters if p.requires_grad),
        "optimizer_bytes": tensor_bytes(value for entry in state for value in entry.values()),
    }


def _find_peak(assembly: Assembly, runner: Runner) -> dict[str, int]:
    """Untimed passes that show the peak: a later update, the worst batches, and evaluation."""
    feed, meter, channel = assembly.feed, assembly.meter, assembly.channel
    on_gpu = assembly.place.device.type == "cuda"
    channel.enter("warm-up")
    if meter.always_on:
        meter.enforce("the first step")
    # fp16 may skip its first updates, and the optimizer has no state until one is made.
    while runner.steps_run == runner.skipped_updates:
        runner.block(feed.steps(runner.steps_run), 1)
    if feed.varied and (on_gpu or assembly.spec.compile.enabled):
        # Compile for each shape, and let the kernel libraries plan for it, before it is timed.
        runner.block(feed.typical(), feed.period)
        for micros in feed.worst():
            runner.block(micros, 1)
    if not meter.always_on:
        for micros in itertools.chain(feed.worst(), [feed.typical()]):
            meter.watch(functools.partial(runner.block, micros, 1))
    meter.enforce("training")
    sizes = state_sizes(assembly)
    if assembly.built.held_out is not None or assembly.built.workload.evaluate is not None:
        channel.enter("evaluation")
        sizes["evaluation_bytes"] = meter.watch(lambda: _evaluate_once(assembly))
        channel.send(evaluation_seconds=_evaluate_once(assembly))
        meter.enforce("evaluation")
    return sizes


def _evaluate_once(assembly: Assembly) -> float:
    if assembly.built.held_out is not None:
        batches = [*held_out_batches(assembly.built, assembly.spec, assembly.place, longest=True)]
    else:
        micros = next(assembly.feed.worst(), assembly.feed.steps())
        batches = [next(micros).batch]
    assembly.synchronize()
    start = time.perf_counter()
    values = assembly.evaluate(batches)
    assembly.synchronize()
    seconds = time.perf_counter() - start
    assembly.channel.send(evaluation=values)
    return seconds


def _time(
    assembly: Assembly, runner: Runner, micros: Iterator[Micro], stop_below: float | None
) -> tuple[list[Block], tuple[int, ...]]:
    spec, meter, channel = assembly.spec, assembly.meter, assembly.channel
    run, period = functools.partial(runner.block, micros), assembly.feed.period
    nvml = meter.nvml
    shutdown_compile_workers()
    channel.enter("warm-up")
    seconds_per_step = warm_up(run, spec.measure, period)
    meter.enforce("warm-up")
    channel.enter("timing")
    held: list[int] = []
    slowdowns: set[str] = set()
    skipped, steps = runner.skipped_updates, runner.steps_run
    joules, start = nvml and nvml.joules(), time.perf_counter()

    def note_memory() -> None:
        runner.tallies = []
        held.append(meter.held_bytes())

    def after_block(blocks: list[Block]) -> bool:
        note_memory()
        slowdowns.update(nvml.slowdowns() if nvml else ())
        rate = (blocks[-1].tokens or blocks[-1].samples) / blocks[-1].seconds
        if stop_below is not None and rate < stop_below and len(blocks) == 1:
            channel.send(message="Stopped after one block: far slower than the best so far.")
            return False
        return True

    note_memory()
    blocks, clean = time_blocks(
        run, spec.measure, period, seconds_per_step, after_block=after_block
    )
    if nvml and joules and clean and (seconds := time.perf_counter() - start) >= 1:
        # The counter moves about ten times a second, so shorter spans would be guesses.
        watts = ((nvml.joules() or joules) - joules) / seconds
    else:
        watts = float("nan")
    channel.send(watts=assembly.ranks.sum(watts)[0] or None)
    _warn(assembly, blocks, slowdowns, runner.skipped_updates - skipped, runner.steps_run - steps)
    if not clean:
        channel.warn(
            "recompiled",
            "The model kept compiling while it was timed, so the figure includes compile time; "
            "TORCH_LOGS=recompiles says why.",
        )
    for _ in range(_SPARE_STEPS - len(held) if stop_below is None else 0):
        run(period)  # a short fixed measurement must still show whether memory grows
        note_memory()
    return blocks, tuple(held)


def _warn(
    assembly: Assembly, blocks: list[Block], slowdowns: set[str], skipped: int, steps: int
) -> None:
    channel = assembly.channel
    if skipped >= steps / 2:
        raise Diverged(f"fp16 skipped {skipped} of {steps} updates; use precision=bf16.")
    if skipped:
        channel.warn(
            "skipped_updates",
            f"fp16 skipped {skipped} of {steps} timed updates; precision=bf16 needs no scaling.",
        )
    if change := drift(blocks):
        channel.warn(
            "drift",
            f"Step time drifted by {change:+.0%} while it was timed; raise measure.seconds "
            "or measure.warmup_steps, and check that the machine is idle.",
        )
    if slowdowns:
        channel.warn(
            "throttled",
            f"The GPU was throttled by {' and '.join(sorted(slowdowns))}; check its cooling.",
        )
    assembly.meter.notice_others()


def fullest_memory(assembly: Assembly, sizes: dict[str, Any]) -> Memory:
    """The memory of the fullest rank, with the worst retries and growth of any."""
    every = assembly.ranks.gather(dataclasses.replace(assembly.meter.read(), **sizes))
    memory: Memory = dataclasses.replace(
        max(every, key=lambda each: each.peak_bytes),
        allocator_retries=max(each.allocator_retries for each in every),
        held_bytes=max(every, key=lambda each: each.growth).held_bytes,
    )
    if memory.allocator_retries:
        assembly.channel.warn(
            "allocator_retries",
            f"The allocator had to free its cache {memory.allocator_retries} times to stay under "
            "the cap, which is slow and close to failing; use a smaller batch.",
        )
    if memory.grows:
        assembly.channel.warn(
            "memory_growth",
            f"Memory grew in every block of steps, by {memory.growth:.1%} in all, so a long run "
            "would run out; look for tensors that are kept from step to step.",
        )
    return memory
