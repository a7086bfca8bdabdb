"""The cost model's search as an Optuna sampler, and the study that it draws for."""

import dataclasses
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from sweep.search.proposals import propose
from sweep.search.space import History, Point, Seen, Space


class CostModelSampler(optuna.samplers.BaseSampler):
    """Draws the most promising point that is not running. It never repeats one."""

    def __init__(self, space: Space, size_key: str) -> None:
        self.space, self._size_key = space, size_key
        self.compiled: set[Point] = set()
        # The latest proposals, and the length of the history that they follow from.
        self._proposed: tuple[int, list[Point]] = -1, []
        self.distributions: dict[str, BaseDistribution] = {
            size_key: CategoricalDistribution(space.sizes),
            **{key: CategoricalDistribution(list(labels)) for key, labels in space.choices.items()},
        }

    def params(self, point: Point) -> dict[str, Any]:
        return {self._size_key: point.size, **dict(point.variant)}

    def point(self, params: dict[str, Any]) -> Point:
        variant = tuple((key, params[key]) for key in self.space.choices)
        return Point(params[self._size_key], variant)

    def history(self, study: optuna.Study) -> History:
        return {
            self.point(trial.params): Seen(**trial.user_attrs["seen"])
            for trial in study.get_trials(deepcopy=False)
            if "seen" in trial.user_attrs
        }

    def upcoming(self, study: optuna.Study) -> list[Point]:
        running = [trial.params for trial in study.get_trials(False, [TrialState.RUNNING])]
        if len(history := self.history(study)) != self._proposed[0]:
            self._proposed = len(history), propose(self.space, history, self.compiled)
        return [point for point in self._proposed[1] if self.params(point) not in running]

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self.params(self.upcoming(study)[0])

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, name: str, distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{name} is not in the search space")


def tell_screened(study: optuna.Study, trial: optuna.Trial, seen: Seen) -> None:
    """Only confirmed trials are complete, so that Optuna's best trial is never just a lucky one."""
    trial.set_user_attr("seen", dataclasses.asdict(seen))
    if seen.ok:
        trial.report(seen.rate, 0)
    study.tell(trial, state=TrialState.PRUNED)


def ask_for(study: optuna.Study, sampler: CostModelSampler, point: Point) -> optuna.Trial:
    study.enqueue_trial(sampler.params(point))
    return study.ask(sampler.distributions)
