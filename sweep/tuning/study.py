"""One study: measure the start, screen what the sampler asks for, and confirm the finalists."""

import dataclasses
import functools
import math
import time
from collections.abc import Iterator

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from sweep.config.overrides import Setting
from sweep.config.request import Trial
from sweep.coordinator import Attempt, Coordinator
from sweep.records import Record, Role, StudyNote
from sweep.sizes import format_size
from sweep.store import writing
from sweep.tuning.model import CostModel
from sweep.tuning.observe import projected_rate, seen_in
from sweep.tuning.plan import StudyPlan
from sweep.tuning.sampler import CostModelSampler, ask_for, tell_screened
from sweep.tuning.space import Point
from sweep.verdict import SMALL_BATCH_TOLERANCE, Entry, choose_winner, entries_of

_SCREEN_STEP_SECONDS = 0.2
_CLEARLY_SLOWER = 0.6  # of the best throughput
_FINAL_ROUND = 0.97  # finalists screened within this of the best
_CONFIRM_SECONDS = 2.0
_MOST_WAVES = 3


class Study:
    def __init__(self, plan: StudyPlan, run: Coordinator, deadline: float | None) -> None:
        self._plan, self._run, self._deadline = plan, run, deadline
        self._records = list(run.earlier_records())
        self._numbers: dict[tuple[Role, str], int] = {}
        self._screened: dict[Point, Record] = {}
        self._repeats = plan.start.spec.repeats or plan.tune.repeats

    def run(self) -> None:
        start = self._measure_start()
        if start is None or start.bad_input:
            return
        space = self._plan.space(start.facts, start.environment.get("device_type") == "cuda")
        self._sampler = CostModelSampler(space, self._plan.size_key)
        self._study = self._new_journal()
        for record in self._records:
            if (point := self._screened_point(record)) and point not in self._screened:
                self._tell(ask_for(self._study, self._sampler, point), point, record)
        if not any(record.role == "confirm" for record in self._records):
            self._screen()
        self._confirm()

    # The journal is written anew from the records, so a torn line or a stale lock cannot matter.
    def _new_journal(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        path = self._run.folder / "optuna.journal"
        with writing(path):
            for old in path.parent.glob("optuna.journal*"):
                old.unlink()
            storage = JournalStorage(JournalFileBackend(str(path)))
            return optuna.create_study(
                storage=storage, sampler=self._sampler, study_name="stepsweep", direction="maximize"
            )

    def _attempt(self, role: Role, point: Point, trial: Trial, **options: float | None) -> Attempt:
        same = (r.trial for r in self._records if self._is_of(r, role, trial))
        taken = [-1, *(record.trial for record in self._records), *self._numbers.values()]
        number = self._numbers.setdefault((role, trial.command), next(same, max(taken) + 1))
        amend = functools.partial(self._annotate, point)
        return Attempt(number=number, trial=trial, role=role, amend=amend, **options)

    @staticmethod
    def _is_of(record: Record, role: Role, trial: Trial) -> bool:
        return record.role == role and record.varied == trial.varied

    def _annotate(self, point: Point, record: Record) -> Record:
        real = self._plan.accumulation(point.size)
        note = StudyNote(
            point={self._plan.size_key: str(point.size), **dict(point.variant)},
            projected_rate=projected_rate(record, real) if record.role == "screen" else None,
            prefer_small_batch=self._plan.open_batch,
            larger_cap=self._larger_cap(point) if record.role == "confirm" else {},
        )
        return dataclasses.replace(record, study=note)

    def _measure(self, attempts: list[Attempt] | Iterator[Attempt]) -> Iterator[Record]:
        for record in self._run.measure(attempts):
            self._records.append(record)
            yield record

    def _measure_start(self) -> Record | None:
        plan = self._plan
        if plan.searches_budget:
            plan.learn_lengths(self._run.launcher.longest_example(plan.start.config))
        if not any(record.role == "baseline" and record.finished for record in self._records):
            trial = plan.trial(plan.start_point, None)
            self._run.compile_ahead([trial], deadline=self._deadline)
            attempt = self._attempt("baseline", plan.start_point, trial, deadline=self._deadline)
            list(self._measure([attempt]))
        return next((r for r in self._records if r.role == "baseline" and r.finished), None)

    def _screened_point(self, record: Record) -> Point | None:
        """The point that a record stands for in the search, if it does."""
        if record.study is None or record.role == "confirm" or not record.finished:
            return None
        params = record.study.point
        point = self._sampler.point(
            {**params, self._plan.size_key: int(params[self._plan.size_key])}
        )
        # Without accumulation there is one set of gradients fewer, so memory would be understated.
        understates = record.ok and record.config["accumulation"] == 1
        return None if understates and self._plan.accumulation(point.size) != 1 else point

    def _tell(self, asked: optuna.Trial, point: Point, record: Record) -> None:
        self._screened[point] = record
        asked.set_user_attr("trial", record.trial)
        tell_screened(self._study, asked, seen_in(record, self._plan.accumulation(point.size)))

    def _best(self) -> list[tuple[float, Point]]:
        history = self._sampler.history(self._study)
        return sorted(((seen.rate, p) for p, seen in history.items() if seen.ok), reverse=True)

    def _screening_trial(self, point: Point) -> Trial:
        real = self._plan.accumulation(point.size)
        rates = [record.per_second("samples") for record in self._records if record.ok]
        if real is None or not rates:
            return self._plan.trial(point, real and min(real, 4))
        seconds = point.size * self._plan.start.spec.parallel.world_size / max(filter(None, rates))
        count = max(2 if seconds > 0.25 else 4, math.ceil(_SCREEN_STEP_SECONDS / seconds))
        return self._plan.trial(point, min(real, count, 16))

    def _screening_ends(self) -> float | None:
        """When to stop, so that the best setting so far can still be confirmed."""
        if self._deadline is None or not (best := self._best()):
            return self._deadline
        point = best[0][1]
        record, real = self._screened[point], self._plan.accumulation(point.size)
        longer = (real or 1) / (record.config["accumulation"] or 1) - 1
        extra = 6 * longer * (record.seconds_per_step or 0) + _CONFIRM_SECONDS
        cold = record.first_step_seconds if record.compile_cache == "cold" else 0
        one = record.wall_seconds - 0.8 * (cold or 0) + extra
        return self._deadline - 1.2 * one * min(2, self._repeats)

    def _screen(self) -> None:
        run, sampler = self._run, self._sampler
        run.progress.expect(None)
        while (upcoming := sampler.upcoming(self._study)) and (room := self._trials_left()):
            ends, best = self._screening_ends(), self._best()
            if ends is not None and time.monotonic() > ends:
                run.progress.note("The time budget ends the search here.")
                return
            trials = {point: self._screening_trial(point) for point in upcoming[:room]}
            model = CostModel(sampler.history(self._study))
            memory = {trial.command: model.memory_guess(point) for point, trial in trials.items()}
            if trials[upcoming[0]].spec.compile.enabled:
                run.compile_ahead(trials.values(), lambda t, m=memory: m[t.command], ends)  # type: ignore[misc]
            asked, attempts = {}, []
            for _ in range(min(run.launcher.slots, len(trials))):
                trial = self._study.ask(sampler.distributions)
                point = sampler.point(trial.params)
                floor = self._screened[best[0][1]].rate * _CLEARLY_SLOWER if best else None
                attempt = self._attempt(
                    "screen", point, trials[point], stop_below=floor, deadline=ends
                )
                asked[attempt.number] = trial, point
                attempts.append(attempt)
            for record in self._measure(attempts):
                if record.finished:
                    self._tell(*asked[record.trial], record)
                else:
                    self._study.tell(asked[record.trial][0], state=optuna.trial.TrialState.FAIL)
            if not all(point in self._screened for _, point in asked.values()):
                return
        if upcoming:
            run.progress.note("tune.max_trials ends the search here.")
        elif not self._best():
            self._measure_need()

    def _trials_left(self) -> int:
        return max(0, self._plan.tune.max_trials - len(self._screened))

    def _measure_need(self) -> None:
        """A GPU trial that hits the cap cannot say how much it needed, so lift the cap once."""
        failed = {p: r for p, r in self._screened.items() if r.status == "oom" and r.memory}
        if not failed or self._plan.start.spec.memory_cap is None:
            return
        if any(r.role == "screen" and r.config["memory_cap"] is None for r in self._records):
            return
        point = min(reversed(failed), key=lambda point: point.size)
        memory = failed[point].memory
        if memory is None or memory.kind != "process":
            return
        lifted = Setting.of("memory_cap", None)
        trial = self._plan.trial(point, failed[point].config["accumulation"], lifted)
        trial = dataclasses.replace(trial, varied=trial.varied | {"memory_cap": "null"})

        def as_over_cap(record: Record) -> Record:
            if not record.ok:
                return record
            needs, cap = format_size(record.peak_bytes or 0), format_size(memory.cap_bytes)
            message = f"Run without the cap: needs {needs}, and the cap is {cap}."
            return dataclasses.replace(record, status="oom", message=message)

        attempt = self._attempt("screen", point, trial, deadline=self._deadline)
        list(self._measure([dataclasses.replace(attempt, amend=as_over_cap)]))

    def _larger_cap(self, point: Point) -> dict[str, float]:
        history = self._sampler.history(self._study)
        model, above = CostModel(history), [s for s in self._sampler.space.sizes if s > point.size]
        if not above or len([rate for rate in model.curves[point.variant].values() if rate]) < 2:
            return {}
        larger = point.but(above[0])
        memory = model.memory(larger) or 0
        if memory <= model.cap_bytes:
            return {}
        gain = model.gain(point.variant, point.size, larger.size)
        return {"size": larger.size, "bytes": memory, "gain": gain}

    def _candidates(self) -> list[tuple[float, Point, int | None]]:
        """Rate, point and real accumulation, in the order in which to confirm them."""
        best, plan = self._best(), self._plan
        ranked = [(rate, point, plan.accumulation(point.size)) for rate, point in best]
        if not (plan.open_batch and best):
            return ranked
        floor, enough = best[0][0] * (1 - SMALL_BATCH_TOLERANCE), []
        for rate, point, most in ranked:
            if rate >= floor:
                counts = range(1, (most or 1) + 1)
                record = self._screened[point]
                count = next(n for n in counts if projected_rate(record, n) >= min(floor, rate))
                enough.append((best[0][0], point, count))
        enough.sort(key=lambda each: each[1].size * each[2])
        return [*enough, *ranked[len(enough) :]]

    def _entry(self, role: Role, trial: Trial) -> Entry | None:
        own = [r for r in self._records if self._is_of(r, role, trial) and r.finished]
        return Entry(tuple(own)) if own else None

    def _confirm(self) -> None:
        plan, candidates = self._plan, self._candidates()
        longer = [] if plan.gives("measure") else [Setting.of("measure.seconds", _CONFIRM_SECONDS)]
        confirmed: dict[int, Point] = {}
        for _ in range(_MOST_WAVES):
            wave = [c for c in candidates if c[0] >= candidates[0][0] * _FINAL_ROUND]
            wave, candidates = (
                wave[: plan.tune.finalists],
                candidates[min(len(wave), plan.tune.finalists) :],
            )
            rounds: list[tuple[Role, Point, Trial]] = [
                ("confirm", point, plan.trial(point, count, *longer)) for _, point, count in wave
            ]
            start = plan.trial(plan.start_point, None)
            if rounds and not any(trial.varied == start.varied for _, _, trial in rounds):
                rounds.append(("baseline", plan.start_point, start))
            self._interleave(rounds)
            entries = [
                e for role, _, t in rounds if role == "confirm" and (e := self._entry(role, t))
            ]
            confirmed |= {
                e.record.trial: p for (_, p, t) in rounds if (e := self._entry("confirm", t))
            }
            if not entries or any(entry.is_sound or entry.leaks for entry in entries):
                break
        self._tell_confirmed(confirmed)

    def _interleave(self, rounds: list[tuple[Role, Point, Trial]]) -> None:
        def due(repeat: int) -> Iterator[Attempt]:
            for place, (role, point, trial) in enumerate(rounds):
                entry = self._entry(role, trial)
                if entry and (
                    (not entry.is_sound and not entry.leaks) or len(entry.attempts) > repeat
                ):
                    continue
                if self._has_time_for(entry, is_leader=place == 0):
                    yield self._attempt(role, point, trial, deadline=self._deadline)

        done = sum(len(e.attempts) for role, _, t in rounds if (e := self._entry(role, t)))
        self._run.progress.expect(len(rounds) * self._repeats - done)
        for repeat in range(self._repeats):
            list(self._measure(due(repeat)))

    def _has_time_for(self, entry: Entry | None, is_leader: bool) -> bool:
        if self._deadline is None:
            return True
        walls = [record.wall_seconds for record in self._records if record.role == "confirm"]
        seconds = entry.attempts[-1].wall_seconds if entry else max(walls, default=0)
        # The others must leave time for the leader's next attempt.
        return time.monotonic() + seconds * (1 if is_leader else 2) < self._deadline

    def _tell_confirmed(self, points: dict[int, Point]) -> None:
        entries = [e for e in entries_of(self._records) if e.record.trial in points]
        winner = choose_winner(entries)
        for entry in entries:
            asked = ask_for(self._study, self._sampler, points[entry.record.trial])
            asked.set_user_attr("trial", entry.record.trial)
            asked.set_user_attr("accumulation", entry.record.config["accumulation"])
            # A finalist that lost a tie, though a little faster, must not show as the best.
            if winner and entry.is_sound and entry.rate.value <= winner.rate.value:
                self._study.tell(asked, entry.rate.value)
            else:
                self._study.tell(asked, state=optuna.trial.TrialState.PRUNED)
