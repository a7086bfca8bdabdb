"""Decide when warm-up is over and when a trial has been seen enough, whoever makes its steps.

A driver runs `steps_wanted` steps under a `Stopwatch` and hands the result to `block_ended`,
until no more steps are wanted. So every driver gets its figures from the same code.
"""

import math
import time
from collections.abc import Callable

from torch._inductor.async_compile import shutdown_compile_workers

from sweep.catalog.spec import Measure
from sweep.records.record import Block
from sweep.trial.channel import Channel
from sweep.trial.memory.meters import Meter
from sweep.trial.ranks import Ranks
from sweep.trial.timing import (
    Schedule,
    Timed,
    after_untimed,
    drift,
    time_blocks,
    unevenness,
    warm_up,
)

_GROWTH_READINGS = 3  # fewer readings cannot show that memory grows steadily
_LEAST_ENERGY_SECONDS = 1.0  # the driver's energy counter moves only about ten times a second


class Observer:
    """Make it after the first steps, which compile and build the optimizer's state.

    Attributes:
        steps_wanted: The length of the next block. It is 0 once enough has been seen.
        is_timing: Whether warm-up is over.
        catch_up_steps: The steps to run untimed, after `empty_loader`, once memory has been read.
        blocks: The timed blocks so far.
        held_bytes: The memory that was held before the first timed block, and after each.
    """

    def __init__(
        self,
        measure: Measure,
        meter: Meter,
        ranks: Ranks,
        channel: Channel,
        *,
        period: int = 1,
        prefetched_steps: int = 0,
        empty_loader: Callable[[], None] = lambda: None,
        stop_below: float | None = None,
    ) -> None:
        """Every block is a multiple of `period` steps. Under `stop_below`, one block is enough.

        A loader's workers may have `prefetched_steps` ready, which would flatter a block. As many
        untimed steps do not use them up, since the workers go on. So a driver whose loader may
        have got far ahead gives `empty_loader`.
        """
        self._empty_loader = empty_loader
        self._prefetched = period * math.ceil(prefetched_steps / period)
        # Reading a CPU's memory is slow enough for them to get ahead again.
        self.catch_up_steps = 0 if meter.always_on else self._prefetched
        self._meter, self._ranks, self._channel = meter, ranks, channel
        self._stop_below = stop_below
        self._slowdowns: set[str] = set()
        self.is_timing = False
        self.blocks: list[Block] = []
        self.held_bytes: list[int] = []
        self._schedule = self._observe(measure, period)
        self.steps_wanted = next(self._schedule)

    def block_ended(self, timed: Timed) -> None:
        try:
            self.steps_wanted = self._schedule.send(timed)
        except StopIteration:
            self.steps_wanted = 0

    def _observe(self, measure: Measure, period: int) -> Schedule[None]:
        shutdown_compile_workers()
        self._channel.enter("warm-up")
        seconds_per_step = yield from warm_up(measure, period)
        self._meter.enforce("warm-up")
        self._channel.enter("timing")
        self.is_timing = True
        joules, start = self._joules(), time.perf_counter()
        self.held_bytes.append(self._meter.held_bytes())
        timing = time_blocks(measure, period, seconds_per_step, after_block=self._after_block)
        self.blocks, clean = yield from after_untimed(
            timing, self._prefetched, self.catch_up_steps, self._empty_loader
        )
        seconds = time.perf_counter() - start
        watts = math.nan
        if clean and seconds >= _LEAST_ENERGY_SECONDS:
            watts = (self._joules() - joules) / seconds
        self._channel.send(watts=self._ranks.sum(watts)[0] or None)
        self._warn(clean)
        # A short, fixed measurement must still show whether memory grows.
        while self._stop_below is None and len(self.held_bytes) < _GROWTH_READINGS:
            yield period
            self.held_bytes.append(self._meter.held_bytes())
        self._meter.enforce("timing")

    def _joules(self) -> float:
        joules = self._meter.nvml.joules() if self._meter.nvml else None
        return joules or math.nan

    def _after_block(self, blocks: list[Block]) -> bool:
        self.blocks = blocks
        self.held_bytes.append(self._meter.held_bytes())
        if self._meter.nvml:
            self._slowdowns |= self._meter.nvml.slowdowns()
        rate = (blocks[-1].tokens or blocks[-1].samples) / blocks[-1].seconds
        if self._stop_below is not None and rate < self._stop_below and len(blocks) == 1:
            self._channel.send(message="Stopped after one block: far slower than the best so far.")
            return False
        return True

    def _warn(self, clean: bool) -> None:
        channel = self._channel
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
                "is unsure; raise measure.seconds, and check that the machine is idle.",
            )
        if self._slowdowns:
            causes = " and ".join(sorted(self._slowdowns))
            channel.warn("throttled", f"The GPU was throttled by {causes}; check its cooling.")
        self._meter.notice_others()
        if not clean:
            channel.warn(
                "recompiled",
                "The model kept compiling while it was timed, so the figure includes compile time; "
                "TORCH_LOGS=recompiles says why.",
            )
