"""Tune each reference job from a cold compile cache, and put the winner to the test.

python -m benchmarks studies A B C

The winner trains for 200 steps. Then it is measured in turn with the fastest points of the job's
wide grid, where tests/grids has one, and with a plain loop, where the job has hand-picked settings.
"""

import functools
import math
import shutil
from collections.abc import Callable

from benchmarks.harness import (
    HAND_PICKED,
    JOBS,
    Bench,
    empty_compile_cache,
    for_each,
    gib,
    in_process,
    open_bench,
    parse_options,
    print_row,
    print_study,
    rate,
    words_of,
)
from benchmarks.rivals import plain_loop
from benchmarks.tuning.wide_grids import GRIDS, best_recorded
from sweep.analysis.load import load_runs
from sweep.records.verdict import Entry

_STEPS = 200
_RIVALS, _SECONDS = 2, 2


def hold(bench: Bench, job: str, winner: Entry) -> None:
    settings = f"{JOBS[job]} {words_of(winner.record.varied)} train.steps={_STEPS}"
    folder = bench.train(f"{job}-train", settings)
    shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    record = load_runs([folder])[0].records[-1]
    ratios = record.rate / winner.rate.value, (record.peak_bytes or 0) / (winner.peak_bytes or 1)
    shown = (f"{ratio:.3f}" for ratio in ratios)
    print_row(job, f"{_STEPS} steps", rate(record), gib(record), *shown, *record.warnings)


def compare(bench: Bench, job: str, winner: Entry) -> None:
    own = {key: value for key, value in winner.record.varied.items() if key != "accumulation"}
    points = list(dict.fromkeys([words_of(own), *best_recorded(job, _RIVALS)]))
    trials = {point: f"{JOBS[job]} {point} measure.seconds={_SECONDS}" for point in points}
    bench.compile(trials.values())
    rates = {point: bench.trial(trial).rate or math.nan for point, trial in trials.items()}
    if job in HAND_PICKED:
        plain = in_process(plain_loop.measure, *HAND_PICKED[job], seconds=_SECONDS)
        rates["hand-picked"] = plain["tokens_per_second"] if plain else math.nan
    for name, each in rates.items():
        print_row(job, name, f"{each / 1000:.1f}", f"winner: {rates[points[0]] / each:.3f} times")


def run(bench: Bench, empty_cache: Callable[[], None], job: str) -> None:
    empty_cache()
    winner = print_study(job, *bench.tune(f"{job}-tune", JOBS[job]))
    hold(bench, job, winner)
    compare(bench, job, winner)


def main() -> None:
    options = parse_options(__doc__, GRIDS)
    with empty_compile_cache() as empty, open_bench(options.out) as bench:
        for_each(options.names, functools.partial(run, bench, empty))
