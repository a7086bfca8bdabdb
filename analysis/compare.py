"""Say what got faster or slower between two runs, and whether any of it is a regression."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sweep.base.errors import BadInput
from sweep.base.stats import Estimate, ratio_interval
from sweep.records.verdict import Entry

from .blocks import Cell, Table, interval, settings_of
from .insight import environment_table, is_data_bound
from .load import Run, load_runs
from .pairing import configuration_of, configurations, studies
from .terminal import print_table, say, warn

_MEMORY_DRIFT = 0.002
_FALSE_ALARMS = 0.05  # over all pairs together
_SAME = "not distinguishable"


@dataclass(frozen=True)
class Noise:
    """Relative standard deviations of throughput."""

    process: float  # between fresh processes; used only where there is a single one
    run: float  # what all of a run's processes share, so that repeats cannot show it


# On an H100, three processes in a row ranged over 0.3% where the GPU is the limit and 1.9% where
# the host is. Runs minutes apart ranged over 2% and 11%.
GPU_BOUND = Noise(process=0.003, run=0.007)
HOST_BOUND = Noise(process=0.012, run=0.04)
_CPU_PROCESS = 0.03
# One setting read 0.83 to 0.95 in `host_share` and ranged over 7%; those at 0.7 kept within 1%.
_NEAR_HOST_BOUND = 0.75


@dataclass(frozen=True)
class Change:
    ratio: Estimate  # new over old
    word: str
    is_regression: bool


def noise_of(entry: Entry) -> Noise:
    record = entry.record
    if not record.on_gpu:
        # How far CPUs drift depends on who shares them, and the spread of processes shows that.
        rates = entry.rates
        spread = statistics.stdev(rates) / statistics.fmean(rates) if len(rates) > 1 else 0
        return Noise(process=_CPU_PROCESS, run=max(GPU_BOUND.run, spread))
    # A training run has no such share, so the host may be its limit.
    share = max(1.0 if each.host_share is None else each.host_share for each in entry.attempts)
    return HOST_BOUND if share > _NEAR_HOST_BOUND or is_data_bound(record) else GPU_BOUND


def judge_speed(
    old: Sequence[float],
    new: Sequence[float],
    noises: tuple[Noise, Noise],
    *,
    threshold: float,
    pairs: int,
) -> Change:
    ratio = ratio_interval(
        new,
        old,
        alpha=_FALSE_ALARMS / pairs,
        drift=math.hypot(*(noise.run for noise in noises)) / math.sqrt(2),
        assumed_noise=max(noise.process for noise in noises),
    )
    word = _SAME if not ratio.excludes(1.0) else "faster" if ratio.value > 1 else "slower"
    return Change(ratio, word, word == "slower" and 1 - ratio.value > threshold)


def judge_memory(old: Entry, new: Entry, threshold: float, pairs: int) -> Change | None:
    sides = [[r.peak_bytes for r in entry.attempts if r.peak_bytes] for entry in (new, old)]
    kinds = {entry.record.memory and entry.record.memory.kind for entry in (new, old)}
    if not all(sides) or len(kinds) > 1:
        return None
    ratio = ratio_interval(
        *sides, alpha=_FALSE_ALARMS / pairs, drift=_MEMORY_DRIFT, assumed_noise=_MEMORY_DRIFT
    )
    word = _SAME if not ratio.excludes(1.0) else "more" if ratio.value > 1 else "less"
    return Change(ratio, word, word == "more" and ratio.value - 1 > threshold)


def _cell(change: Change | None) -> Cell:
    if change is None:
        return Cell("not comparable")
    ratio = change.ratio
    shifted = Estimate(ratio.value - 1, (ratio.low or 1) - 1, (ratio.high or 1) - 1)
    return Cell(f"{change.word}: {shifted.value:+.1%} ({interval(shifted, '{:+.1%}')})")


def judge(old: Entry, new: Entry, threshold: float, pairs: int) -> tuple[Change, Change | None]:
    """Throughput and memory of a configuration that ran on both sides."""
    unit = old.record.unit if old.record.unit == new.record.unit else "samples"
    before, after = ([r.per_second(unit) or 0 for r in entry.attempts] for entry in (old, new))
    noises = noise_of(old), noise_of(new)
    speed = judge_speed(before, after, noises, threshold=threshold, pairs=pairs)
    return speed, judge_memory(old, new, threshold, pairs)


def _row(old: Entry, new: Entry, threshold: float, pairs: int) -> tuple[list[Cell], bool]:
    if not (old.ok and new.ok):
        return [Cell(f"was {old.record.status}, is {new.record.status}"), Cell("")], old.ok
    changes = judge(old, new, threshold, pairs)
    return list(map(_cell, changes)), any(change and change.is_regression for change in changes)


def _judged(runs: list[Run]) -> dict[str, Entry]:
    """Screening trials are too short to judge by."""
    pairs = (pair for run in runs for pair in configurations(run).items())
    return {key: entry for key, entry in pairs if entry.record.role != "screen"}


def _winners(
    old: Run, new: Run, threshold: float, pairs: int
) -> Iterator[tuple[str, list[Cell], bool]]:
    """A row for two studies that chose differently. Memory under the cap is theirs to spend."""
    if old.best is None:
        return
    name = f"Winner: was {settings_of(old.best)}"
    if new.best is None:
        yield name, [Cell("now there is none"), Cell("")], True
    elif configuration_of(old, old.best) != configuration_of(new, new.best):
        speed, memory = judge(old.best, new.best, threshold, pairs)
        cells = [_cell(speed), _cell(memory)]
        yield f"{name}, is {settings_of(new.best)}", cells, speed.is_regression


def _limits(entries: list[Entry]) -> list[str]:
    """What the comparison could not have seen."""
    notes, trials = [], [entry for entry in entries if entry.record.role != "train"]
    if len(trials) < len(entries):
        notes.append(
            "Between training runs only large changes show; trials with repeats=5 show more."
        )
    if any(noise_of(entry) == HOST_BOUND for entry in trials):
        notes.append(
            "Where the host or the data is at or near the limit, runs drift so far that changes "
            "under about 11% cannot show, however many repeats there are."
        )
    if any(len(entry.attempts) < 2 and not entry.record.on_gpu for entry in trials):
        notes.append("With one process on a side, only large changes show; measure with repeats=5.")
    return notes


def compare_folders(old_folder: Path, new_folder: Path, threshold: float) -> bool:
    """Print the comparison. True if there is a regression."""
    sides = [load_runs([folder]) for folder in (old_folder, new_folder)]
    old, new = map(_judged, sides)
    runs = [run for side in sides for run in side]
    if not (shared := [key for key in old if key in new]):
        raise BadInput(
            f"{old_folder} and {new_folder} share no configuration; "
            "`sweep report` sets unlike runs side by side."
        )
    for message in (message for run in runs for message in run.damage):
        warn(message)
    before, after = map(studies, sides)
    paired = [(before[key], after[key]) for key in before if key in after]
    measured = [key for key in shared if old[key].ok and new[key].ok]
    count = len(measured) + len(paired)
    found = [(settings_of(new[key]), *_row(old[key], new[key], threshold, count)) for key in shared]
    found += [row for pair in paired for row in _winners(*pair, threshold, count)]
    rows = [[Cell(name), *cells, Cell("regression" * worse)] for name, cells, worse in found]
    regressions = sum(worse for *_, worse in found)
    print_table(Table(["Settings", "Throughput", "Peak memory", ""], rows))
    if (differences := environment_table(runs, differing_only=True)).rows:
        print_table(differences)
    for name, side in (("OLD", old), ("NEW", new)):
        if alone := len(side) - len(shared):
            say(f"Only in {name}, and so not compared: {alone} of its {len(side)} configurations.")
    for note in _limits([side[key] for side in (old, new) for key in measured]):
        say(note)
    say(f"{regressions or 'No'} regression{'s' * (regressions > 1)} beyond {threshold * 100:g}%.")
    return regressions > 0
