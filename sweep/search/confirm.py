"""Measure the leader at its real accumulation in fresh processes, and rivals that may beat it."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from sweep.config.overrides import Setting
from sweep.config.request import Trial
from sweep.job.space import History, Point, Space
from sweep.records.record import HOST_BOUND, Record
from sweep.records.verdict import (
    FEWEST_TO_WIN,
    SMALL_BATCH_TOLERANCE,
    TIE,
    Entry,
    Standing,
    best_finalist,
    entries_of,
    preferred,
)
from sweep.search.checking.checks import Checks
from sweep.search.choosing.cost_model import CostModel
from sweep.search.choosing.larger_cap import larger_cap
from sweep.search.ledger import Ledger

CONFIRM_SECONDS = 2.0  # twice a screening trial's, since this figure is the promise
# Steps of this length are timed for twice as long, so that a stall in every twentieth is seen.
# Shorter ones reach that count anyway, and longer ones would cost too much.
_CHEAP_STEP_SECONDS = (0.05, 0.2)
_LONG_STEP_SECONDS = 0.5  # such steps need no third block, unless to fill the least timed time
# The second step still reserves some memory, and CUDA graphs take three micro-batches to record.
_WARMING_SECONDS, _WARMING_MICRO_BATCHES = 1.5, 4
# How far a rate may be too low. Where a GPU is the limit, that holds only for a screening trial:
# confirmations agree within about 0.1%.
_DEVICE_DOUBT, _HOST_DOUBT = 0.004, 0.04
_START_DISAGREES = 1.05  # the start gets more than two attempts if those differ by this factor
_FAR_BEHIND = 1.5  # unless the leader is faster than it by this one
_LONG_TIMING_SECONDS = 5.0  # then one attempt will do, if it was timed for so long
_FALLS_SHORT = 1.1  # beyond what one process differs from another by
_REPEATS_KEYS = ("repeats", "tune.repeats")
# The check's two processes time nothing, and take about as long as one that does.
CHECK_ATTEMPTS = 1
_MOST_WAVES = 3  # if three sets of finalists fail, the cause is not in the settings


class _Candidate(NamedTuple):
    rate: float  # as screened
    point: Point
    accumulation: int | None


def may_beat(rival: Standing, leader: Standing, *, confirmations: int, is_steady: bool) -> bool:
    """Whether the rival may prove more than 1% faster, or as fast and simpler."""
    doubt = _HOST_DOUBT / math.sqrt(confirmations + 1)
    if is_steady:
        doubt = 0 if confirmations else _DEVICE_DOUBT
    hoped = rival._replace(rate=rival.rate * (1 + max(doubt, rival.error)))
    matters = hoped.rate > leader.rate * (1 + TIE) or hoped.changes < leader.changes
    return matters and preferred({"leader": leader, "rival": hoped}) == "rival"


def is_settled(entry: Entry) -> bool:
    """Whether more attempts would add nothing: a GPU is the limit, and the rate is known to 1%."""
    is_steady = all(
        each.on_gpu and (each.host_share or 1) < HOST_BOUND and not each.is_data_bound
        for each in entry.attempts
    )
    is_known = (entry.rate.low or 0) >= entry.rate.value * (1 - TIE)
    return entry.is_sound and not entry.creeps and is_steady and is_known


def attempts_for_the_start(start: Entry, best_rate: float, most: int) -> int:
    rates = [record.rate for record in start.attempts]
    is_close = max(rates) * _FAR_BEHIND > best_rate
    if start.leaks or (is_close and max(rates) > min(rates) * _START_DISAGREES):
        return most
    return min(most, 2 if is_close or start.attempts[0].seconds < _LONG_TIMING_SECONDS else 1)


def _for_long_steps(seconds: float, accumulation: int | None) -> list[Setting]:
    """Fewer steps. A long first step of many micro-batches is a warm-up by itself."""
    settings = [Setting.of("measure.blocks", 2)] if seconds >= _LONG_STEP_SECONDS else []
    if seconds >= _WARMING_SECONDS and (accumulation or 1) >= _WARMING_MICRO_BATCHES:
        settings.append(Setting.of("measure.warmup_steps", 0))
    return settings


class Confirmation:
    def __init__(
        self,
        ledger: Ledger,
        space: Space,
        history: History,
        screened: dict[Point, Record],
        screening_trial: Callable[[Point], Trial],
        screen: Callable[[Point], None],
    ) -> None:
        self._screening_trial, self._screen = screening_trial, screen
        self._ledger, self._plan = ledger, ledger.plan
        self._space, self._history, self._screened = space, history, screened
        model = CostModel(space, history)
        self._larger_cap = functools.cache(functools.partial(larger_cap, space, history, model))
        self._trial = functools.cache(self._trial_of)
        self._repeats = self._plan.start.spec.repeats or self._plan.tune.repeats
        self._are_repeats_given = any(map(self._plan.gives, _REPEATS_KEYS))
        self._start = self._plan.baseline()
        self._of_the_start: list[_Candidate] = []  # empty if the start cannot be recommended

    def run(self, checks: Checks) -> None:
        """Confirm finalists until one passes its checks. Stop if the batch size gets fixed."""
        plan, ledger, candidates = self._plan, self._ledger, self._candidates()
        self._of_the_start = [c for c in candidates if self._entry(None) and self._is_the_start(c)]
        for record in [record for record in ledger.records if record.role == "confirm"]:
            if (point := plan.point_of(record)).size in self._space.sizes:
                ledger.note(record, cut_short=ledger.cut_short, larger_cap=self._larger_cap(point))
        if ledger.shares_processes and not any(map(self._entry, candidates)):
            candidates = self._settle_close_ones(candidates)
            leader = preferred({each: self._standing(each) for each in candidates})
            if plan.may_hold_batch and self._has_time_for(None, is_leader=False):
                checks.check_split_before_confirming(self._screened[leader.point])
        while plan.sizes == self._space.sizes:
            if due := self._due(candidates):
                if not any(record.finished for record in self._measure(due)):
                    return
            elif (best := best_finalist(entries_of(ledger.records))) is None:
                if candidates == self._of_the_start or not self._is_the_start_ahead(candidates):
                    return
                candidates = self._of_the_start
            elif best.is_checked or (ledger.is_late and not self._is_untouched(best)):
                return
            elif (suspects := checks.suspects_in(best)) is not None:
                candidates = self._without(suspects, plan.point_of(best.record), candidates)

    def _without(
        self, suspects: set[tuple[str, str]], failed: Point, candidates: list[_Candidate]
    ) -> list[_Candidate]:
        """If one setting is known to be at fault, the failed point's others get a trial too."""
        start = self._space.start.variant
        rest = failed.but(None, **{key: dict(start)[key] for key, _ in suspects})
        if rest not in self._history and self._space.allows(rest):
            self._screen(rest)
            candidates = [*(c for c in self._candidates() if c.point == rest), *candidates]
        suspects = (suspects or set(self._space.graph(failed).variant)) - set(start)
        return [c for c in candidates if not (suspects and suspects <= set(c.point.variant))]

    def _settle_close_ones(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """Screen the leader and its close rivals again. Gives the candidates that never failed."""
        for count in range(1, self._repeats):
            leader = preferred({each: self._standing(each) for each in candidates})
            if count > 1 and self._is_steady(leader):
                break
            rivals = [
                c for c in candidates if c.point != leader.point and self._may_beat(c, leader)
            ]
            if not rivals or not self._has_time_for(None, is_leader=False):
                break
            for each in [leader, *rivals][: self._plan.tune.finalists]:
                if len(self._screenings(each)) <= count and self._plan.tune.finalists > 1:
                    role = self._screened[each.point].role
                    trial = self._start if role == "baseline" else self._screening_trial(each.point)
                    self._ledger.measure([self._ledger.attempt(role, each.point, trial)])
            held = [c for c in candidates if all(r.ok for r in self._screenings(c))]
            candidates = held or candidates
        return candidates

    def _screenings(self, candidate: _Candidate) -> list[Record]:
        number = self._screened[candidate.point].trial
        return [each for each in self._ledger.records if each.trial == number and each.finished]

    def _is_untouched(self, finalist: Entry) -> bool:
        """Whether it has the baseline's batch size and model, so that its check needs no run."""
        point = self._plan.point_of(finalist.record)
        plain, changed = self._plan.to_compare(point, None)
        return point.size == self._plan.start_point.size and plain.config == changed.config

    def _is_the_start(self, candidate: _Candidate) -> bool:
        is_there = candidate.point == self._space.start
        return is_there and self._trial(candidate).varied == self._start.varied

    def _is_the_start_ahead(self, candidates: list[_Candidate]) -> bool:
        entries = filter(None, map(self._entry, candidates))
        return any(each.is_sound and each.loses_to(self._entry(None)) for each in entries)

    def _measure(self, due: list[_Candidate | None]) -> list[Record]:
        attempts = []
        for each in due:
            if each is None:
                start = self._plan.start_point, self._start_again()
                attempts.append(self._ledger.attempt("baseline", *start))
                continue
            noted = {
                "larger_cap": self._larger_cap(each.point),
                "must_beat_start": bool(self._of_the_start),
            }
            attempts.append(self._ledger.attempt("confirm", each.point, self._trial(each), **noted))
        return self._ledger.measure(attempts)

    def _start_again(self) -> Trial:
        start = self._entry(None)
        if start is None or self._plan.gives("measure"):
            return self._start
        briefly = _for_long_steps(start.record.seconds_per_step or 0, self._start.spec.accumulation)
        return self._plan.baseline(*briefly)

    def _entry(self, candidate: _Candidate | None) -> Entry | None:
        """Its confirmations so far. None stands for the baseline."""
        if candidate is None:
            return self._ledger.entry("baseline", self._start)
        return self._ledger.entry("confirm", self._trial(candidate))

    def _count(self, candidate: _Candidate | None) -> int:
        entry = self._entry(candidate)
        return len(entry.attempts) if entry else 0

    def _due(self, candidates: list[_Candidate]) -> list[_Candidate | None]:
        """What to measure next. The fewest attempts go first, so that finalists interleave."""
        begun = {each: entry for each in candidates if (entry := self._entry(each))}
        # A leak is repeated, to be sure of it.
        alive = [each for each, entry in begun.items() if entry.is_sound or entry.leaks]
        finalists = self._plan.tune.finalists
        has_room = len(alive) < finalists and len(begun) < _MOST_WAVES * finalists
        waiting = [each for each in candidates if each not in begun] if has_room else []
        if not (alive or waiting):
            return []
        leader = preferred({each: self._standing(each) for each in alive or waiting})
        rivals = [each for each in alive if each != leader and self._may_beat(each, leader)]
        if alive and self._starts_left() >= FEWEST_TO_WIN:
            # If trials share a process, a new rival must have screened 10% above the leader.
            floor = self._standing(leader).rate * _FALLS_SHORT * self._ledger.shares_processes
            hopeful = (each for each in waiting if self._standing(each).rate > floor)
            rivals += [each for each in hopeful if self._may_beat(each, leader)][:1]
        due: list[_Candidate | None] = [c for c in (leader, *rivals) if self._needs_more(c)]
        if self._starts_left() <= 0 and best_finalist(entries_of(self._ledger.records)):
            due = []
        if self._trial(leader).varied != self._start.varied and self._start_needs_more():
            due.append(None)
        due = [each for each in due if self._has_time_for(self._entry(each), each == leader)]
        return sorted(due, key=self._count)[: self._ledger.run.launcher.slots]

    def _starts_left(self) -> float:
        """Starts are slow, so where trials share a process, the finalists share `repeats`."""
        if not self._ledger.shares_processes or self._are_repeats_given:
            return math.inf
        return self._repeats - sum(each.role == "confirm" for each in self._ledger.records)

    def _needs_more(self, candidate: _Candidate) -> bool:
        entry, is_given = self._entry(candidate), self._are_repeats_given
        if entry and self._ledger.shares_processes and not is_given:
            rates = [*entry.rates, candidate.rate]
            agree = self._is_steady(candidate) and max(rates) <= min(rates) * (1 + 2 * TIE)
            is_enough = len(entry.attempts) >= FEWEST_TO_WIN and (
                self._starts_left() <= 0 or (agree and not entry.creeps)
            )
            if is_enough or (entry.is_sound and entry.loses_to(self._entry(None))):
                return False
        return self._count(candidate) < self._repeats and (
            is_given or entry is None or not is_settled(entry)
        )

    def _start_needs_more(self) -> bool:
        start = self._entry(None)
        if start is None or not (start.is_sound or start.leaks):
            return False
        best_rate = max(seen.rate for seen in self._history.values())
        return len(start.attempts) < attempts_for_the_start(start, best_rate, self._repeats)

    def _standing(self, candidate: _Candidate) -> Standing:
        entry, trial = self._entry(candidate), self._trial(candidate)
        if entry is None and trial.varied == self._start.varied:
            entry = self._entry(None)
        if entry and entry.ok:
            return entry.standing
        screening = self._screened[candidate.point]
        later = [each.rate_at(candidate.accumulation) for each in self._screenings(candidate)[1:]]
        rates = [candidate.rate, *filter(None, later)]
        spread = (screening.spread or 0) / math.sqrt(len(screening.blocks))
        if len(rates) > 1:
            spread = statistics.stdev(rates) / statistics.fmean(rates)
        return Standing(
            rate=statistics.fmean(rates),
            error=spread / math.sqrt(len(rates)),
            changes=self._space.changes(candidate.point.variant),
            peak_bytes=self._history[candidate.point].peak_bytes or 0,
            samples=(trial.spec.global_batch_size or 0) if self._plan.open_batch else 0,
        )

    def _is_steady(self, candidate: _Candidate) -> bool:
        return self._space.on_gpu and (self._history[candidate.point].host_share or 0) < HOST_BOUND

    def _may_beat(self, rival: _Candidate, leader: _Candidate) -> bool:
        theirs, ours = self._standing(rival), self._standing(leader)
        repeats = self._count(rival) + len(self._screenings(rival)) - 1
        return may_beat(theirs, ours, confirmations=repeats, is_steady=self._is_steady(rival))

    def _trial_of(self, candidate: _Candidate) -> Trial:
        _, point, accumulation = candidate
        if self._plan.gives("measure"):
            return self._plan.trial(point, accumulation)
        step = self._screened[point].seconds_at(accumulation)
        is_cheap = _CHEAP_STEP_SECONDS[0] < step <= _CHEAP_STEP_SECONDS[1]
        longer = [Setting.of("measure.seconds", CONFIRM_SECONDS * (2 if is_cheap else 1))]
        longer += _for_long_steps(step, accumulation)
        return self._plan.trial(point, accumulation, *longer, *self._more_steps(point, step))

    def _more_steps(self, point: Point, step_seconds: float) -> list[Setting]:
        """A slow baseline's few steps are too few for a promise. A close call needs just those."""
        record, start = self._screened[point], self._history.get(self._space.start)
        is_far_ahead = start and record.rate > start.rate * _FAR_BEHIND
        if not (is_far_ahead and self._plan.job.times_the_baselines_steps(record.facts)):
            return []
        return [Setting.of("measure.steps", math.ceil(2 * CONFIRM_SECONDS / step_seconds))]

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
        # Each point gets the least accumulation that brings it near the best.
        floor, enough = ranked[0].rate * (1 - SMALL_BATCH_TOLERANCE), []
        for rate, point, most in ranked:
            record, counts = self._screened[point], range(1, (most or 1) + 1)
            count = next(count for count in counts if record.rate_at(count) >= min(rate, floor))
            enough.append(_Candidate(record.rate_at(count), point, count))
        start, point = self._entry(None), self._plan.start_point
        is_listed = any(each[1:] == (point, 1) for each in enough)
        if start and start.is_sound and point in self._screened and not is_listed:
            enough.append(_Candidate(start.attempts[0].rate, point, 1))
        return enough

    def _has_time_for(self, entry: Entry | None, is_leader: bool) -> bool:
        if (deadline := self._ledger.deadline) is None:
            return True
        walls = [each.wall_seconds for each in self._ledger.records if each.role == "confirm"]
        seconds = entry.attempts[-1].wall_seconds if entry else max(walls, default=0)
        # The others must leave time for the leader's next attempt, and all but a first attempt for
        # the check of its maths.
        attempts = (1 if is_leader else 2) + (CHECK_ATTEMPTS if walls else 0)
        return time.monotonic() + seconds * attempts < deadline
