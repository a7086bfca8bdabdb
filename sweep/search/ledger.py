"""A study's records so far, and how new attempts are numbered and annotated."""

import dataclasses
import time
from collections.abc import Iterable
from typing import Any

from sweep.config.request import Trial
from sweep.job.plan import Plan
from sweep.job.space import Point
from sweep.records.folder import save_record
from sweep.records.notes import Hold, StudyNote
from sweep.records.record import Record, Role
from sweep.records.verdict import Entry
from sweep.runs.coordinator import Attempt, Coordinator


class Ledger:
    def __init__(self, plan: Plan, run: Coordinator, deadline: float | None) -> None:
        self.plan, self.run, self.deadline = plan, run, deadline
        self.records = [plan.reviewed(record) for record in run.earlier_records()]
        self.cut_short = False
        self._numbers = {_key(record.role, record.varied): record.trial for record in self.records}
        plan.hold = next((r.study.hold for r in self.records if r.study and r.study.hold), None)
        for record in list(self.records):
            self._hold_if_split_matters(record)

    @property
    def is_late(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    @property
    def shares_processes(self) -> bool:
        """Whether a trial can follow another in its process, and so costs no start."""
        return self.run.launcher.shares_processes and self.plan.job.start_key() is not None

    def hold_batch(self, reason: str) -> None:
        """From now on there is one size. What was measured at the others cannot win."""
        hold = self.plan.hold = Hold(size=self.plan.size_to_hold(self.records), reason=reason)
        self.run.progress.note(hold.describe())
        for record in [each for each in self.records if each.study and not each.study.fallback]:
            assert record.study is not None
            note, warnings = dataclasses.replace(record.study, hold=hold), record.warnings
            if record.role != "baseline" and self.plan.point_of(record).size != hold.size:
                warnings = {"other_training": f"At this batch size, {reason}."} | warnings
            self.replace(record, dataclasses.replace(record, study=note, warnings=warnings))

    def _hold_if_split_matters(self, record: Record) -> None:
        if self.plan.may_hold_batch and (reason := self.plan.why_split_matters(record)):
            self.hold_batch(reason)

    def entry(self, role: Role, trial: Trial) -> Entry | None:
        number = self._numbers.get(_key(role, trial.varied))
        own = tuple(record for record in self.records if record.trial == number and record.finished)
        return Entry(own) if own else None

    def attempt(self, role: Role, point: Point, trial: Trial, **noted: Any) -> Attempt:
        """`noted` are more fields of its `StudyNote`."""
        is_projected = role == "screen" and self.plan.job.has_our_loop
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
                awaits_check=role == "confirm",
                hold=self.plan.hold,
                **noted,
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
            order={"finds_slow_lines": role == "confirm" and not self.entry(role, trial)},
            # The winner's figures are what a real run will get, so they come from new processes.
            process="new" if role == "confirm" or not self.records else "any",
        )

    def note(self, record: Record, **noted: Any) -> None:
        """Add to an earlier record's `StudyNote` what is known now."""
        record = self.latest(record)
        assert record.study is not None
        if (note := dataclasses.replace(record.study, **noted)) != record.study:
            self.replace(record, dataclasses.replace(record, study=note))

    def latest(self, record: Record) -> Record:
        """The same attempt, with the notes that it has by now."""
        return next(each for each in self.records if each.place == record.place)

    def replace(self, record: Record, revised: Record) -> None:
        save_record(self.run.folder, revised)
        self.records[self.records.index(record)] = revised

    def measure(self, attempts: Iterable[Attempt]) -> list[Record]:
        known = len(self.records)
        for record in self.run.measure(attempts):
            self.records.append(record)
        for record in self.records[known:]:
            self._hold_if_split_matters(record)
        return self.records[known:]


def _key(role: Role, varied: dict[str, str]) -> tuple[object, ...]:
    # A screening trial's accumulation follows from earlier timings, so a resume may choose another.
    if role == "screen":
        varied = {key: label for key, label in varied.items() if key != "accumulation"}
    return role, *varied.items()
