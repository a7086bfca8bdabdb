"""Compare two ways to run a job, from the same weights, with one seed and no dropout."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sweep.config.request import Trial
from sweep.launch.launcher import Process
from sweep.runs.coordinator import Coordinator
from sweep.search.checking.same_steps import has_random_steps, why_steps_differ

Fields = Mapping[str, Any]  # what a worker sent
Maths = dict[str, float | None]  # as in `StudyNote`
_PARTS = ("loss", "gradients", "buffers")
# Other kernels round otherwise. These many of the compute type's rounding steps are taken for that.
_ROUNDING_STEPS = 4
_LEAST_TOLERANCE = 1e-4  # long sums in fp32 drift by far more than one rounding step
# In some models, such as deep ones with BatchNorm, any rounding moves the gradients far more.
_TIMES_THE_NOISE = 3
_RANDOM_STEPS = 8  # fewer show little where they are random
_LONG_EPOCH_STEPS = 100  # its short last step is then under 1% of the training


class Unchecked(Exception):
    """One of the two could not run."""


class Comparison(NamedTuple):
    maths: Maths
    is_same: bool

    def describe(self) -> str:
        loss, gradients, buffers = (self.maths[part] for part in _PARTS)
        return (
            f"the first loss by {loss:.2%}, the gradients by {gradients:.2%} and the buffers by "
            f"{buffers:.2%}. That is more than rounding"
        )


class Probes:
    """Each trial is run once, however often it is compared. `parts` go into each order."""

    def __init__(self, run: Coordinator, process: Process = "own", **parts: Any) -> None:
        self._process = process
        self._run = run
        self._first: Trial | None = None
        self._parts: dict[str, Any] = {"probe_steps": _RANDOM_STEPS} | parts
        self._answers: dict[tuple[object, ...], Fields] = {}
        examples, samples = self._parts.get("ragged_epoch", (0, 1))
        self._is_epoch_long = examples >= _LONG_EPOCH_STEPS * samples

    def maths(self, pairs: Iterable[tuple[Trial, Trial]]) -> Comparison:
        """Compare the first pair whose untouched side fits the device."""
        for untouched, changed in pairs:
            if found := self.first_step(untouched, changed):
                return found
        raise Unchecked("The untouched model does not fit, even at the smallest batch.")

    def first_step(self, untouched: Trial, changed: Trial) -> Comparison | None:
        """None if the untouched model does not fit."""
        if (answers := self._both(untouched, changed)) is None:
            return None
        theirs, ours = answers
        found = differences(ours, theirs)
        worst, allowed = max(found.values()), tolerance(theirs)
        if worst > allowed and (noisy := self._noisy(untouched)):
            found["noise"] = differences(noisy, theirs)["gradients"]
            allowed = tolerance(theirs, found["noise"])
        return Comparison(dict(found), worst <= allowed)

    def why_split_matters(self, untouched: Trial, other: Trial) -> str | None:
        """For a script at two batch sizes."""
        if (answers := self._both(untouched, other)) is None:
            raise Unchecked("The untouched model does not fit.")
        theirs, ours = answers
        if self._parts["probe_steps"] < _RANDOM_STEPS and any(map(has_random_steps, answers)):
            self._parts["probe_steps"], self._answers = _RANDOM_STEPS, {}
            return self.why_split_matters(untouched, other)

        def allowed(measures_rounding: bool) -> float:
            noisy = self._noisy(untouched) if measures_rounding else None
            pairs = zip(noisy["steps"], theirs["steps"], strict=False) if noisy else ()
            sketches = ((a["gradients"], b["gradients"]) for a, b in pairs)
            noise = max((_distance(a, b) for a, b in sketches if a and b), default=0.0)
            return tolerance(theirs, noise)

        return why_steps_differ(ours, theirs, allowed=allowed, is_epoch_long=self._is_epoch_long)

    def repeats_itself(self) -> bool:
        """Whether the first probe, made once more, still trains alike."""
        untouched = self._first
        assert untouched is not None
        is_simple = not self.follows_steps(untouched)
        return is_simple or not self.why_split_matters(untouched, _again(untouched))

    def fits(self, untouched: Trial) -> bool:
        return bool(self._ask(untouched, "untouched")["status"] != "oom")

    def follows_steps(self, untouched: Trial) -> bool:
        """Whether its probe tells of several steps, as `why_split_matters` needs."""
        return "steps" in self._ask(untouched, "untouched")

    def is_random(self, untouched: Trial) -> bool:
        """Whether its step drew random numbers, even without dropout."""
        return bool(self._ask(untouched, "untouched").get("draws_random_numbers"))

    def _both(self, untouched: Trial, changed: Trial) -> tuple[Fields, Fields] | None:
        if not self.fits(untouched):
            return None
        theirs = self._ask(untouched, "untouched")
        if theirs["status"] != "ok":
            raise Unchecked(theirs["message"])
        # Only compiled code must be told to draw as eager code does.
        draws = self.is_random(untouched) and changed.spec.compile.enabled
        ours = self._ask(changed, "with the changes", draws_random_numbers=draws)
        if ours["status"] != "ok":
            raise Unchecked(ours["message"])
        return theirs, ours

    def _noisy(self, untouched: Trial) -> Fields | None:
        if self._process == "any":  # other data would pass for rounding, and excuse anything
            first, again = (self._ask(each, "untouched") for each in (untouched, _again(untouched)))
            if again["status"] != "ok" or max(differences(again, first).values()) > tolerance(
                first
            ):
                raise Unchecked("The running process does not begin again from the same state.")
        answer = self._ask(untouched, "for rounding alone", kind="noise")
        return answer if answer["status"] == "ok" else None

    def _ask(
        self, trial: Trial, what: str, kind: str = "gradients", draws_random_numbers: bool = False
    ) -> Fields:
        key = repr(trial.config), kind, draws_random_numbers
        self._first = self._first or trial
        if key not in self._answers:
            parts = self._parts | {"kind": kind, "draws_random_numbers": draws_random_numbers}
            self._answers[key] = self._run.ask(
                trial, f"Checking the maths, {what}", self._process, **parts
            )
        return self._answers[key]


def _again(trial: Trial) -> Trial:
    """With a label, so that it is run once more."""
    return dataclasses.replace(trial, config=trial.config | {"again": True})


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
