"""Say what got faster or slower between two runs, and whether any of it is a regression."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sweep.errors import BadInput
from sweep.stats import Estimate, ratio_interval
from sweep.verdict import Entry

from .blocks import Cell, Table, interval, settings_of
from .insight import environment_table, is_host_bound
from .load import load_runs
from .pairing import configurations
from .terminal import print_table, say, warn

# Relative standard deviations. Repeats cannot show what a whole run shares: on an H100, runs
# minutes apart ranged over 2% where the GPU is the limit, and over 11% where the host is.
_RUN_DRIFT, _HOST_BOUND_DRIFT = 0.007, 0.04
_SINGLE_PROCESS_NOISE = 0.03
_MEMORY_DRIFT = 0.002
_FALSE_ALARMS = 0.05  # over all pairs together
_SAME = "not distinguishable"


@dataclass(frozen=True)
class Change:
    ratio: Estimate  # new over old
    word: str
    is_regression: bool


def judge_speed(
    old: Sequence[float], new: Sequence[float], *, threshold: float, pairs: int, host_bound: bool
) -> Change:
    ratio = ratio_interval(
        new,
        old,
        # Each side of the interval may err by half of alpha, and only one raises an alarm.
        alpha=_FALSE_ALARMS / max(1, pairs / 1.5),
        drift=_HOST_BOUND_DRIFT if host_bound else _RUN_DRIFT,
        assumed_noise=_SINGLE_PROCESS_NOISE,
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


def _row(old: Entry, new: Entry, threshold: float, pairs: int) -> tuple[list[Cell], bool]:
    if not (old.ok and new.ok):
        return [Cell(f"was {old.record.status}, is {new.record.status}"), Cell("")], old.ok
    unit = old.record.unit if old.record.unit == new.record.unit else "samples"
    speed = judge_speed(
        *([record.per_second(unit) or 0 for record in entry.attempts] for entry in (old, new)),
        threshold=threshold,
        pairs=pairs,
        host_bound=is_host_bound(old.record) and is_host_bound(new.record),
    )
    memory = judge_memory(old, new, threshold, pairs)
    return [_cell(speed), _cell(memory)], speed.is_regression or bool(
        memory and memory.is_regression
    )


def compare_folders(old_folder: Path, new_folder: Path, threshold: float) -> bool:
    """Print the comparison. True if there is a regression."""
    sides = [load_runs([folder]) for folder in (old_folder, new_folder)]
    old, new = ({k: e for run in runs for k, e in configurations(run).items()} for runs in sides)
    runs = [run for side in sides for run in side]
    if not (shared := [key for key in old if key in new]):
        raise BadInput(
            f"{old_folder} and {new_folder} share no configuration; "
            "`sweep report` sets unlike runs side by side."
        )
    for message in (message for run in runs for message in run.damage):
        warn(message)
    rows, regressions = [], 0
    for key in shared:
        cells, regressed = _row(old[key], new[key], threshold, len(shared))
        rows.append([Cell(settings_of(new[key])), *cells, Cell("regression" * regressed)])
        regressions += regressed
    print_table(Table(["Settings", "Throughput", "Peak memory", ""], rows))
    if (differences := environment_table(runs, differing_only=True)).rows:
        print_table(differences)
    for name, side in (("OLD", old), ("NEW", new)):
        if alone := len(side) - len(shared):
            say(f"Only in {name}, and so not compared: {alone} of its {len(side)} configurations.")
    if any(len(side[key].attempts) < 2 for side in (old, new) for key in shared if side[key].ok):
        say("With one process on a side, only large changes show; measure with repeats=5.")
    say(f"{regressions or 'No'} regression{'s' * (regressions > 1)} beyond {threshold * 100:g}%.")
    return regressions > 0
