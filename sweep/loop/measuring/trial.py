"""One measured trial, pass by pass."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

from sweep.loop.assembly import Assembly, assemble
from sweep.loop.facts import room_for_workers
from sweep.loop.feed import Micro
from sweep.loop.feeds import StreamFeed, held_out_batches
from sweep.loop.measuring.flops import utilization
from sweep.loop.measuring.phases import profile_step, time_phases
from sweep.loop.measuring.splitting import warn_if_splitting_matters
from sweep.loop.runner import Runner
from sweep.loop.step import Mark
from sweep.trial.channel import Channel
from sweep.trial.failures import Diverged, OverCap
from sweep.trial.memory.footprint import fullest_memory
from sweep.trial.memory.step_memory import MemoryTimeline
from sweep.trial.observer import Observer
from sweep.trial.order import WorkOrder
from sweep.trial.stopwatch import cache_was_cold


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
        observer = _time(assembly, runner, micros, order.stop_below)
    except OverCap:
        if not meter.always_on:  # a GPU trial stops before its peak is known
            sizes |= assembly.state_sizes()
        channel.send(memory=dataclasses.replace(meter.read(), **sizes))
        raise
    finally:
        counts = room_for_workers(assembly.built, spec, assembly.feed, order.local_ranks)
        kernels = assembly.loss.attention_kernels or ()
        facts = dataclasses.replace(assembly.facts, worker_counts=counts, attention_kernels=kernels)
        channel.send(facts=facts)
    blocks, sizes["held_bytes"] = observer.blocks, tuple(observer.held_bytes)
    memory = fullest_memory(meter, assembly.ranks, channel, sizes)
    metrics = {name: value for name, value in runner.values.items() if name != "loss"}
    channel.send(blocks=blocks, memory=memory, last_loss=runner.values.get("loss"), metrics=metrics)
    meter.release()
    channel.enter("phases")
    if observer.catch_up_steps:
        runner.block(micros, observer.catch_up_steps)
    channel.send(**time_phases(assembly, micros, blocks[-1].steps))
    if spec.profile:
        channel.enter("profile")
        channel.send(**profile_step(assembly, runner, micros, order.trace_path))
    channel.send(mfu=utilization(assembly, blocks))
    if isinstance(assembly.feed, StreamFeed) and (
        reason := assembly.feed.fetcher.findings.obstacle
    ):
        channel.send(facts=dataclasses.replace(facts, workers_held_by=reason))
    if spec.model.runs_user_code and assembly.ranks.size == 1:
        warn_if_splitting_matters(assembly)


def _first_step(assembly: Assembly, runner: Runner) -> None:
    seconds = runner.first_step(assembly.feed.steps()).block.seconds
    assembly.channel.send(first_step_seconds=seconds, first_loss=runner.values.get("loss"))
    if assembly.spec.compile.enabled:
        cold = cache_was_cold()
        assembly.channel.send(compile_cache="cold" if cold else "warm")
        if cold:
            assembly.channel.send(compile_seconds=seconds, compile_contended=False)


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
    if assembly.spec.speed["cuda_graph"]:  # this step records
        runner.block(feed.steps(), 1)
    if feed.varied and (on_gpu or assembly.spec.compile.enabled):
        # Compile for each shape, and let the kernel libraries plan for it, before it is timed.
        runner.block(feed.typical(), feed.period)
        for micros in feed.worst():
            runner.block(micros, 1)
    if not meter.always_on:
        for micros in itertools.chain(feed.worst(), [feed.typical()]):
            timeline = MemoryTimeline(assembly.place.device)
            meter.watch(functools.partial(runner.block, micros, 1, _marking(assembly, timeline)))
        timeline.mark("end")
        channel.send(step_memory=timeline.step_memory(meter.curve))
    meter.enforce("training")
    sizes = assembly.state_sizes()
    if assembly.built.held_out is not None or assembly.built.workload.evaluate is not None:
        channel.enter("evaluation")
        sizes["evaluation_bytes"] = meter.watch(lambda: _evaluate_once(assembly))
        channel.send(evaluation_seconds=_evaluate_once(assembly))
        meter.enforce("evaluation")
    return sizes


def _marking(assembly: Assembly, timeline: MemoryTimeline) -> Mark:
    def mark(phase: str) -> None:
        timeline.mark(phase)
        assembly.mark(phase)

    return mark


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
) -> Observer:
    observer = Observer(
        assembly.spec.measure,
        assembly.meter,
        assembly.ranks,
        assembly.channel,
        period=assembly.feed.period,
        prefetched_steps=assembly.feed.prefetched_steps,
        stop_below=stop_below,
    )
    steps = skipped = 0
    while observer.steps_wanted:
        skipped_before = runner.skipped_updates
        timed = runner.block(micros, observer.steps_wanted)
        runner.tallies = []  # their tensors would count as memory that grows
        if observer.is_timing:
            steps += timed.block.steps
            skipped += runner.skipped_updates - skipped_before
        observer.block_ended(timed)
    if skipped >= steps / 2:
        raise Diverged(f"fp16 skipped {skipped} of {steps} updates; use precision=bf16.")
    if skipped:
        assembly.channel.warn(
            "skipped_updates",
            f"fp16 skipped {skipped} of {steps} timed updates; precision=bf16 needs no scaling.",
        )
    return observer
