"""Measure the finalists at their real accumulation, interleaved, in fresh processes."""

import functools
import time
from collections.abc import Iterator
from typing import NamedTuple

from sweep.config.overrides import Setting
from sweep.config.request import Trial
from sweep.records.record import Record, Role
from sweep.records.verdict import SMALL_BATCH_TOLERANCE, TIE, Entry
from sweep.runs.coordinator import Attempt
from sweep.search.cost_model import CostModel
from sweep.search.larger_cap import larger_cap
from sweep.search.ledger import Ledger
from sweep.search.same_maths import winner_keeps_the_maths
from sweep.search.script_plan import ScriptPlan
from sweep.search.space import History, Point, Space

CONFIRM_SECONDS = 2.0  # twice a screening trial's, since this figure is the promise
# A finalist needs this share of the best screened rate. A CPU's rates are noisier.
_GPU_CONTENDING, _CPU_CONTENDING = 0.975, 0.9
_MOST_WAVES = 3  # if three sets of finalists fail, the cause is not in the settings


class _Candidate(NamedTuple):
    rate: float
    point: Point
    accumulation: int | None


class _Runner(NamedTuple):
    role: Role
    point: Point
    trial: Trial


class Confirmation:
    def __init__(
        self, ledger: Ledger, space: Space, history: History, screened: dict[Point, Record]
    ) -> None:
        self._ledger, self._plan = ledger, ledger.plan
        self._space, self._history, self._screened = space, history, screened
        model = CostModel(space, history)
        self._larger_cap = functools.cache(functools.partial(larger_cap, space, history, model))
        self._repeats = self._plan.start.spec.repeats or self._plan.tune.repeats

    def run(self) -> None:
        """If no finalist holds up, the next best get their turn."""
        plan, waiting = self._plan, self._candidates()
        for record in [record for record in self._ledger.records if record.role == "confirm"]:
            self._ledger.revise(record, self._larger_cap(plan.point_of(record)))
        start = _Runner("baseline", plan.start_point, plan.baseline())
        finalists: list[_Runner] = []
        for _ in range(_MOST_WAVES):
            floor = waiting[0].rate * (_GPU_CONTENDING if self._space.on_gpu else _CPU_CONTENDING)
            count = min(plan.tune.finalists, sum(each.rate >= floor for each in waiting))
            wave = [self._finalist(each.point, each.accumulation) for each in waiting[:count]]
            finalists, waiting = finalists + wave, waiting[count:]
            starts_too = any(each.trial.varied == start.trial.varied for each in finalists)
            self._interleave(wave if starts_too else [*wave, start])
            entries = [entry for each in wave if (entry := self._entry(each))]
            if not (waiting and entries) or any(each.is_sound or each.leaks for each in entries):
                break
        baseline = self._entry(start)
        best = max((entry.rate.value for entry in entries if entry.is_sound), default=None)
        if best and baseline and not starts_too and baseline.rate.value > best * (1 + TIE):
            # The start beats every finalist, so its screening was unlucky. Confirm it too.
            self._interleave([self._finalist(start.point, start.trial.spec.accumulation)])
        if isinstance(plan, ScriptPlan) and not winner_keeps_the_maths(self._ledger, plan):
            self._interleave([self._finalist(start.point, None)])

    def _entry(self, runner: _Runner) -> Entry | None:
        return self._ledger.entry(runner.role, runner.trial)

    def _finalist(self, point: Point, accumulation: int | None) -> _Runner:
        plan = self._plan
        longer = [] if plan.gives("measure") else [Setting.of("measure.seconds", CONFIRM_SECONDS)]
        return _Runner("confirm", point, plan.trial(point, accumulation, *longer))

    def _candidates(self) -> list[_Candidate]:
        ranked = sorted(
            (
                _Candidate(seen.rate, point, self._plan.accumulation(point.size, point.variant))
                for point, seen in self._history.items()
                if seen.ok
            ),
            key=lambda each: -each.rate,
        )
        if not self._plan.open_batch:
            return ranked
        best, enough = ranked[0].rate, []
        for rate, point, most in ranked:
            if rate >= best * (1 - SMALL_BATCH_TOLERANCE):
                floor, record = min(rate, best * (1 - SMALL_BATCH_TOLERANCE)), self._screened[point]
                counts = range(1, (most or 1) + 1)
                count = next(count for count in counts if record.rate_at(count) >= floor)
                enough.append(_Candidate(best, point, count))
        start = self._ledger.entry("baseline", self._plan.baseline())
        if (
            start
            and start.is_sound
            and start.attempts[0].rate >= best * (1 - SMALL_BATCH_TOLERANCE)
        ):
            enough = list(dict.fromkeys([_Candidate(best, self._plan.start_point, 1), *enough]))
        enough.sort(key=lambda each: each.point.size * (each.accumulation or 1))
        return enough + [each for each in ranked if each.rate < best * (1 - SMALL_BATCH_TOLERANCE)]

    def _interleave(self, runners: list[_Runner]) -> None:
        def attempts_left(runner: _Runner) -> int:
            if (entry := self._entry(runner)) is None:
                return self._repeats
            if not (entry.is_sound or entry.leaks):  # a leak is repeated, to be sure of it
                return 0
            return max(0, self._repeats - len(entry.attempts))

        def due(repeat: int) -> Iterator[Attempt]:
            for runner in runners:
                if attempts_left(runner) < self._repeats - repeat:
                    continue
                entry = self._entry(runner)
                if self._has_time_for(entry, is_leader=runner is runners[0]):
                    larger = self._larger_cap(runner.point) if runner.role == "confirm" else None
                    yield self._ledger.attempt(*runner, larger)

        self._ledger.run.progress.expect(sum(map(attempts_left, runners)))
        for repeat in range(self._repeats):
            self._ledger.measure(due(repeat))

    def _has_time_for(self, entry: Entry | None, is_leader: bool) -> bool:
        if (deadline := self._ledger.deadline) is None:
            return True
        walls = [each.wall_seconds for each in self._ledger.records if each.role == "confirm"]
        seconds = entry.attempts[-1].wall_seconds if entry else max(walls, default=0)
        # The others must leave time for the leader's next attempt.
        return time.monotonic() + seconds * (1 if is_leader else 2) < deadline
