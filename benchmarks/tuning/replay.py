"""Replay the search on the recorded grids and on made-up spaces. It needs no GPU.

python -m benchmarks replay
"""

import statistics
from collections.abc import Callable
from functools import partial

import optuna

from benchmarks.harness import print_row
from sweep.job.space import Point
from tests.landscapes import Landscape, recorded, search, synthetic, tpe, with_a_loader

_REPLAYS, _MOST_TRIALS = 40, 60


def loss(landscape: Landscape, winner: Point | None) -> float:
    return float(1 - landscape.truth[winner].rate / landscape.best) if winner else 1.0


def trials_needed(landscape: Landscape, winner: Callable[[int, int], Point | None]) -> int | None:
    """The fewest trials after which 95% of replays are within 2% of the best."""
    for trials in range(1, _MOST_TRIALS):
        losses = [loss(landscape, winner(seed, trials)) for seed in range(_REPLAYS)]
        if sum(each <= 0.02 for each in losses) >= 0.95 * _REPLAYS:
            return trials
    return None


def replay(job: str) -> None:
    grid = recorded(job)
    searches = [search(grid, seed) for seed in range(_REPLAYS)]
    print_row(
        job,
        sum(loss(grid, winner) <= 0.02 for winner, _ in searches),
        statistics.median(len(screened) for _, screened in searches),
        trials_needed(grid, lambda seed, trials: search(grid, seed, trials)[0]),
        trials_needed(grid, lambda seed, trials: tpe(grid, seed, trials)),
    )


def made_up(name: str, landscape_of: Callable[[int], Landscape]) -> None:
    losses, trials = [], []
    for seed in range(200):
        winner, screened = search(landscape := landscape_of(seed), seed)
        losses.append(loss(landscape, winner))
        trials.append(len(screened))
    misses = [f"{each:.0%}" for each in sorted(losses) if each > 0.02]
    print_row(name, len(losses) - len(misses), f"{statistics.mean(trials):.1f}", " ".join(misses))


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    print_row("Grid", "Replays within 2%", "Trials in a whole search", "Needed", "Needed by TPE")
    for job in "ABCHI":
        replay(job)
    print_row("Made-up spaces", "Within 2%, of 200", "Trials on average", "The others lost")
    made_up("Cliffs and failures", synthetic)
    made_up("A loader, on a GPU", partial(with_a_loader, on_gpu=True))
    made_up("A loader, on a CPU", partial(with_a_loader, on_gpu=False))
