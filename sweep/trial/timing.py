"""When to warm up, how long a block is, and when to stop. This knows no clock and no torch."""

import dataclasses
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeVar, cast

from sweep.catalog.spec import Measure
from sweep.records.record import Block, paces_of

_SETTLED = 0.03  # warm-up is over when two windows in a row agree this well
_LONG_WINDOW = 1 / 6  # of `settle_seconds`; one window this long outlasts a slow start by itself
_MARGIN = 1.1  # aim a little past the least block time, so that few blocks fall short
# A model that never stops compiling must not hold its trial up for ever.
_MOST_EXCUSED_WINDOWS, _MOST_RESTARTS = 30, 5
_UNEVEN = 1.25  # the slowest block's step time over the fastest's, beyond ordinary noise
_DRIFT = 0.05  # a smaller change from the first block to the last is ordinary noise


@dataclass(frozen=True)
class Timed:
    block: Block
    disturbed: bool = False  # something compiled, or fp16 was still finding its scale


# A schedule yields how many steps it wants next, and is sent their timing. So it works both for
# a loop that can be told how many steps to run, and for one that can only be watched.
T = TypeVar("T")
Schedule = Generator[int, Timed, T]


def _steps_for(seconds: float, seconds_per_step: float, period: int) -> int:
    return period * max(1, math.ceil(seconds * _MARGIN / seconds_per_step / period))


def _per_step(block: Block) -> float:
    return block.seconds / block.steps


def is_warm_up(seconds: float, measure: Measure) -> bool:
    return seconds >= _LONG_WINDOW * measure.settle_seconds


def warm_up(measure: Measure, period: int) -> Schedule[float | None]:
    """Step until the rate settles. Gives the last time for a step, if any step was run."""
    if measure.warmup_steps == 0:
        return None
    if measure.warmup_steps is not None:
        timed = yield measure.warmup_steps
        return _per_step(timed.block)
    steps, spent, previous, excused = period, 0.0, math.inf, 0
    while True:
        timed = yield steps
        current = _per_step(timed.block)
        if timed.disturbed and excused < _MOST_EXCUSED_WINDOWS:
            previous, excused = math.inf, excused + 1
            continue
        spent += timed.block.seconds
        has_time_for_another = spent + timed.block.seconds <= measure.settle_seconds
        is_long = is_warm_up(timed.block.seconds, measure)
        if abs(current / previous - 1) <= _SETTLED or is_long or not has_time_for_another:
            return current
        steps, previous = _steps_for(measure.block_seconds / 2, current, period), current


def joined(first: Block, second: Block) -> Block:
    pairs = zip(dataclasses.astuple(first), dataclasses.astuple(second), strict=True)
    totals = [None if None in pair else sum(pair) for pair in pairs]
    return Block(**dict(zip(vars(first), totals, strict=True)))  # type: ignore[arg-type]


def time_blocks(
    measure: Measure,
    period: int,
    seconds_per_step: float | None,
    *,
    after_block: Callable[[list[Block]], bool] = lambda blocks: True,
) -> Schedule[tuple[list[Block], bool]]:
    """The timed blocks, and whether they are undisturbed.

    A block is a multiple of `period` steps. Timing starts again after a disturbance, a few
    times at most. It ends early if `after_block` gives False.
    """
    blocks: list[Block] = []
    short: Block | None = None  # steps that do not yet make a block of `block_seconds`
    restarts, clean = 0, True
    while True:
        steps = _steps_for(measure.block_seconds, seconds_per_step or math.inf, period)
        if measure.steps is not None:
            done = sum(block.steps for block in blocks) + (short.steps if short else 0)
            if done == measure.steps:
                break
            steps = min(steps, measure.steps - done)
        timed = yield steps
        if timed.disturbed and restarts < _MOST_RESTARTS:
            blocks, short, restarts = [], None, restarts + 1
            continue
        clean = clean and not timed.disturbed
        seconds_per_step = _per_step(timed.block)
        short = joined(short, timed.block) if short else timed.block
        if short.seconds < measure.block_seconds:
            continue
        blocks, short = [*blocks, short], None
        enough = len(blocks) >= measure.blocks and sum(b.seconds for b in blocks) >= measure.seconds
        if not after_block(blocks) or (enough and measure.steps is None):
            break
    if short:
        blocks = [*blocks[:-1], joined(blocks[-1], short) if blocks else short]
    return blocks, clean


def drift(blocks: list[Block]) -> float:
    """The change in step time from the first block to the last, if it is large and one-way."""
    paces = paces_of(blocks)
    if len(blocks) < 3 or any(each not in (sorted(each), sorted(each)[::-1]) for each in paces):
        return 0.0
    change = min((each[-1] / each[0] - 1 for each in paces), key=abs)
    return change if abs(change) > _DRIFT else 0.0


def unevenness(blocks: list[Block]) -> float:
    """The slowest block's step time over the fastest's, if that is large. Else 0."""
    factor = min(max(each) / min(each) for each in paces_of(blocks))
    return factor if factor > _UNEVEN else 0.0


def after_untimed(
    schedule: Schedule[T], first: int, later: int, prepare: Callable[[], None]
) -> Schedule[T]:
    """`schedule`, with `prepare` and untimed steps before its first block and each later one."""
    wanted, untimed = next(schedule), first
    while True:
        if untimed:
            prepare()
            yield untimed
        timed, untimed = (yield wanted), later
        try:
            wanted = schedule.send(timed)
        except StopIteration as end:
            return cast(T, end.value)
