"""What a study measures once it has a winner: the ends of epochs, and other precisions."""

from sweep.config.overrides import Setting
from sweep.records.notes import Offer
from sweep.records.verdict import Entry, choose_winner, entries_of
from sweep.search.checking.checks import Checks
from sweep.search.checking.epoch_ends import EpochEnds
from sweep.search.checking.proof import loss_differences
from sweep.search.ledger import Ledger

_WORTH_OFFERING = 1.05  # a smaller gain may be noise, and is not worth another rounding


def measure_extras(ledger: Ledger, checks: Checks, start: Entry) -> None:
    plan, winner = ledger.plan, choose_winner(entries_of(ledger.records))
    if winner is None or ledger.is_late:
        return
    record = winner.attempts[0]
    if plan.job.has_epochs_of_its_own(record) and plan.job.planned_steps(record.facts):
        EpochEnds(ledger, winner).time_both()
    precisions = plan.job.other_precisions(start.attempts[0].facts) if plan.tune.offers else ()
    note = ledger.latest(record).study
    if precisions and note and note.offers is None and not ledger.is_late:
        offers = (_offer(ledger, checks, winner, each) for each in precisions)
        ledger.note(record, offers=tuple(filter(None, offers)))


def _offer(ledger: Ledger, checks: Checks, winner: Entry, precision: str) -> Offer | None:
    """Time the winner at `precision`, in the process of its probe. None if that gains little."""
    point, setting = ledger.plan.point_of(winner.record), Setting.of("precision", precision)
    trial = ledger.plan.trial(point, None, setting)
    # A probe has no dropout, and so could not share the trial's compilation.
    eagerly = [Setting.of("compile", False)] * trial.spec.compile.enabled
    trajectory = checks.trajectory_of(point, setting, *eagerly)
    record = ledger.run.try_out(trial, f"Measuring {setting}")
    gain = record.rate / winner.rate.value
    if gain < _WORTH_OFFERING or not Entry((record,)).is_sound:
        return None
    own = checks.trajectory_of(point) if trajectory else None
    return Offer(
        overrides=str(setting),
        gain=gain,
        peak_bytes=record.peak_bytes,
        loss_difference=max(loss_differences(trajectory, own)) if trajectory and own else None,
    )
