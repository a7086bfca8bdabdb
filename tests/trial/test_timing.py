"""The timing logic, against a clock that the test controls."""

import dataclasses
import itertools

import pytest

from sweep.catalog.spec import Measure
from sweep.loop.runner import Runner
from sweep.records.record import Block
from sweep.trial.timing import Timed, drift, time_blocks, unevenness, warm_up
from tests.runs import attempt

AUTOMATIC = Measure(
    warmup_steps=None, steps=None, blocks=3, seconds=1.0, block_seconds=0.2, settle_seconds=3.0
)


class Machine:
    """Step number n takes `pace(n)` seconds, and compiles for 5 more if it is in `compiles`."""

    def __init__(self, pace, compiles=()):
        self.pace, self.compiles, self.steps, self.now = pace, compiles, 0, 0.0

    def __call__(self, steps):
        numbers = range(self.steps, self.steps + steps)
        seconds = sum(self.pace(n) + 5 * (n in self.compiles) for n in numbers)
        self.steps, self.now = self.steps + steps, self.now + seconds
        block = Block(steps=steps, seconds=seconds, samples=8 * steps)
        return Timed(block, disturbed=any(n in self.compiles for n in numbers))


def follow(schedule, machine):
    try:
        steps = next(schedule)
        while True:
            steps = schedule.send(machine(steps))
    except StopIteration as end:
        return end.value


def measured(machine, period=1, **changes):
    settings = dataclasses.replace(AUTOMATIC, **changes)
    pace = follow(warm_up(settings, period), machine)
    return follow(time_blocks(settings, period, pace), machine)


@pytest.mark.parametrize("pace", [0.0003, 0.07, 2.5])
def test_blocks_are_long_enough_and_many_enough(pace):
    blocks, clean = measured(Machine(lambda _: pace), period=4)
    assert clean
    assert len(blocks) >= 3
    assert sum(block.seconds for block in blocks) >= 1
    assert all(block.seconds >= 0.2 and block.steps % 4 == 0 for block in blocks)


def test_warm_up_outlasts_compiling_and_a_slow_start():
    machine = Machine(lambda n: 0.01 + 0.05 * 0.8**n, compiles={0, 1})
    blocks, _ = measured(machine)
    assert blocks[0].seconds / blocks[0].steps == pytest.approx(0.01, rel=0.01)


def test_a_rate_that_never_settles_does_not_hold_the_trial_up():
    machine = Machine(lambda n: 0.2 + 0.2 * (n % 2))
    follow(warm_up(AUTOMATIC, 1), machine)
    assert machine.now <= 3.2


@pytest.mark.parametrize(("pace", "steps"), [(0.4, 2), (0.6, 1)])
def test_one_long_step_is_a_whole_warm_up(pace, steps):
    machine = Machine(lambda _: pace)
    follow(warm_up(AUTOMATIC, 1), machine)
    assert machine.steps == steps


def test_a_late_compile_restarts_the_timing():
    blocks, clean = measured(Machine(lambda _: 0.01, compiles={70}))
    assert clean
    assert {round(block.seconds / block.steps, 6) for block in blocks} == {0.01}


def test_endless_compiling_is_reported():
    assert not measured(Machine(lambda _: 0.01, compiles=range(10**6)))[1]


def test_a_block_that_falls_short_is_made_up():
    blocks, _ = measured(Machine(lambda n: 0.1 if n < 2 else 0.001), warmup_steps=2)
    assert min(block.seconds for block in blocks) >= 0.2


@pytest.mark.parametrize("steps", [1, 7, 100])
def test_fixed_counts_are_exact(steps):
    machine = Machine(lambda _: 0.03)
    blocks, _ = measured(machine, period=4, warmup_steps=2, steps=steps)
    assert (sum(block.steps for block in blocks), machine.steps) == (steps, steps + 2)


def test_drift_is_a_large_change_in_one_direction():
    def of(*times):
        return drift([Block(steps=1, seconds=seconds, samples=1) for seconds in times])

    assert of(1.0, 1.1, 1.2) == pytest.approx(0.2)
    assert of(1.0, 1.3, 1.2) == of(1.0, 1.01, 1.02) == 0


def test_steps_that_are_longer_for_their_tokens_are_neither_drift_nor_uneven():
    def of(*pairs):
        blocks = [
            Block(steps=1, seconds=s, samples=1, tokens=n, padded_tokens=900) for s, n in pairs
        ]
        return drift(blocks), unevenness(blocks)

    assert of((1.0, 100), (1.2, 120), (1.5, 150)) == (0, 0)
    assert of((1.0, 100), (1.2, 100), (1.5, 100)) == (0.5, 1.5)


def test_the_spread_leaves_out_what_the_tokens_explain():
    blocks = tuple(Block(steps=1, seconds=n / 1000, samples=1, tokens=n) for n in (300, 310, 370))
    assert dataclasses.replace(attempt("batch_size=8", 1), blocks=blocks).spread < 1e-9


def test_a_block_reads_the_clock_only_at_its_edges(build):
    training = build("seq_len=8", "batch_size=2", "accumulation=3")
    ticks = itertools.count(start=10, step=4)
    block = Runner(training, clock=lambda: next(ticks)).block(training.feed.steps(), 5).block
    assert (block.seconds, block.micro_batches, block.samples, block.tokens) == (4, 15, 30, 240)
