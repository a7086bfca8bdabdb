"""A study's checks that it trains as the start does: of the batch size, and of the winner."""

import contextlib
import dataclasses
import math
import operator
from collections.abc import Iterator
from typing import Any

from sweep.base.errors import BadInput
from sweep.catalog.declaration import label_of
from sweep.config.overrides import Setting
from sweep.config.request import Trial
from sweep.job.space import Point
from sweep.launch.launcher import Process
from sweep.records.record import Record
from sweep.records.verdict import Entry
from sweep.search.checking.epoch_ends import EpochEnds
from sweep.search.checking.proof import Fields
from sweep.search.checking.same_maths import Comparison, Maths, Probes, Unchecked
from sweep.search.ledger import Ledger

_SPLIT_MATTERS = {"batch_norm", "split_changes_loss"}  # warnings
_VISIBLE = 0.001  # a smaller difference would be shown as none


class Checks:
    def __init__(self, ledger: Ledger, start: Record) -> None:
        self._ledger, self._plan = ledger, ledger.plan
        self._start, self._fresh = start, dict[str, Probes]()
        self._found: dict[Point, tuple[Comparison, str | None] | None] = {}

    def _parts(self, samples: int | None) -> dict[str, Any]:
        parts = self._plan.job.probe_order(self._start, samples)
        if len(self._plan.every_size) == 1:  # the steps that compare two sizes are not needed
            parts |= {"probe_steps": 1, "ragged_epoch": None}
        return parts

    def _probes(self, samples: int | None = None, process: Process = "new") -> Probes:
        """Each probe starts a new process, which is reused unless `process` is `own`."""
        parts = self._parts(samples)
        probes = self._fresh.setdefault(repr(parts), Probes(self._ledger.run, **parts))
        probes.process = process
        return probes

    def trajectory_of(self, point: Point, *settings: Setting) -> Fields | None:
        trial = self._plan.to_compare(point, None, *settings)[1]
        return self._probes().trajectory_of(trial, " ".join(map(str, settings)) or "the winner")

    def check_split(self) -> None:
        """Hold a script's batch before the search, if the next size would train otherwise."""
        plan, ledger = self._plan, self._ledger
        is_done = any(record.study and record.study.split_checked for record in ledger.records)
        if is_done or ledger.is_late or not plan.checks_split_first():
            return
        place = plan.sizes.index(plan.start_point.size)
        # The smaller size is sure to fit. If the start does not, the two smallest stand for it.
        pairs = [(plan.sizes[place], plan.sizes[place - 1 if place else 1]), plan.sizes[1::-1]]
        if rest := operator.mod(*(self._parts(None).get("ragged_epoch") or (0, 1))):
            # Under drop_last, a size can differ only if it drops more or fewer examples.
            own = plan.sizes[place]
            nearest = (*reversed(plan.sizes[:place]), *plan.sizes[place:])  # tiny ones are slow
            others = [size for size in nearest if rest % size != rest % own]
            pairs = [*((own, size) for size in others[:1]), *pairs]
        probes = self._probes(process="own")
        for sizes in pairs:
            untouched, other = (plan.reference(plan.start_point.but(size)) for size in sizes)
            if probes.fits(untouched) and probes.fits(other):
                if reason := self._why_split_matters(probes, untouched, other):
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

    def suspects_in(self, finalist: Entry) -> set[tuple[str, str]] | None:
        """Check it, and note the result in its records. None if it passes.

        One that fails can no longer win. This then gives the setting at fault, if one is alone.
        """
        record, point = finalist.record, self._plan.point_of(finalist.record)
        settings = " ".join(f"{key}={value}" for key, value in record.varied.items())
        try:
            passed = self._in_the_running_process(record)
            found, split_matters = passed or self._compare(
                record, self._probes(self._samples(point))
            )
        except (Unchecked, BadInput) as error:
            problem = f"{settings} cannot win, because its maths could not be checked. {error}"
            self._rule_out(finalist, warnings={"unchecked": problem})
            return set()
        ends = EpochEnds(self._ledger, finalist)
        if crash := found.is_same and not split_matters and ends.crash():
            found = found._replace(is_same=False, crash=crash)
        for attempt in finalist.attempts:
            self._ledger.note(attempt, maths=found.maths, proof=found.proof)
        if found.is_same:
            if split_matters:
                self._ledger.hold_batch(split_matters)
            return set() if split_matters else None
        culprit = ends.culprit() if crash else self._culprit(point)
        cause = f"{'='.join(culprit)} is at fault" if culprit else "No single setting is at fault"
        problem = f"{settings} cannot win, because it would {found.describe()}. {cause}."
        self._rule_out(finalist, warnings={"other_training": problem})
        return {culprit} & set(point.variant) if culprit else set()

    def _culprit(self, point: Point) -> tuple[str, str] | None:
        """The first of its changes that also fails alone."""
        plan, samples = self._plan, self._samples(point)
        changed = plan.to_compare(point, samples)[1]
        for each in (undone := plan.undoing(changed)):
            others = [other for other in undone if other is not each]
            pairs = self._pairs(point, self._size_that_runs_untouched(), samples, *others)
            with contextlib.suppress(Unchecked, BadInput):
                if not (others and self._probes(samples).maths(pairs).is_same):
                    return each.key, label_of(changed.spec.speed[each.key])
        return None

    def _samples(self, point: Point) -> int:
        """In a step that is compared. Both sizes divide it. It accumulates if a real one does."""
        times = 1 if self._plan.accumulation(point.size, point.variant) == 1 else 2
        return times * math.lcm(point.size, self._size_that_runs_untouched())

    def _rule_out(self, finalist: Entry, warnings: dict[str, str]) -> None:
        self._ledger.run.progress.warn(" ".join(warnings.values()))
        for record in [
            each for each in self._ledger.records if each.trial == finalist.record.trial
        ]:
            warned = dataclasses.replace(record, warnings=record.warnings | warnings)
            self._ledger.replace(record, warned)

    def check_split_before_confirming(self, leader: Record) -> None:
        """Hold the batch before any start is spent on confirming a size that trains otherwise."""
        with contextlib.suppress(BadInput):
            if (found := self._in_the_running_process(leader)) and found[1]:
                self._ledger.hold_batch(found[1])

    def _in_the_running_process(self, winner: Record) -> tuple[Comparison, str | None] | None:
        """Check in the shared process. None after a mismatch, which leftover state may cause."""
        plan, point = self._plan, self._plan.point_of(winner)
        can_run = self._ledger.shares_processes and plan.job.can_begin_again(self._start.facts)
        if can_run and point not in self._found:
            parts = self._parts(self._samples(point))
            self._found[point], probes = None, Probes(self._ledger.run, "any", **parts)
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
        samples = self._samples(point)
        plain, changed = plan.to_compare(point, samples)
        has_changes = plain.config != changed.config
        # A user's loss may be the same for a split batch, and still have other gradients.
        is_in_doubt = has_changes or not plan.job.has_our_loop or spec.model.runs_user_code
        untouched = plan.reference(point.but(fitting), samples)
        across = None
        if is_in_doubt and point.size != fitting and self._splits_alike(winner, fitting):
            across = probes.compare(untouched, changed, across_sizes=True)
        found = across if across and across.is_same else Comparison({}, True)
        if has_changes and found is not across:
            found = probes.maths(self._pairs(point, fitting, samples))
        if across is None or not found.is_same:
            return found, None
        if probes.follows_steps(untouched):
            reason = self._why_split_matters(probes, untouched, changed)
            drifts = across.proof and not across.proof.weights_agree
            if drifts and not (reason or probes.has_random_steps(untouched)):
                reason = _how_it_differs(across)
        elif across.is_same or probes.is_random(untouched):  # a random loss is not comparable
            reason = None
        else:
            reason = _how_it_differs(across)
        split: Maths = {}
        if reason or not across.is_same:
            split = {"split": across.maths["gradients"] if reason else None}
        return found._replace(maths=found.maths | split), reason if plan.may_hold_batch else None

    def _pairs(
        self, point: Point, fitting: int, samples: int, *both: Setting
    ) -> Iterator[tuple[Trial, Trial]]:
        """Without and with the changes, at ever smaller sizes, and at last with checkpointing."""
        plan = self._plan
        for size in dict.fromkeys([point.size, min(point.size, fitting), plan.sizes[0]]):
            yield plan.to_compare(point.but(size), math.lcm(size, samples), *both)
        lean = Setting.of("activation_checkpointing", True)
        yield plan.to_compare(point.but(size), math.lcm(size, samples), *both, lean)

    def _splits_alike(self, winner: Record, fitting: int) -> bool:
        """Whether both sizes make a step of the same samples."""
        plan, point = self._plan, self._plan.point_of(winner)
        counts = [plan.accumulation(size, point.variant) for size in (point.size, fitting)]
        is_known = winner.warnings.keys() & _SPLIT_MATTERS
        return not is_known and all(counts) and plan.splits_alike(winner, fitting)

    def _size_that_runs_untouched(self) -> int:
        """The start's, or if that failed, one at which the start's other settings ran."""
        plan, start = self._plan, self._plan.start_point
        good = (r for r in self._ledger.records if r.ok and r.study and not r.study.fallback)
        points = map(plan.point_of, good)
        return next((point.size for point in points if point.variant == start.variant), start.size)


def _how_it_differs(across: Comparison) -> str:
    gradients, proof = across.maths["gradients"] or 0, across.proof
    if proof and not proof.weights_agree and gradients < _VISIBLE:
        return f"its weights would move otherwise, by {proof.weight_difference:.1%}"
    return f"its gradients would differ by {gradients:.1%}"
