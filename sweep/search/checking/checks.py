"""A study's checks that it trains as the start does: of the batch size, and of the winner."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from sweep.base.errors import BadInput
from sweep.config.overrides import Setting
from sweep.config.request import Trial
from sweep.job.choose import job_of
from sweep.job.space import Point
from sweep.records.record import Record
from sweep.records.verdict import Entry
from sweep.search.checking.same_maths import Comparison, Maths, Probes, Unchecked
from sweep.search.ledger import Ledger

_SPLIT_MATTERS = {"batch_norm", "split_changes_loss"}  # warnings


class Checks:
    def __init__(self, ledger: Ledger, start: Record) -> None:
        self._ledger, self._plan = ledger, ledger.plan
        self._start, self._parts = start, job_of(start).probe_order(start)
        self._probes = Probes(ledger.run, **self._parts)
        self._found: dict[Point, tuple[Comparison, str | None] | None] = {}

    def check_split(self) -> None:
        """Hold a script's batch before the search, if the next size would train otherwise."""
        plan, ledger = self._plan, self._ledger
        is_done = any(record.study and record.study.split_checked for record in ledger.records)
        if is_done or ledger.is_late or not plan.checks_split_first():
            return
        place = plan.sizes.index(plan.start_point.size)
        # The smaller size is sure to fit. If the start does not, the two smallest stand for it.
        pairs = [(plan.sizes[place], plan.sizes[place - 1 if place else 1]), plan.sizes[1::-1]]
        for sizes in pairs:
            untouched, other = (plan.reference(plan.start_point.but(size)) for size in sizes)
            if self._probes.fits(untouched) and self._probes.fits(other):
                if reason := self._why_split_matters(self._probes, untouched, other):
                    ledger.hold_batch(reason)
                first = next(each for each in ledger.records if each.role == "baseline")
                ledger.note(first, split_checked=True)
                return

    @staticmethod
    def _why_split_matters(probes: Probes, untouched: Trial, other: Trial) -> str | None:
        try:
            return probes.why_split_matters(untouched, other)
        except Unchecked as error:
            return f"that cannot be ruled out, since the check failed ({str(error).rstrip('.')})"

    def passes(self, finalist: Entry) -> bool:
        """Note the result in its records. One that fails can no longer win."""
        settings = " ".join(f"{key}={value}" for key, value in finalist.record.varied.items())
        try:
            passed = self._in_the_running_process(finalist.record)
            found, split_matters = passed or self._compare(finalist.record, self._probes)
        except (Unchecked, BadInput) as error:
            problem = f"{settings} cannot win, because its maths could not be checked. {error}"
            self._rule_out(finalist, warnings={"unchecked": problem})
            return False
        for record in finalist.attempts:
            self._ledger.note(record, maths=found.maths)
        if not found.is_same:
            problem = f"{settings} changes {found.describe()}, so it cannot win."
            self._rule_out(finalist, warnings={"other_training": problem})
        elif split_matters:
            self._ledger.hold_batch(split_matters)
        return found.is_same and not split_matters

    def _rule_out(self, finalist: Entry, warnings: dict[str, str]) -> None:
        self._ledger.run.progress.warn(" ".join(warnings.values()))
        for record in [
            each for each in self._ledger.records if each.trial == finalist.record.trial
        ]:
            warned = dataclasses.replace(record, warnings=record.warnings | warnings)
            self._ledger.replace(record, warned)

    def look_ahead(self, leader: Record) -> None:
        """Hold the batch before any start is spent on confirming a size that trains otherwise."""
        with contextlib.suppress(BadInput):
            if (found := self._in_the_running_process(leader)) and found[1]:
                self._ledger.hold_batch(found[1])

    def _in_the_running_process(self, winner: Record) -> tuple[Comparison, str | None] | None:
        """A difference may be what earlier trials have left behind, and is then not believed."""
        plan, point = self._plan, self._plan.point_of(winner)
        can_run = self._ledger.shares_processes and plan.job.can_begin_again(self._start.facts)
        if can_run and point not in self._found:
            self._found[point], probes = None, Probes(self._ledger.run, "any", **self._parts)
            with contextlib.suppress(Unchecked):
                found, reason = self._compare(winner, probes)
                if found.is_same and (found.maths.get("split") is None or probes.repeats_itself()):
                    self._found[point] = found, reason
        return self._found.get(point)

    def _compare(self, winner: Record, probes: Probes) -> tuple[Comparison, str | None]:
        """Its differences from the untouched model, and why its batch size must not be taken.

        One size is known to fit and the winner's is compiled, so those two are tried first.
        """
        plan, point = self._plan, self._plan.point_of(winner)
        fitting, spec = self._size_that_runs_untouched(), plan.start.spec
        samples = 2 * math.lcm(point.size, fitting)  # both sizes divide this, and both accumulate
        plain, changed = plan.to_compare(point, samples)
        has_changes = plain.config != changed.config
        # A user's loss may be the same for a split batch, and still have other gradients.
        is_in_doubt = has_changes or not plan.job.has_our_loop or spec.model.runs_user_code
        untouched = plan.reference(point.but(fitting), samples)
        across = None
        if is_in_doubt and point.size != fitting and self._splits_alike(winner, fitting):
            across = probes.first_step(untouched, changed)
        found = across if across and across.is_same else Comparison({}, True)
        if has_changes and found is not across:
            found = probes.maths(self._pairs(point, fitting, samples))
        if across is None or not found.is_same:
            return found, None
        if probes.follows_steps(untouched):
            reason = self._why_split_matters(probes, untouched, changed)
        elif across.is_same or probes.is_random(untouched):  # its trials judge a random loss
            reason = None
        else:
            reason = f"its gradients would differ by {across.maths['gradients']:.1%}"
        split: Maths = {}
        if reason or not across.is_same:
            split = {"split": across.maths["gradients"] if reason else None}
        return Comparison(found.maths | split, True), reason if plan.may_hold_batch else None

    def _pairs(self, point: Point, fitting: int, samples: int) -> Iterator[tuple[Trial, Trial]]:
        """Without and with the changes, at ever smaller sizes, and at last with checkpointing."""
        plan = self._plan
        for size in dict.fromkeys([point.size, min(point.size, fitting), plan.sizes[0]]):
            yield plan.to_compare(point.but(size), math.lcm(size, samples))
        lean = Setting.of("activation_checkpointing", True)
        yield plan.to_compare(point.but(size), math.lcm(size, samples), lean)

    def _splits_alike(self, winner: Record, fitting: int) -> bool:
        """Whether both sizes make a step of the same samples."""
        plan, point = self._plan, self._plan.point_of(winner)
        counts = [plan.accumulation(size, point.variant) for size in (point.size, fitting)]
        is_known = winner.warnings.keys() & _SPLIT_MATTERS
        return not is_known and all(counts) and plan.splits_alike(winner, fitting)

    def _size_that_runs_untouched(self) -> int:
        """The start's, or if that failed, one at which the start's other settings ran."""
        plan, start = self._plan, self._plan.start_point
        good = (r for r in self._ledger.records if r.ok and r.study and not r.study.way_out)
        points = map(plan.point_of, good)
        return next((point.size for point in points if point.variant == start.variant), start.size)
