"""Compare two ways to run a job, from the same weights, with one seed and no dropout."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sweep.config.request import Trial
from sweep.launch.launcher import Process
from sweep.records.notes import Proof
from sweep.runs.coordinator import Coordinator
from sweep.search.checking.proof import Fields, distance, proof_of, tolerance
from sweep.search.checking.same_steps import has_random_steps, why_steps_differ

Maths = dict[str, float | None]  # as in `StudyNote`
_PARTS = ("loss", "gradients", "buffers")
_NOISY_RUNS = 2  # rounding may happen to matter little in one
_RANDOM_STEPS = 8  # fewer show little where they are random
_LONG_EPOCH_STEPS = 100  # its short last step is then under 1% of the training


class Unchecked(Exception):
    """One of the two could not run."""


class Comparison(NamedTuple):
    maths: Maths
    is_same: bool
    proof: Proof | None = None
    crash: str | None = None  # of the changed run alone

    def describe(self) -> str:
        """It follows "would"."""
        if self.crash:
            return f"make the script fail later on ({self.crash.rstrip('.')})"
        if (proof := self.proof) and not proof.holds:
            return (
                f"change the losses by {proof.loss_difference:.2%} and the weights' movement by "
                f"{proof.weight_difference:.2%} within {proof.steps} steps, "
                "which is more than rounding"
            )
        loss, gradients, buffers = (self.maths[part] for part in _PARTS)
        return (
            f"change the first loss by {loss:.2%}, the gradients by {gradients:.2%} and the "
            f"buffers by {buffers:.2%}, which is more than rounding"
        )


class Probes:
    """Each trial is run once, however often it is compared. `parts` go into each order."""

    def __init__(self, run: Coordinator, process: Process = "own", **parts: Any) -> None:
        self.process = process
        self._run = run
        self._first: Trial | None = None
        self._parts: dict[str, Any] = {"probe_steps": _RANDOM_STEPS} | parts
        self._answers: dict[tuple[object, ...], Fields] = {}
        examples, samples = self._parts.get("ragged_epoch") or (0, 1)
        self._is_epoch_long = examples >= _LONG_EPOCH_STEPS * samples

    def maths(self, pairs: Iterable[tuple[Trial, Trial]]) -> Comparison:
        """Compare the first pair whose untouched side fits the device."""
        for untouched, changed in pairs:
            if found := self.compare(untouched, changed):
                return found
        raise Unchecked("The untouched model does not fit, even at the smallest batch.")

    def compare(
        self, untouched: Trial, changed: Trial, *, across_sizes: bool = False
    ) -> Comparison | None:
        """None if the untouched model does not fit."""
        if (answers := self._both(untouched, changed)) is None:
            return None
        theirs, ours = answers
        if crash := _crash_alone(ours, theirs):
            return Comparison({**differences(ours, theirs)}, is_same=False, crash=crash)
        draws_otherwise = across_sizes and "steps" in theirs and has_random_steps(theirs)
        seeds = range(0 if draws_otherwise else _NOISY_RUNS)  # rounding could not explain that
        noisy = (self._noisy(untouched, seed) for seed in seeds)
        return compared(ours, theirs, filter(None, noisy))

    def trajectory_of(self, trial: Trial, what: str) -> Fields | None:
        answer = self._ask(trial, what)
        return answer if answer["status"] == "ok" and answer["trajectory"] else None

    def why_split_matters(self, untouched: Trial, other: Trial) -> str | None:
        """For a script at two batch sizes."""
        if (answers := self._both(untouched, other)) is None:
            raise Unchecked("The untouched model does not fit.")
        theirs, ours = answers
        if crash := _crash_alone(ours, theirs):
            return f"the script would fail ({crash.rstrip('.')})"
        if self._parts["probe_steps"] < _RANDOM_STEPS and any(map(has_random_steps, answers)):
            self._parts["probe_steps"], self._answers = _RANDOM_STEPS, {}
            return self.why_split_matters(untouched, other)

        def allowed(measures_rounding: bool) -> float:
            noisy = self._noisy(untouched) if measures_rounding else None
            pairs = zip(noisy["steps"], theirs["steps"], strict=False) if noisy else ()
            sketches = ((a["gradients"], b["gradients"]) for a, b in pairs)
            noise = max((distance(a, b) for a, b in sketches if a and b), default=0.0)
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

    def has_random_steps(self, untouched: Trial) -> bool:
        """Whether a script draws random numbers for whole batches."""
        return has_random_steps(self._ask(untouched, "untouched"))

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

    def _noisy(self, untouched: Trial, seed: int = 0) -> Fields | None:
        if self.process == "any" and not self._begins_alike(untouched):
            raise Unchecked("The running process does not begin again from the same state.")
        answer = self._ask(untouched, "for rounding alone", kind="noise", noise_seed=seed)
        return answer if answer["status"] == "ok" else None

    def _begins_alike(self, untouched: Trial) -> bool:
        """Other data or state would pass for rounding. All but the optimizer's show in one step."""
        first = self._ask(untouched, "untouched")
        again = self._ask(untouched, "untouched", probe_steps=1, proof_steps=0)
        is_ok = again["status"] == "ok" and not again.get("has_old_state")
        return is_ok and compared(again, first, iter(())).is_same

    def _ask(self, trial: Trial, what: str, **given: Any) -> Fields:
        given = {"kind": "gradients", "draws_random_numbers": False} | given
        self._first = self._first or trial
        if (key := (repr(trial.config), *given.items())) not in self._answers:
            answer = self._run.ask(
                trial, f"Checking the maths, {what}", self.process, **self._parts | given
            )
            if answer.get("has_result") and answer["status"] != "ok":  # its steps up to there count
                answer |= {"status": "ok", "crash": answer["message"]}
            self._answers[key] = answer
        return self._answers[key]


def _crash_alone(ours: Fields, theirs: Fields) -> str | None:
    return None if theirs.get("crash") else ours.get("crash")


def _again(trial: Trial) -> Trial:
    """With a label, so that it is run once more."""
    return dataclasses.replace(trial, config=trial.config | {"again": True})


def differences(ours: Fields, theirs: Fields) -> dict[str, float]:
    return {part: distance(ours[part], theirs[part]) for part in _PARTS}


def compared(ours: Fields, theirs: Fields, noisy: Iterator[Fields]) -> Comparison:
    """Runs that differ by rounding alone are drawn from `noisy` only while they are needed."""
    found, runs = differences(ours, theirs), list[Fields]()
    while True:
        noise = max((differences(each, theirs)["gradients"] for each in runs), default=0.0)
        proof, starts_alike = (
            proof_of(ours, theirs, runs),
            max(found.values()) <= tolerance(theirs, noise),
        )
        is_same = starts_alike and (proof is None or proof.holds)
        if is_same or (run := next(noisy, None)) is None:
            return Comparison({**found, **({"noise": noise} if runs else {})}, is_same, proof)
        runs.append(run)
