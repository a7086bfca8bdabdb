"""Check a winner against the untouched model, by its first step's loss, gradients and buffers.

Both run in a process of their own, with the same seed and without dropout.
"""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from sweep.base.errors import BadInput
from sweep.config.request import Trial
from sweep.records.record import Record
from sweep.records.verdict import choose_winner, entries_of
from sweep.search.ledger import Ledger
from sweep.search.space import Point

Fields = Mapping[str, Any]  # what a worker sent
Maths = dict[str, float | None]  # as in `StudyNote`
_PARTS = ("loss", "gradients", "buffers")
# Other kernels round otherwise. These many of the compute type's rounding steps are taken for that.
_ROUNDING_STEPS = 4
_LEAST_TOLERANCE = 1e-4  # long sums in fp32 drift by far more than one rounding step
# In some models, such as deep ones with BatchNorm, any rounding moves the gradients far more.
_TIMES_THE_NOISE = 3
_SPLIT_MATTERS = {"batch_norm", "split_changes_loss"}  # warnings


class _Unchecked(Exception):
    """One of the two could not run."""


def winner_that_changes_the_maths(ledger: Ledger) -> Point | None:
    """Check the winner, and note the result in its records. One that fails can no longer win."""
    winner = choose_winner(entries_of(ledger.records))
    is_late = ledger.deadline is not None and time.monotonic() > ledger.deadline
    if not winner or is_late or all(r.study and r.study.maths is not None for r in winner.attempts):
        return None
    try:
        maths, is_same = _Check(ledger, winner.record).run()
    except (_Unchecked, BadInput) as error:
        ledger.run.progress.warn(f"The winner's maths could not be checked. {error}")
        return None
    warnings = {}
    if not is_same:
        settings = " ".join(f"{key}={value}" for key, value in winner.record.varied.items())
        warnings["other_training"] = (
            f"{settings} changes the first loss by {maths['loss']:.2%}, the gradients by "
            f"{maths['gradients']:.2%} and the buffers by {maths['buffers']:.2%}. That is more "
            "than rounding, so it cannot win."
        )
        ledger.run.progress.warn(warnings["other_training"])
    for record in winner.attempts:
        assert record.study is not None
        note = dataclasses.replace(record.study, maths=maths)
        revised = dataclasses.replace(record, study=note, warnings=record.warnings | warnings)
        ledger.replace(record, revised)
    return None if is_same else ledger.plan.point_of(winner.record)


class _Check:
    def __init__(self, ledger: Ledger, winner: Record) -> None:
        self._plan, self._run, self._winner = ledger.plan, ledger.run, winner
        self._point = self._plan.point_of(winner)
        self._fitting_size = _size_that_runs_untouched(ledger)
        # Both sizes divide this, and both accumulate.
        self._samples = 2 * math.lcm(self._point.size, self._fitting_size)
        self._answers: dict[tuple[object, ...], Fields] = {}

    def run(self) -> tuple[Maths, bool]:
        """The differences, and whether they are rounding. There are none if nothing was changed.

        One size is known to fit and the winner's is compiled, so those two are tried first.
        """
        size, fitting = self._point.size, self._fitting_size
        plain, changed = self._trials(size)
        has_changes = plain.config != changed.config
        # A user's loss may be the same for a split batch, and still have other gradients.
        spec = self._plan.start.spec
        is_in_doubt = has_changes or spec.script is not None or spec.model.runs_user_code
        split: Maths = {}
        may_split = is_in_doubt and size != fitting and self._splits_alike()
        if may_split and (found := self._compare(fitting, size)):
            if found[1]:
                return found
            # Each size draws other random numbers. Our own trials judge such a loss by its mean.
            is_chance = not spec.script and _is_random(self._untouched(fitting))
            split = {"split": None if is_chance else found[0]["gradients"]}
        if not has_changes:
            return split, True
        for same in dict.fromkeys([size, min(size, fitting), self._plan.leanest_size(None).size]):
            if found := self._compare(same, same):
                return (found[0] | split, True) if found[1] else found
        raise _Unchecked("The untouched model does not fit, even at the smallest batch.")

    def _splits_alike(self) -> bool:
        """Whether both sizes make a step of the same samples."""
        plan, point = self._plan, self._point
        sizes = point.size, self._fitting_size
        counts = [plan.accumulation(size, point.variant) for size in sizes]
        if self._winner.warnings.keys() & _SPLIT_MATTERS or not (counts[0] and counts[1]):
            return False
        if plan.start.spec.script:
            return counts[0] * point.size == counts[1] * self._fitting_size
        # `Workload.batch` and streams give each size other samples. Neither has workers to search.
        has_indices = bool(self._winner.facts and self._winner.facts.worker_counts)
        return has_indices or not plan.start.spec.model.runs_user_code

    def _compare(self, plain_size: int, size: int) -> tuple[Maths, bool] | None:
        """None if the untouched model does not fit."""
        untouched, changed = self._untouched(plain_size), self._trials(size)[1]
        if untouched["status"] == "oom":
            return None
        ours = self._ask(changed, "with the changes", draws_random_numbers=_is_random(untouched))
        if failed := next((each for each in (untouched, ours) if each["status"] != "ok"), None):
            raise _Unchecked(failed["message"])
        found = differences(ours, untouched)
        worst, allowed = max(found.values()), tolerance(untouched)
        if worst > allowed:
            noisy = self._ask(self._trials(plain_size)[0], "for rounding alone", kind="noise")
            if noisy["status"] == "ok":
                found["noise"] = differences(noisy, untouched)["gradients"]
                allowed = tolerance(untouched, found["noise"])
        return dict(found), worst <= allowed

    def _untouched(self, size: int) -> Fields:
        return self._ask(self._trials(size)[0], "untouched")

    def _trials(self, size: int) -> tuple[Trial, Trial]:
        return self._plan.to_compare(self._point.but(size), math.lcm(size, self._samples))

    def _ask(self, trial: Trial, what: str, kind: str = "gradients", **parts: Any) -> Fields:
        key = trial.command, kind, *parts.values()
        if key not in self._answers:
            label = f"Checking the maths, {what}"
            self._answers[key] = self._run.ask(trial, label, kind=kind, **parts)
        return self._answers[key]


def _is_random(answer: Fields) -> bool:
    """Whether its step drew random numbers, even without dropout."""
    return bool(answer.get("draws_random_numbers"))


def _size_that_runs_untouched(ledger: Ledger) -> int:
    """The start's, or if that failed, one at which the start's other settings ran."""
    plan, start = ledger.plan, ledger.plan.start_point
    good = (each for each in ledger.records if each.ok and each.study and not each.study.way_out)
    points = map(plan.point_of, good)
    return next((point.size for point in points if point.variant == start.variant), start.size)


def tolerance(untouched: Fields, noise: float = 0.0) -> float:
    rounding: float = untouched["rounding"]
    return max(_LEAST_TOLERANCE, _ROUNDING_STEPS * rounding, _TIMES_THE_NOISE * noise)


def differences(ours: Fields, theirs: Fields) -> dict[str, float]:
    return {part: _distance(ours[part], theirs[part]) for part in _PARTS}


def _distance(ours: Sequence[float | None], theirs: Sequence[float | None]) -> float:
    """As a share of the longer vector. A value that was not finite arrives as None."""
    first, second = ([x for x in each if x is not None] for each in (ours, theirs))
    if len(first) < len(ours) or len(second) < len(theirs) or len(first) != len(second):
        return 0.0 if list(ours) == list(theirs) else 1.0
    length = max(math.hypot(*first), math.hypot(*second))
    return math.dist(first, second) / length if length else 0.0
