"""A trial of the built-in loop. It makes its own steps, so its generators yield nothing."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

from sweep.loop.assembly import Assembly
from sweep.loop.facts import room_for_workers
from sweep.loop.feed import Micro
from sweep.loop.feeds import StreamFeed, held_out_batches
from sweep.loop.measuring.flops import utilization
from sweep.loop.measuring.phases import profile_step, time_phases
from sweep.loop.measuring.splitting import warn_if_splitting_matters
from sweep.loop.runner import Runner
from sweep.loop.step import Mark
from sweep.trial.failures import Diverged
from sweep.trial.memory.step_memory import MemoryTimeline
from sweep.trial.order import WorkOrder
from sweep.trial.protocol import Steps, TimingPlan, Trial
from sweep.trial.timing import Timed


class LoopTrial(Trial):
    def __init__(self, assembly: Assembly, order: WorkOrder) -> None:
        super().__init__(
            assembly.spec, assembly.meter, assembly.ranks, assembly.channel, order.stop_below
        )
        self._assembly, self._order, self._runner = assembly, order, Runner(assembly)
        self._micros: Iterator[Micro] = iter(())
        self._timed_steps = self._skipped = 0

    def measure(self) -> None:
        try:
            for _ in self.run():
                pass
        finally:
            assembly = self._assembly
            counts = room_for_workers(
                assembly.built, self.spec, assembly.feed, self._order.local_ranks
            )
            found: dict[str, Any] = assembly.loss.facts | {"worker_counts": counts}
            if self.channel.phase in ("phases", "profile") and isinstance(
                assembly.feed, StreamFeed
            ):
                found["workers_held_by"] = assembly.feed.fetcher.findings.obstacle
            self.channel.send(facts=dataclasses.replace(assembly.facts, **found))
        if self.spec.model.runs_user_code and self.ranks.size == 1:
            warn_if_splitting_matters(assembly)

    def state_sizes(self) -> dict[str, int]:
        return self._assembly.state_sizes()

    def first_step(self) -> Steps[tuple[float, float | None]]:
        yield from ()
        seconds = self._runner.first_step(self._assembly.feed.steps()).block.seconds
        return seconds, self._runner.values.get("loss")

    def find_peak(self) -> Steps[TimingPlan]:
        yield from ()
        assembly, runner = self._assembly, self._runner
        feed, meter, channel = assembly.feed, assembly.meter, assembly.channel
        on_gpu = assembly.place.device.type == "cuda"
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
                meter.watch(
                    functools.partial(runner.block, micros, 1, _marking(assembly, timeline))
                )
            timeline.mark("end")
            channel.send(step_memory=timeline.step_memory(meter.curve))
        meter.enforce("training")
        self.sizes |= assembly.state_sizes()
        if assembly.built.held_out is not None or assembly.built.workload.evaluate is not None:
            channel.enter("evaluation")
            self.sizes["evaluation_bytes"] = meter.watch(lambda: _evaluate_once(assembly))
            channel.send(evaluation_seconds=_evaluate_once(assembly))
            meter.enforce("evaluation")
        self._micros = feed.typical()
        return TimingPlan(self.spec.measure, feed.period, feed.prefetched_steps)

    def block(self, steps: int) -> Steps[Timed]:
        yield from ()
        runner, skipped = self._runner, self._runner.skipped_updates
        timed = runner.block(self._micros, steps)
        runner.tallies = []  # their tensors would count as memory that grows
        if self.is_timing:
            self._timed_steps += steps
            self._skipped += runner.skipped_updates - skipped
        return timed

    def timing_ended(self) -> None:
        skipped, steps, values = self._skipped, self._timed_steps, dict(self._runner.values)
        if skipped >= steps / 2:
            raise Diverged(f"fp16 skipped {skipped} of {steps} updates; use precision=bf16.")
        if skipped:
            self.channel.warn(
                "skipped_updates",
                f"fp16 skipped {skipped} of {steps} timed updates; "
                "precision=bf16 needs no scaling.",
            )
        self.channel.send(last_loss=values.pop("loss", None), metrics=values)

    def explain(self, catch_up_steps: int) -> Steps[None]:
        assembly, channel, micros = self._assembly, self.channel, self._micros
        if catch_up_steps:
            yield from self.block(catch_up_steps)
        channel.send(**time_phases(assembly, micros, self.blocks[-1].steps))
        if self.spec.profile:
            channel.enter("profile")
            channel.send(**profile_step(assembly, self._runner, micros, self._order.trace_path))
        channel.send(mfu=utilization(assembly, self.blocks))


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
