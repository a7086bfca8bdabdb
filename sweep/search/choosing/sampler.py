"""What chooses a study's screening trials: our cost model, one of Optuna's samplers, or a grid."""

import itertools
from collections.abc import Collection, Iterator

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from sweep.job.space import History, Point, Space
from sweep.search.choosing.proposals import propose

_DRAWS = 64  # after this many points that were tried before, a sampler counts as stuck
_RANDOM_STARTS = 5  # TPE's own ten would be most of a study


def upcoming(
    sampler: str, space: Space, history: History, compiled: Collection[Point], seed: int
) -> list[Point]:
    """The next points, or none if the search is over. They follow from the history alone."""
    if sampler == "model":
        return propose(space, history, compiled)
    points: Iterator[Point] = _every_point(space)
    if sampler != "grid":
        points = itertools.chain(_drawn(sampler, space, history, seed), points)
    untried = (point for point in points if point not in history and space.allows(point))
    return list(itertools.islice(untried, 1))


def _every_point(space: Space) -> Iterator[Point]:
    for labels in itertools.product(*space.choices.values()):
        for size in space.sizes:
            yield Point(size, tuple(zip(space.choices, labels, strict=True)))


def _drawn(name: str, space: Space, history: History, seed: int) -> Iterator[Point]:
    """A size is drawn by its place among the sizes, so that TPE knows which are neighbours."""
    seed = (seed + len(history)) % 2**32
    distributions: dict[str, BaseDistribution] = {
        "": IntDistribution(0, len(space.sizes) - 1),
        **{key: CategoricalDistribution(list(labels)) for key, labels in space.choices.items()},
    }
    samplers = [
        optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_STARTS),
        optuna.samplers.RandomSampler(seed=seed),
    ]
    for sampler in samplers if name == "tpe" else samplers[1:]:
        study = optuna.create_study(sampler=sampler, direction="maximize")
        for point, seen in history.items():
            # TPE takes a pruned trial for a bad one, and would learn nothing from a failed one.
            study.add_trial(
                optuna.trial.create_trial(
                    params={"": space.sizes.index(point.size), **dict(point.variant)},
                    distributions=distributions,
                    value=seen.rate if seen.ok else None,
                    state=TrialState.COMPLETE if seen.ok else TrialState.PRUNED,
                )
            )
        for _ in range(_DRAWS):
            trial = study.ask(distributions)
            variant = tuple((key, trial.params[key]) for key in space.choices)
            yield Point(space.sizes[trial.params[""]], variant)
