"""Optuna asks a sampler for each screening trial: ours, which has the cost model, or another."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from sweep.job.space import History, Point, Space
from sweep.search.choosing.proposals import propose

_DRAWS = 64  # after this many points that were tried before, a sampler counts as stuck
_RANDOM_STARTS = 5  # TPE's own ten would be most of a study
_SIZE = ""  # the parameter for a size's place among the sizes, by which TPE knows its neighbours


class _NothingLeft(Exception):
    """A sampler has no more points to offer."""


class _PointSampler(BaseSampler):
    """It offers the points that `choose` gives for the study's finished trials, in turn."""

    def __init__(self, space: Space, choose: Callable[[History], Iterable[Point]]) -> None:
        self._space, self._choose = space, choose
        self._points: Iterator[Point] | None = None

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, BaseDistribution]:
        return _distributions(self._space)

    def sample_relative(self, study: Any, trial: Any, search_space: Any) -> dict[str, Any]:
        if self._points is None:
            seen = (each for each in study.get_trials(deepcopy=False) if each.user_attrs)
            history = {_point_of(self._space, each): each.user_attrs["seen"] for each in seen}
            self._points = iter(self._choose(history))
        if (point := next(self._points, None)) is None:
            raise _NothingLeft
        return _parameters_of(self._space, point)

    def sample_independent(self, study: Any, trial: Any, name: str, distribution: Any) -> Any:
        raise AssertionError(f"{name} is not in the space that was sampled as a whole.")


def upcoming(
    name: str, space: Space, history: History, compiled: Collection[Point], seed: int
) -> list[Point]:
    """The next points, or none if the search is over. They follow from the history alone."""
    seed = (seed + len(history)) % 2**32
    grid = _PointSampler(
        space, lambda seen: (p for p in _every_point(space) if p not in seen and space.allows(p))
    )
    by_name: dict[str, list[BaseSampler]] = {  # each takes over once the one before it is stuck
        "model": [_PointSampler(space, lambda seen: propose(space, seen, compiled))],
        "tpe": [TPESampler(seed=seed, n_startup_trials=_RANDOM_STARTS), RandomSampler(seed), grid],
        "random": [RandomSampler(seed), grid],
        "grid": [grid],
    }
    points = (point for sampler in by_name[name] for point in _asked(sampler, space, history))
    untried = (point for point in points if point not in history and space.allows(point))
    return list(itertools.islice(untried, None if name == "model" else 1))


def _asked(sampler: BaseSampler, space: Space, history: History) -> Iterator[Point]:
    study, distributions = (
        optuna.create_study(sampler=sampler, direction="maximize"),
        _distributions(space),
    )
    for point, seen in history.items():
        # TPE takes a pruned trial for a bad one, and would learn nothing from a failed one.
        study.add_trial(
            optuna.trial.create_trial(
                params=_parameters_of(space, point),
                distributions=distributions,
                value=seen.rate if seen.ok else None,
                state=TrialState.COMPLETE if seen.ok else TrialState.PRUNED,
                user_attrs={"seen": seen},
            )
        )
    with contextlib.suppress(_NothingLeft):
        for _ in range(_DRAWS):
            yield _point_of(space, study.ask(distributions))


def _distributions(space: Space) -> dict[str, BaseDistribution]:
    choices = {key: CategoricalDistribution(list(labels)) for key, labels in space.choices.items()}
    return {_SIZE: IntDistribution(0, len(space.sizes) - 1), **choices}


def _parameters_of(space: Space, point: Point) -> dict[str, Any]:
    return {_SIZE: space.sizes.index(point.size), **dict(point.variant)}


def _point_of(space: Space, trial: optuna.Trial | FrozenTrial) -> Point:
    variant = tuple((key, trial.params[key]) for key in space.choices)
    return Point(space.sizes[trial.params[_SIZE]], variant)


def _every_point(space: Space) -> Iterator[Point]:
    for labels in itertools.product(*space.choices.values()):
        for size in space.sizes:
            yield Point(size, tuple(zip(space.choices, labels, strict=True)))
