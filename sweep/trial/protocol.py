"""One trial of a script or the built-in loop: its peak memory, warm-up, timing and phases.

`Trial.run` is a generator. A script's trial yields to let the script make a step, and its hooks
resume it at the step's end. The built-in loop makes its own steps, and so never yields.
"""

import abc
import dataclasses
import math
import time
from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

from sweep.catalog.spec import Measure, TrialSpec
from sweep.records.record import Block
from sweep.trial.channel import Channel
from sweep.trial.failures import OverCap
from sweep.trial.memory.footprint import fullest_memory
from sweep.trial.memory.meters import Meter
from sweep.trial.ranks import Ranks
from sweep.trial.stopwatch import cache_was_cold, end_compile_workers
from sweep.trial.timing import (
    Schedule,
    Timed,
    after_untimed,
    drift,
    time_blocks,
    unevenness,
    warm_up,
)

T = TypeVar("T")
Steps = Generator[None, Any, T]
_GROWTH_READINGS = 3  # fewer readings cannot show that memory grows steadily
_LEAST_ENERGY_SECONDS = 1.0  # the driver's energy counter moves only about ten times a second


class TimingPlan(NamedTuple):
    measure: Measure
    period: int = 1  # every block is a multiple of so many steps
    prefetched_steps: int = 0  # that a loader's workers may have ready, which would flatter a block


class Trial(abc.ABC):
    """Under the rate `stop_below`, one block is enough."""

    def __init__(
        self,
        spec: TrialSpec,
        meter: Meter,
        ranks: Ranks,
        channel: Channel,
        stop_below: float | None,
    ) -> None:
        self.spec, self.meter, self.ranks, self.channel = spec, meter, ranks, channel
        self.sizes: dict[str, Any] = {}  # fields of `Memory`
        self.blocks: list[Block] = []  # those timed so far
        self.is_timing = False
        self._stop_below, self._held_bytes, self._slowdowns = stop_below, list[int](), set[str]()

    @abc.abstractmethod
    def first_step(self) -> Steps[tuple[float, float | None]]:
        """It compiles, and builds the optimizer's state. Gives its seconds and its loss."""

    @abc.abstractmethod
    def find_peak(self) -> Steps[TimingPlan]:
        """Untimed passes that show the peak: a later update, the worst batches, and evaluation."""

    @abc.abstractmethod
    def block(self, steps: int) -> Steps[Timed]: ...

    @abc.abstractmethod
    def state_sizes(self) -> dict[str, int]: ...

    @abc.abstractmethod
    def timing_ended(self) -> None:
        """Send the figures that only this kind of trial has, or raise."""

    @abc.abstractmethod
    def explain(self, catch_up_steps: int) -> Steps[None]:
        """Send the time of each phase, after `catch_up_steps` have drained the loader's queue."""

    def empty_loader(self) -> None:  # noqa: B027
        """Throw away what its workers have ready, if they may have got far ahead."""

    def run(self) -> Steps[None]:
        meter = self.meter
        try:
            meter.held_bytes()
            self.sizes["after_init_bytes"] = meter.read().peak_bytes
            if meter.always_on:  # a CPU trial goes on, to say how much it needs
                meter.enforce("the start")
            self._send_first_step(*(yield from self.first_step()))
            plan = yield from self.find_peak()
            prefetched = plan.period * math.ceil(plan.prefetched_steps / plan.period)
            # Reading a CPU's memory is slow enough for a loader's workers to get ahead again.
            catch_up = 0 if meter.always_on else prefetched
            yield from self._time(plan, prefetched, catch_up)
        except OverCap:
            if not meter.always_on:  # a GPU trial stops before its peak is known
                self.sizes |= self.state_sizes()
            self.channel.send(memory=dataclasses.replace(meter.read(), **self.sizes))
            raise
        self.send_figures()
        meter.release()
        self.channel.enter("phases")
        yield from self.explain(catch_up)

    def send_figures(self) -> None:
        self.timing_ended()
        self.sizes["held_bytes"] = tuple(self._held_bytes)
        memory = fullest_memory(self.meter, self.ranks, self.channel, self.sizes)
        self.channel.send(blocks=self.blocks, memory=memory)

    def _send_first_step(self, seconds: float, loss: float | None) -> None:
        self.channel.send(first_step_seconds=seconds, first_loss=loss)
        if self.spec.compile.enabled:
            cold = cache_was_cold()
            cache = "cold" if cold else "warm"
            self.channel.send(compile_cache=cache, compile_seconds=seconds if cold else None)
        self.channel.enter("warm-up")
        if self.meter.always_on:
            self.meter.enforce("the first step")

    def _follow(self, schedule: Schedule[T]) -> Steps[T]:
        timed: Any = None
        while True:
            try:
                wanted = schedule.send(timed)
            except StopIteration as end:
                return end.value
            timed = yield from self.block(wanted)

    def _time(self, plan: TimingPlan, prefetched: int, catch_up: int) -> Steps[None]:
        measure, period, _ = plan
        end_compile_workers()
        self.channel.enter("warm-up")
        seconds_per_step = yield from self._follow(warm_up(measure, period))
        self.meter.enforce("warm-up")
        self.channel.enter("timing")
        self.is_timing, joules, start = True, self._joules(), time.perf_counter()
        self._held_bytes.append(self.meter.held_bytes())
        timing = time_blocks(measure, period, seconds_per_step, after_block=self._after_block)
        schedule = after_untimed(timing, prefetched, catch_up, self.empty_loader)
        self.blocks, clean = yield from self._follow(schedule)
        seconds, watts = time.perf_counter() - start, math.nan
        if clean and seconds >= _LEAST_ENERGY_SECONDS:
            watts = (self._joules() - joules) / seconds
        self.channel.send(watts=self.ranks.sum(watts)[0] or None)
        self._warn(clean)
        # A short measurement must still show whether memory grows. Fixed steps make more blocks on
        # a slower machine, so those do not count: `last_loss` must come from the same step.
        readings = 1 if self.spec.measure.steps else len(self._held_bytes)
        for _ in range(_GROWTH_READINGS - readings if self._stop_below is None else 0):
            yield from self.block(period)
            self._held_bytes.append(self.meter.held_bytes())
        self.meter.enforce("timing")

    def _joules(self) -> float:
        return (self.meter.nvml and self.meter.nvml.joules()) or math.nan

    def _after_block(self, blocks: list[Block]) -> bool:
        self.blocks = blocks
        self._held_bytes.append(self.meter.held_bytes())
        if self.meter.nvml:
            self._slowdowns |= self.meter.nvml.slowdowns()
        rate = (blocks[-1].tokens or blocks[-1].samples) / blocks[-1].seconds
        if self._stop_below is not None and rate < self._stop_below and len(blocks) == 1:
            self.channel.send(message="Stopped after one block: far slower than the best so far.")
            return False
        return True

    def _warn(self, clean: bool) -> None:
        channel = self.channel
        if change := drift(self.blocks):
            channel.warn(
                "drift",
                f"Step time drifted by {change:+.0%} while it was timed; raise measure.seconds "
                "or measure.warmup_steps, and check that the machine is idle.",
            )
        elif factor := unevenness(self.blocks):
            channel.warn(
                "uneven",
                f"Steps took {factor:.1f} times as long in one block as in another, so this figure "
                "is unsure. Work that comes only every so many steps can cause that, or a busy "
                "machine; raise measure.seconds.",
            )
        if self._slowdowns:
            causes = " and ".join(sorted(self._slowdowns))
            channel.warn("throttled", f"The GPU was throttled by {causes}; check its cooling.")
        self.meter.notice_others()
        if not clean:
            channel.warn(
                "recompiled",
                "The model kept compiling while it was timed, so the figure includes compile time; "
                "TORCH_LOGS=recompiles says why.",
            )
