"""What a study knows beside its winner's rate: the proof, the run's time, offers and slow lines."""

from collections.abc import Sequence
from typing import Any

from sweep.base.sizes import format_size
from sweep.base.text import number
from sweep.job.choose import job_of
from sweep.records.notes import Offer, Proof
from sweep.records.record import SlowLine
from sweep.records.verdict import Entry

from .load import Run


def _noted(entry: Entry, name: str) -> Any:
    notes = (getattr(each.study, name, None) for each in entry.attempts)
    return next((note for note in notes if note is not None), None)


def proof_of(best: Entry) -> Proof | None:
    return _noted(best, "proof")


def offers_of(best: Entry) -> Sequence[Offer]:
    return _noted(best, "offers") or ()


def slow_lines_of(best: Entry) -> Sequence[SlowLine]:
    return next(filter(None, (each.slow_lines for each in best.attempts)), ())


def why_no_proof(best: Entry) -> str | None:
    if proof_of(best):
        return None
    if (maths := _noted(best, "maths")) is None:
        return "it was not compared with the untouched model"
    if "loss" in maths:
        return "only the first step could be compared"
    if maths.get("split") is not None:
        return "another batch size trains otherwise"
    if "split" in maths:
        return "its steps are random, and agree with the start's on average"
    if job_of(best.record).has_our_loop:
        return "it changes nothing in the model, and the built-in loop splits a batch exactly"
    return "it changes nothing that the model computes"


def proof_figure(best: Entry) -> list[tuple[str, str, str]]:
    if not (proof := proof_of(best)):
        return []
    remark = (
        f"losses differ by {proof.loss_difference:.2g} of {proof.loss_allowed:.2g} allowed, the "
        f"weights' movement by {proof.weight_difference:.2g} of {proof.weight_allowed:.2g}"
    )
    if proof.clear_steps < proof.steps:
        hidden = f"from step {proof.clear_steps + 1} on"
        remark += f"; {hidden}, rounding alone hides any fault in the weights"
    if "split" in _noted(best, "maths"):
        remark = f"both at this batch size; {remark}"
    return [("Proof", f"the same over {proof.steps} steps", remark)]


def run_seconds(run: Run) -> dict[str, float | None] | None:
    """From the script's start to its end. `before` is None if the start did not run."""

    def seconds(entry: Entry | None) -> float | None:
        step = entry and entry.seconds_per_step
        return job_of(entry.record).run_seconds(entry.attempts, step) if entry and step else None

    if (after := seconds(run.best)) is None:
        return None
    return {"before": after if run.start_won else seconds(run.baseline), "after": after}


def counts_epoch_ends(best: Entry) -> bool:
    return bool(_noted(best, "epoch_ends"))


def describe_offer(offer: Offer) -> str:
    memory = f", in {format_size(offer.peak_bytes)}" if offer.peak_bytes else ""
    strayed = "its losses could not be compared"
    if offer.loss_difference is not None:
        share = f"{offer.loss_difference:.2%}"
        strayed = f"its losses strayed by {'under 0.01%' if share == '0.00%' else share}"
    return f"{offer.overrides} is {offer.gain:.2f}x as fast as the winner{memory}; {strayed}"


def describe_slow_line(slow: SlowLine, best: Entry) -> str:
    share = slow.seconds_per_step / (best.seconds_per_step or slow.seconds_per_step)
    cost = f"{number(1000 * slow.seconds_per_step)} ms a step ({min(1, share):.0%})"
    return f"{slow.file}:{slow.line}: {cost}. {slow.advice}"
