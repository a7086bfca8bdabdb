"""A study's records so far, and how new attempts are numbered and annotated."""

import dataclasses
from collections.abc import Iterable

from sweep.config.request import Trial
from sweep.records.folder import save_record
from sweep.records.record import Record, Role, StudyNote
from sweep.records.verdict import Entry
from sweep.runs.coordinator import Attempt, Coordinator
from sweep.search.plan import StudyPlan
from sweep.search.space import Point


class Ledger:
    def __init__(self, plan: StudyPlan, run: Coordinator, deadline: float | None) -> None:
        self.plan, self.run, self.deadline = plan, run, deadline
        self.records = [plan.reviewed(record) for record in run.earlier_records()]
        self.cut_short = False
        self._numbers = {_key(record.role, record.varied): record.trial for record in self.records}

    def entry(self, role: Role, trial: Trial) -> Entry | None:
        number = self._numbers.get(_key(role, trial.varied))
        own = tuple(record for record in self.records if record.trial == number and record.finished)
        return Entry(own) if own else None

    def attempt(
        self, role: Role, point: Point, trial: Trial, larger_cap: dict[str, float] | None = None
    ) -> Attempt:
        is_projected = role == "screen" and not trial.spec.script
        real = trial
        if is_projected:
            real = self.plan.trial(point, self.plan.accumulation(point.size, point.variant))
        real_settings = trial.varied | real.varied if is_projected else {}

        def annotate(record: Record) -> Record:
            record = self.plan.reviewed(record)
            # A script's own batch size is known only once its baseline has run.
            size = self.plan.start_point.size if role == "baseline" else point.size
            note = StudyNote(
                point={self.plan.size_key: str(size), **dict(point.variant)},
                next_size=self.plan.size_above(size),
                changes=len(set(point.variant) - set(self.plan.start_point.variant)),
                real_settings=real_settings,
                real_command=real.command if is_projected else "",
                projected_rate=record.rate_at(self.plan.accumulation(size, point.variant))
                if is_projected
                else None,
                prefer_small_batch=self.plan.open_batch,
                cut_short=self.cut_short,
                larger_cap=larger_cap or {},
            )
            return dataclasses.replace(record, study=note)

        unused = max(self._numbers.values(), default=-1) + 1
        number = self._numbers.setdefault(_key(role, trial.varied), unused)
        return Attempt(
            number=number,
            trial=trial,
            role=role,
            shown=real_settings,
            deadline=self.deadline,
            amend=annotate,
        )

    def revise(self, record: Record, larger_cap: dict[str, float]) -> None:
        """Note in an earlier record what is known now: after a resume, or once a search ends."""
        assert record.study is not None
        note = dataclasses.replace(record.study, cut_short=self.cut_short, larger_cap=larger_cap)
        if note != record.study:
            self.replace(record, dataclasses.replace(record, study=note))

    def replace(self, record: Record, revised: Record) -> None:
        save_record(self.run.folder, revised)
        self.records[self.records.index(record)] = revised

    def measure(self, attempts: Iterable[Attempt]) -> list[Record]:
        known = len(self.records)
        for record in self.run.measure(attempts):
            self.records.append(record)
        return self.records[known:]


def _key(role: Role, varied: dict[str, str]) -> tuple[object, ...]:
    # A screening trial's accumulation follows from earlier timings, so a resume may choose another.
    if role == "screen":
        varied = {key: label for key, label in varied.items() if key != "accumulation"}
    return role, *varied.items()
