"""One study: measure the start, screen what the sampler asks for, and confirm the finalists."""

import dataclasses
import math
import time

from optuna.storages import BaseStorage

from sweep.base.sizes import describe_need
from sweep.config.overrides import Setting
from sweep.config.request import Trial
from sweep.job.plan import Plan, priors_in
from sweep.job.space import History, Point, leader_of
from sweep.launch.progress import describe_attempt
from sweep.records.record import Record
from sweep.records.verdict import Entry, choose_winner, entries_of
from sweep.runs.coordinator import Coordinator, label_of
from sweep.search.checking.checks import Checks
from sweep.search.choosing.cost_model import CostModel
from sweep.search.choosing.importance import importances
from sweep.search.choosing.proposals import with_the_starts_loader
from sweep.search.choosing.sampler import upcoming
from sweep.search.choosing.seen import seen_in
from sweep.search.confirm import CHECK_ATTEMPTS, CONFIRM_SECONDS, Confirmation
from sweep.search.extras import measure_extras
from sweep.search.fallbacks import measure_fallbacks
from sweep.search.journal import Journal, open_storage
from sweep.search.ledger import Ledger

_SCREEN_STEP_SECONDS = 0.2  # a screening trial accumulates until one step fills a timed block
_FEWEST_MICRO_BATCHES, _MOST_MICRO_BATCHES = 4, 16
_SLOW_MICRO_BATCH_SECONDS = 0.25  # two such micro-batches are enough for a step
_CLEARLY_SLOWER = 0.6  # of the best throughput; below it, one block settles the matter
# A screening trial only ranks, and is repeated where that is close.
_BRIEFLY = {"blocks": 2, "settle_seconds": 1.5}
_BRIEF = tuple(Setting.of(f"measure.{key}", value) for key, value in _BRIEFLY.items())
# For the estimate of how long a confirmation takes:
_CACHED_SHARE = 0.8  # of a cold first step, what a warm compile cache saves
_STEPS_OF_A_TRIAL = 6  # the first, two of warm-up and three blocks
_CONFIRMATIONS = 2.4  # two, with a fifth to spare


def run_study(plan: Plan, run: Coordinator, deadline: float | None) -> None:
    storage = open_storage(plan.tune.storage, run.folder)
    ledger = Ledger(plan, run, deadline)
    if plan.searches_budget:
        plan.learn_lengths(run.launcher.longest_example(plan.start.config))
    trial = plan.baseline()
    if ledger.entry("baseline", trial) is None:
        run.compile_ahead([trial], deadline=deadline)
        ledger.measure([ledger.attempt("baseline", plan.start_point, trial)])
    start = ledger.entry("baseline", trial)
    if start is None or start.record.bad_input:
        return
    first = start.attempts[0]
    for note in plan.notes:
        run.progress.note(note)
    if first.facts:
        needs = plan.job.unsearched(first.facts, first.on_gpu)
        if missing := [f"{key} (needs {needs[key]})" for key in needs if not plan.gives(key)]:
            run.progress.note(f"Not searched: {', '.join(missing)}.")
        if first.facts.workers_held_by and not plan.gives("data.workers"):
            run.progress.note(f"data.workers is held, because {first.facts.workers_held_by}.")
    checks = Checks(ledger, first)
    checks.check_split()

    def search() -> None:
        sizes: tuple[int, ...] = ()
        while sizes != plan.sizes:  # a batch that is held meanwhile leaves another space
            sizes = plan.sizes
            _Study(ledger, first, storage).run(checks)

    if _typical(ledger, first) is first:
        search()
    if _typical(ledger, first) is not first:
        run.progress.note("The baseline's first attempt is ignored: later ones were far faster.")
        search()
    measure_extras(ledger, checks, ledger.entry("baseline", trial) or start)


def _typical(ledger: Ledger, first: Record) -> Record:
    """The start's first attempt, or a typical one if the later attempts were far faster."""
    own = [r for r in ledger.records if r.ok and r.role != "screen" and r.varied == first.varied]
    return entry.record if first.ok and (entry := Entry(tuple(own))).started_slowly else first


class _Study:
    def __init__(self, ledger: Ledger, start: Record, storage: BaseStorage) -> None:
        self._ledger, self._plan, self._run = ledger, ledger.plan, ledger.run
        self._space = self._plan.space(start.facts, start.on_gpu)
        name = (
            f"{self._run.folder.resolve().name} {start.ended}" if self._plan.tune.storage else None
        )
        whole = dataclasses.replace(self._space, sizes=self._plan.every_size)
        self._journal = Journal(storage, name, whole, self._plan.size_key)
        self._history: History = {}
        self._compiled: set[Point] = set()
        self._screened: dict[Point, Record] = {}
        typical = _typical(ledger, start)
        self._was_misled = typical is not start
        for record in ledger.records:
            if (point := self._point_of(record)) and point not in self._screened:
                self._tell(point, typical if record.place == start.place else record)

    def run(self, checks: Checks) -> None:
        # A study that a limit cut short may go on, once the user has raised the limit.
        now, limits = self._plan.start.config, ("time_budget", "tune")
        confirmed = [
            record.config
            for record in self._ledger.records
            if record.role == "confirm" and self._plan.point_of(record).size in self._space.sizes
        ]
        ended = any(all(before[key] == now[key] for key in limits) for before in confirmed)
        if self._was_misled or not ended:
            self._screen()
        if self._plan.sizes != self._space.sizes:
            return
        self._ledger.cut_short = bool(self._upcoming())
        if not self._leader():
            last = max(self._ledger.records, key=lambda record: record.place)
            self._ledger.note(last, cut_short=self._ledger.cut_short, larger_cap={})
            return
        try:
            Confirmation(
                self._ledger,
                self._space,
                self._history,
                self._screened,
                self._screening_trial,
                self._screen_one,
            ).run(checks)
        finally:  # a report after Ctrl-C may have a winner too
            self._tell_finalists()

    def _upcoming(self) -> list[Point]:
        sampler, seed = self._plan.tune.sampler, self._plan.start.spec.seed
        return upcoming(sampler, self._space, self._history, self._compiled, seed)

    def _tell_finalists(self) -> None:
        entries = entries_of(self._ledger.records)
        winner = choose_winner(entries)
        for entry in entries:
            if entry.record.role == "baseline":
                for record in filter(self._point_of, entry.attempts[1:]):
                    self._journal.add(self._plan.point_of(record), Entry((record,)), record.rate)
            if entry.record.role == "confirm" and entry.record.finished:
                point = self._plan.point_of(entry.record)
                self._journal.add(point, entry, entry.rate.value, is_winner=entry is winner)
        self._journal.show_importances(importances(self._history, self._plan.size_key))

    def _point_of(self, record: Record) -> Point | None:
        """The point that a record stands for in the search, if it does."""
        note = record.study
        if note is None or note.fallback or record.role == "confirm" or not record.finished:
            return None
        return self._plan.point_of(record) if self._plan.stands_for_its_point(record) else None

    def _tell(self, point: Point, record: Record) -> None:
        if record.ok and point.variant == self._space.start.variant:  # the baseline may have failed
            priors = priors_in(self._plan.job.situation(record.facts, record.on_gpu))
            self._space = dataclasses.replace(self._space, priors=priors)
        self._screened[point] = record
        accumulation = self._plan.accumulation(point.size, point.variant)
        self._history[point] = seen_in(record, accumulation)
        self._journal.add(point, Entry((record,)), record.rate_at(accumulation))

    def _leader(self) -> Point | None:
        return leader_of(self._space, self._history)

    def _screening_trial(self, point: Point) -> Trial:
        """Enough micro-batches that the first, which adds to no gradients, does not flatter it."""
        real = self._plan.accumulation(point.size, point.variant)
        rates = [record.per_second("samples") or 0 for record in self._ledger.records]
        brief = () if self._plan.gives("measure") else _BRIEF
        if self._plan.lists_steps or real is None:
            return self._plan.trial(point, real, *brief)
        count = _FEWEST_MICRO_BATCHES
        if any(rates):
            seconds = point.size * self._plan.start.spec.parallel.world_size / max(rates)
            fewest = 2 if seconds > _SLOW_MICRO_BATCH_SECONDS else _FEWEST_MICRO_BATCHES
            count = max(fewest, math.ceil(_SCREEN_STEP_SECONDS / seconds))
        return self._plan.trial(point, min(real, count, _MOST_MICRO_BATCHES), *brief)

    def _screening_ends(self) -> float | None:
        """When to stop, so that the best setting so far can still be confirmed twice."""
        deadline, leader = self._ledger.deadline, self._leader()
        if deadline is None:
            return None
        done = [record for record in self._ledger.records if record.ok]
        if not (record := self._screened[leader] if leader else next(iter(done), None)):
            return deadline
        real = self._plan.accumulation(leader.size, leader.variant) if leader else None
        longer = record.seconds_at(real) - (record.seconds_per_step or 0)
        seconds = record.wall_seconds + CONFIRM_SECONDS + _STEPS_OF_A_TRIAL * longer
        if record.compile_cache == "cold":
            seconds -= _CACHED_SHARE * (record.first_step_seconds or 0)
        return deadline - (_CONFIRMATIONS + CHECK_ATTEMPTS) * seconds

    def _screen(self) -> None:
        run = self._run
        run.progress.expect(None)
        while points := self._upcoming():
            ends, room = self._screening_ends(), self._plan.tune.max_trials - len(self._screened)
            leader = self._leader()
            if room <= 0 or (leader and ends is not None and time.monotonic() > ends):
                limit = "tune.max_trials" if room <= 0 else "The time budget"
                return run.progress.note(f"{limit} ends the search here.")
            if room <= run.launcher.slots and leader and self._plan.tune.sampler == "model":
                # Workers can halve a rate, so they must not win only because the trials ran out.
                plain = with_the_starts_loader(self._space, leader)
                points = points if plain in self._history else [plain, *points]
            trials = {point: self._screening_trial(point) for point in points[:room]}
            ends = ends if leader else self._ledger.deadline
            if self._is_to_compile(points[0]):
                self._compile(trials, ends)
            floor = self._screened[leader].rate * _CLEARLY_SLOWER if leader else None
            asked, attempts = {}, []
            for point in list(trials)[: run.launcher.slots]:
                attempt = self._ledger.attempt("screen", point, trials[point])
                attempts.append(dataclasses.replace(attempt, stop_below=floor, deadline=ends))
                asked[attempt.number] = point
            records = self._ledger.measure(attempts)
            if self._plan.sizes != self._space.sizes:
                return None
            for record in records:
                if record.finished:
                    self._tell(asked.pop(record.trial), record)
            if (best := self._leader()) and best != leader:
                self._show(best)
            if asked:
                return run.progress.note("The search was cut short here.")
        if not self._leader():
            self._measure_need()
            ran_out = any(seen.status == "oom" for seen in self._history.values())
            if ran_out and self._plan.job.has_our_loop:
                measure_fallbacks(self._ledger)
        return None

    def _screen_one(self, point: Point) -> None:
        attempt = self._ledger.attempt("screen", point, self._screening_trial(point))
        for record in self._ledger.measure([attempt]):
            if record.finished:
                self._tell(point, record)

    def _show(self, best: Point) -> None:
        real = self._plan.trial(best, self._plan.accumulation(best.size, best.variant))
        figures = describe_attempt(self._screened[best]).removeprefix("ok, ")
        self._run.progress.note(f"Best so far: {label_of(real)}, {figures}", "green")

    def _is_to_compile(self, point: Point) -> bool:
        graphs = set(map(self._space.graph, self._compiled))
        compiles = self._space.compile_scope(point.variant) and self._plan.job.has_our_loop
        return bool(compiles) and self._space.graph(point) not in graphs

    def _compile(self, trials: dict[Point, Trial], ends: float | None) -> None:
        model = CostModel(self._space, self._history) if self._leader() else None
        memory = {
            trial.command: model.peak_bytes(point) if model else None
            for point, trial in trials.items()
        }
        self._run.compile_ahead(trials.values(), lambda trial: memory[trial.command], ends)
        self._compiled.update(p for p in trials if not self._run.must_compile_again(trials[p]))

    def _measure_need(self) -> None:
        """A GPU trial that hits the cap cannot say how much it needed, so lift the cap once."""
        failed = [point for point, record in self._screened.items() if record.status == "oom"]
        if not failed or self._plan.start.spec.memory_cap is None:
            return
        point = min(reversed(failed), key=lambda point: point.size)
        memory, accumulation = (
            self._screened[point].memory,
            self._screened[point].config["accumulation"],
        )
        trial = self._plan.trial(point, accumulation, Setting.of("memory_cap", None))
        trial = dataclasses.replace(trial, varied=trial.varied | {"memory_cap": "null"})
        if memory is None or memory.kind != "process" or self._ledger.entry("screen", trial):
            return

        def as_over_cap(record: Record) -> Record:
            if not record.ok:
                return record
            needs, cap = record.peak_bytes or 0, memory.cap_bytes
            message = f"Run without the cap: {describe_need(needs, cap)}"
            return dataclasses.replace(record, status="oom", message=message)

        attempt = self._ledger.attempt("screen", point, trial)
        self._ledger.measure([dataclasses.replace(attempt, amend=as_over_cap)])
