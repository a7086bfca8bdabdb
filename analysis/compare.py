"""Say what got faster or slower between two runs, and whether any of it is a regression."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sweep.base.errors import BadInput
from sweep.base.stats import Estimate, ratio_interval
from sweep.records.verdict import Entry

from .blocks import Cell, Table, counted, interval, settings_of
from .findings.insight import environment_table
from .findings.pairing import configuration_of, configurations, studies
from .load import Run, load_runs
from .terminal import print_table, say, warn

_MEMORY_DRIFT = 0.002  # Peak memory repeats almost exactly, so it is allowed this little noise.
_FALSE_ALARMS = 0.05  # Equal runs raise an alarm at most this often, over all their pairs together.
_SAME = "not distinguishable"


@dataclass(frozen=True)
class Noise:
    """Throughput varies by these standard deviations, as shares of its mean."""

    process: float  # Attempts differ by this much. It is assumed where a trial has only one.
    run: float  # All of a run's attempts are off by this much together, so repeats cannot show it.


# On an H100, three processes in a row ranged over 0.3% where the GPU is the limit and 1.9% where
# the host is. Runs minutes apart ranged over 2% and 11%.
GPU_BOUND = Noise(process=0.003, run=0.007)
HOST_BOUND = Noise(process=0.012, run=0.04)
_CPU_PROCESS = 0.03  # Attempts on a CPU differ more than on a GPU, since other work shares it.
# Above this `host_share`, a trial drifts as if the host were its limit. One with a share of 0.83
# to 0.95 ranged over 7% in throughput, while those at 0.7 kept within 1%.
_NEAR_HOST_BOUND = 0.75


@dataclass(frozen=True)
class Change:
    ratio: Estimate  # The new figure is divided by the old one.
    word: str
    is_regression: bool


@dataclass(frozen=True)
class _Row:
    name: str
    throughput: str
    memory: str
    is_regression: bool

    def cells(self) -> list[Cell]:
        verdict = "regression" if self.is_regression else ""
        return [Cell(self.name), Cell(self.throughput), Cell(self.memory), Cell(verdict)]


def noise_of(entry: Entry) -> Noise:
    record = entry.record
    if not record.on_gpu:
        # How far CPUs drift depends on who shares them, and the spread of processes shows that.
        rates = entry.rates
        spread = statistics.stdev(rates) / statistics.fmean(rates) if len(rates) > 1 else 0
        return Noise(process=_CPU_PROCESS, run=max(GPU_BOUND.run, spread))
    # A training run does not measure `host_share`, so the host may be its limit.
    share = max(1.0 if each.host_share is None else each.host_share for each in entry.attempts)
    return HOST_BOUND if share > _NEAR_HOST_BOUND or record.is_data_bound else GPU_BOUND


def _word(ratio: Estimate, *, above: str, below: str) -> str:
    if not ratio.excludes(1.0):
        return _SAME
    return above if ratio.value > 1 else below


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
    word = _word(ratio, above="faster", below="slower")
    return Change(ratio, word, word == "slower" and 1 - ratio.value > threshold)


def judge_memory(old: Entry, new: Entry, threshold: float, pairs: int) -> Change | None:
    sides = [[r.peak_bytes for r in entry.attempts if r.peak_bytes] for entry in (new, old)]
    kinds = {entry.record.memory and entry.record.memory.kind for entry in (new, old)}
    if not all(sides) or len(kinds) > 1:
        return None
    ratio = ratio_interval(
        *sides, alpha=_FALSE_ALARMS / pairs, drift=_MEMORY_DRIFT, assumed_noise=_MEMORY_DRIFT
    )
    word = _word(ratio, above="more", below="less")
    return Change(ratio, word, word == "more" and ratio.value - 1 > threshold)


def _describe(change: Change | None) -> str:
    if change is None:
        return "not comparable"
    ratio = change.ratio
    shifted = Estimate(ratio.value - 1, (ratio.low or 1) - 1, (ratio.high or 1) - 1)
    return f"{change.word}: {shifted.value:+z.1%} ({interval(shifted, '{:+z.1%}')})"


def judge(old: Entry, new: Entry, threshold: float, pairs: int) -> tuple[Change, Change | None]:
    """Judge the throughput and the memory of a configuration that ran on both sides."""
    unit = old.record.unit if old.record.unit == new.record.unit else "samples"
    before, after = ([r.per_second(unit) or 0 for r in entry.attempts] for entry in (old, new))
    noises = noise_of(old), noise_of(new)
    speed = judge_speed(before, after, noises, threshold=threshold, pairs=pairs)
    return speed, judge_memory(old, new, threshold, pairs)


def _row(old: Entry, new: Entry, threshold: float, pairs: int) -> _Row:
    name = settings_of(new)
    if not (old.ok and new.ok):
        statuses = f"was {old.record.status}, is {new.record.status}"
        return _Row(name, statuses, "", is_regression=old.ok)
    speed, memory = judge(old, new, threshold, pairs)
    is_regression = speed.is_regression or (memory is not None and memory.is_regression)
    return _Row(name, _describe(speed), _describe(memory), is_regression)


def _judged(runs: list[Run]) -> dict[str, Entry]:
    """Collect the entries by configuration, without screening trials, which are too short."""
    pairs = (pair for run in runs for pair in configurations(run).items())
    return {key: entry for key, entry in pairs if entry.record.role != "screen"}


def _winners_row(old: Run, new: Run, threshold: float, pairs: int) -> _Row | None:
    """Compare the winners of two studies, if they differ.

    More memory is no regression here, since a study may spend all that is under its cap.
    """
    if old.best is None:
        return None
    name = f"Winner: was {settings_of(old.best)}"
    if new.best is None:
        return _Row(name, "now there is none", "", is_regression=True)
    if configuration_of(old, old.best) == configuration_of(new, new.best):
        return None
    speed, memory = judge(old.best, new.best, threshold, pairs)
    name += f", is {settings_of(new.best)}"
    return _Row(name, _describe(speed), _describe(memory), speed.is_regression)


def _limits(entries: list[Entry]) -> list[str]:
    """Say which changes the comparison could not have seen."""
    notes = []
    trials = [entry for entry in entries if entry.record.role != "train"]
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
    """Print the comparison, and return whether there is a regression."""
    sides = [load_runs([folder]) for folder in (old_folder, new_folder)]
    old, new = map(_judged, sides)
    runs = [run for side in sides for run in side]
    if not (shared := [key for key in old if key in new]):
        raise BadInput(
            f"{old_folder} and {new_folder} share no configuration; "
            "`sweep report` sets unlike runs side by side."
        )
    for run in runs:
        for message in run.damage:
            warn(message)
    before, after = map(studies, sides)
    paired = [(before[key], after[key]) for key in before if key in after]
    measured = [key for key in shared if old[key].ok and new[key].ok]
    count = len(measured) + len(paired)
    rows = [_row(old[key], new[key], threshold, count) for key in shared]
    for old_study, new_study in paired:
        if row := _winners_row(old_study, new_study, threshold, count):
            rows.append(row)
    print_table(Table(["Settings", "Throughput", "Peak memory", ""], [row.cells() for row in rows]))
    if (differences := environment_table(runs, differing_only=True)).rows:
        print_table(differences)
    for name, side in (("OLD", old), ("NEW", new)):
        if alone := len(side) - len(shared):
            say(f"Only in {name}, and so not compared: {alone} of its {len(side)} configurations.")
    for note in _limits([side[key] for side in (old, new) for key in measured]):
        say(note)
    regressions = sum(row.is_regression for row in rows)
    tally = counted(regressions, "regression") if regressions else "No regression"
    say(f"{tally} beyond {threshold * 100:g}%.")
    return regressions > 0
