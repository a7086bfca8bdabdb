"""What a study measures once it has a winner: the ends of epochs, and other precisions."""

from sweep.config.overrides import Setting
from sweep.config.request import Trial
from sweep.records.notes import Offer
from sweep.records.record import Record
from sweep.records.verdict import Entry, choose_winner, entries_of
from sweep.search.checking.checks import Checks
from sweep.search.checking.proof import loss_differences
from sweep.search.ledger import Ledger

_WORTH_OFFERING = 1.05  # a smaller gain may be noise, and is not worth another rounding
_EPOCH_ENDS_SECONDS = 15  # beyond a trial's own time; a longer evaluation is not counted


def measure_extras(ledger: Ledger, checks: Checks, start: Entry) -> None:
    plan, winner = ledger.plan, choose_winner(entries_of(ledger.records))
    if winner is None or ledger.is_late:
        return
    if plan.job.has_unseen_epoch_ends(winner.record.facts):
        limit = Setting.of("timeout", winner.record.wall_seconds + _EPOCH_ENDS_SECONDS)
        _time_epoch_ends(ledger, winner, plan.trial(plan.point_of(winner.record), None, limit))
        if start.ok and start.record.varied != winner.record.varied:
            _time_epoch_ends(ledger, start, plan.baseline(limit))
    precisions = plan.job.other_precisions(start.attempts[0].facts) if plan.tune.offers else ()
    note = _latest(ledger, winner).study
    if precisions and note and note.offers is None and not ledger.is_late:
        offers = (_offer(ledger, checks, winner, each) for each in precisions)
        ledger.note(_latest(ledger, winner), offers=tuple(filter(None, offers)))


def _latest(ledger: Ledger, entry: Entry) -> Record:
    """Its first attempt, with the notes that it has by now."""
    return next(each for each in ledger.records if each.place == entry.attempts[0].place)


def _time_epoch_ends(ledger: Ledger, entry: Entry, trial: Trial) -> None:
    record = _latest(ledger, entry)
    if record.study and record.study.epoch_ends is None and not ledger.is_late:
        found = ledger.run.ask(trial, "Timing the end of an epoch", "any", kind="epochs")
        step = entry.seconds_per_step or 0
        ends = (max(0, seconds - steps * step) for seconds, steps in found.get("epoch_ends", ()))
        ledger.note(record, epoch_ends=tuple(ends))


def _offer(ledger: Ledger, checks: Checks, winner: Entry, precision: str) -> Offer | None:
    """Time the winner at `precision`, in the process of its probe. None if that gains little."""
    point, setting = ledger.plan.point_of(winner.record), Setting.of("precision", precision)
    trajectory = checks.trajectory_of(point, setting)
    record = ledger.run.try_out(ledger.plan.trial(point, None, setting), f"Measuring {setting}")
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
