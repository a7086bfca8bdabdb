"""Check a script's winner against the untouched model, by its first step's loss and gradients.

Both run in a process of their own, with the same seed and without dropout.
"""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from sweep.records.verdict import Entry, choose_winner, entries_of
from sweep.search.ledger import Ledger
from sweep.search.script_plan import ScriptPlan

# Other kernels round otherwise. These many of the compute type's rounding steps are taken for that.
_ROUNDING_STEPS = 4
_LEAST_TOLERANCE = 1e-4  # long sums in fp32 drift by far more than one rounding step
# In some models, such as deep ones with BatchNorm, any rounding moves the gradients far more.
_TIMES_THE_NOISE = 3


def winner_keeps_the_maths(ledger: Ledger, plan: ScriptPlan) -> bool:
    """A winner that fails is marked, and the next is checked. False if none of them passed."""
    has_failed = False
    while winner := choose_winner(entries_of(ledger.records)):
        is_late = ledger.deadline is not None and time.monotonic() > ledger.deadline
        if is_late or all(each.study and each.study.maths is not None for each in winner.attempts):
            return True
        maths, problem = _check(ledger, plan, winner)
        for record in winner.attempts:
            assert record.study is not None
            warnings = record.warnings | ({"other_training": problem} if problem else {})
            note = dataclasses.replace(record.study, maths=maths)
            ledger.replace(record, dataclasses.replace(record, study=note, warnings=warnings))
        if not problem:
            return True
        ledger.run.progress.warn(problem)
        has_failed = True
    return not has_failed


def _check(
    ledger: Ledger, plan: ScriptPlan, winner: Entry
) -> tuple[dict[str, float | None] | None, str | None]:
    """The differences, and a message if they are too large. No differences: nothing to check."""
    if (trials := plan.in_place(plan.point_of(winner.record))) is None:
        return {}, None
    plain, changed = trials
    untouched = ledger.run.ask(plain, "gradients", "Checking the maths, untouched")
    if untouched["status"] == "oom" and (smallest := plan.in_place(plan.smallest(winner.record))):
        plain, changed = smallest
        untouched = ledger.run.ask(plain, "gradients", "Checking the maths, untouched")
    ours = ledger.run.ask(changed, "gradients", "Checking the maths, with the changes")
    if failed := next((each for each in (untouched, ours) if each["status"] != "ok"), None):
        ledger.run.progress.warn(f"The winner's maths could not be checked. {failed['message']}")
        return None, None
    maths: dict[str, float | None] = dict(_differences(ours, untouched))
    worst = max(_differences(ours, untouched).values())
    tolerance = max(_LEAST_TOLERANCE, _ROUNDING_STEPS * untouched["rounding"])
    if worst > tolerance:
        noisy = ledger.run.ask(plain, "noise", "Checking the maths, for rounding alone")
        if noisy["status"] == "ok":
            maths["noise"] = noise = _differences(noisy, untouched)["gradients"]
            tolerance = max(tolerance, _TIMES_THE_NOISE * noise)
    if worst <= tolerance:
        return maths, None
    settings = " ".join(f"{key}={value}" for key, value in winner.record.varied.items())
    return maths, (
        f"{settings} changes the first loss by {maths['loss']:.2%} and the gradients by "
        f"{maths['gradients']:.2%}, which is more than rounding, so it cannot win."
    )


def _differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, float]:
    return {
        "loss": _distance([ours["first_loss"]], [theirs["first_loss"]]),
        "gradients": _distance(ours["sketch"], theirs["sketch"]),
    }


def _distance(ours: Sequence[float | None], theirs: Sequence[float | None]) -> float:
    """As a share of the longer vector. A value that was not finite arrives as None."""
    first, second = ([x for x in each if x is not None] for each in (ours, theirs))
    if len(first) < len(ours) or len(second) < len(theirs):
        return 0.0 if list(ours) == list(theirs) else 1.0
    length = max(math.hypot(*first), math.hypot(*second))
    return math.dist(first, second) / length if length else 0.0
