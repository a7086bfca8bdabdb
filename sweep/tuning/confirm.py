"""Measure the finalists at their real accumulation, interleaved, in fresh processes."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from sweep.config.overrides import Setting
from sweep.config.request import Trial
from sweep.coordinator import Attempt
from sweep.records import Record, Role
from sweep.tuning.ledger import Ledger
from sweep.tuning.model import CostModel
from sweep.tuning.observe import projected_rate
from sweep.tuning.space import History, Point, Space
from sweep.verdict import SMALL_BATCH_TOLERANCE, TIE, Entry

CONFIRM_SECONDS = 2.0
_CONTENDING = {True: 0.975, False: 0.9}  # of the best screened rate: on a GPU, and on a noisier CPU
_MOST_WAVES = 3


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
        self._model = CostModel(space, history)
        self._repeats = self._plan.start.spec.repeats or self._plan.tune.repeats

    def run(self) -> list[tuple[Point, Entry]]:
        """If no finalist holds up, the next best get their turn."""
        plan, waiting = self._plan, self._candidates()
        start = _Runner("baseline", plan.start_point, plan.trial(plan.start_point, None))
        finalists: list[_Runner] = []
        for _ in range(_MOST_WAVES):
            floor = waiting[0].rate * _CONTENDING[self._space.on_gpu]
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
            finalists.append(self._finalist(start.point, start.trial.spec.accumulation))
            self._interleave(finalists[-1:])  # its one screening trial was unlucky
        return [(each.point, entry) for each in finalists if (entry := self._entry(each))]

    def _entry(self, runner: _Runner) -> Entry | None:
        return self._ledger.entry(runner.role, runner.trial)

    def _finalist(self, point: Point, accumulation: int | None) -> _Runner:
        plan = self._plan
        longer = [] if plan.gives("measure") else [Setting.of("measure.seconds", CONFIRM_SECONDS)]
        return _Runner("confirm", point, plan.trial(point, accumulation, *longer))

    def _candidates(self) -> list[_Candidate]:
        ranked = sorted(
            (
                _Candidate(seen.rate, point, self._plan.accumulation(point.size))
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
                count = next(count for count in counts if projected_rate(record, count) >= floor)
                enough.append(_Candidate(best, point, count))
        start = self._ledger.entry("baseline", self._plan.trial(self._plan.start_point, None))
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
            return max(0, self._repeats - len(entry.attempts)) * (entry.is_sound or entry.leaks)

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

    def _larger_cap(self, point: Point) -> dict[str, float]:
        """The model's guess at the next size up, if the cap is what rules it out."""
        model, above = self._model, [size for size in self._space.sizes if size > point.size]
        sizes_seen = {each.size for each, seen in self._history.items() if seen.ok}
        if not above or len(sizes_seen) < 2:
            return {}
        larger = point.but(above[0])
        if (memory := model.peak_bytes(larger)) <= model.cap_bytes:
            return {}
        low, high = model.gain(point, larger)
        # Beyond the measured sizes the model is too sure of its curve, so the range also covers
        # a straight line through the last two times for a micro-batch.
        times = {
            each.size: each.size / seen.rate
            for each, seen in self._history.items()
            if seen.ok and each.variant == point.variant
        }
        below = max((size for size in times if size < point.size), default=None)
        if below and point.size in times:
            slope = max(0.0, (times[point.size] - times[below]) / (point.size - below))
            slowdown = 1 + slope * (larger.size - point.size) / times[point.size]
            straight = larger.size / point.size / slowdown
            low, high = min(low, straight), max(high, straight)
        return {"size": larger.size, "bytes": memory, "gain": low, "gain_high": high}
