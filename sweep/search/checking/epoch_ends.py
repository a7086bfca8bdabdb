"""Take a plain loop through the ends of its epochs, where it does what no trial has seen."""

from sweep.config.overrides import Setting
from sweep.config.request import Trial
from sweep.job.space import Point
from sweep.records.verdict import Entry
from sweep.search.checking.proof import Fields
from sweep.search.ledger import Ledger

_SECONDS = 15  # beyond a trial's own time; a longer evaluation is not waited for
_OF_THE_PEAK = ("epoch_peak_bytes", "has_evaluated")


class EpochEnds:
    def __init__(self, ledger: Ledger, finalist: Entry) -> None:
        self._ledger, self._finalist, self._plan = ledger, finalist, ledger.plan
        self._point, baseline = self._plan.point_of(finalist.record), self._plan.baseline()
        self._start = ledger.entry("baseline", baseline)
        self._is_the_start = finalist.record.varied == baseline.varied

    def crash(self) -> str | None:
        """How the finalist fails there, if the start does not. Short epochs may upset both."""
        if self._is_the_start or not self._plan.job.has_epochs_of_its_own(self._finalist.record):
            return None
        crash = _crash_in(self._time(self._finalist, self._trial(self._point)))
        if crash is None or _got_through(found := self._time_the_start()):
            return crash
        if found.get("message") != crash or found.get("status") == "oom":
            self._ledger.run.progress.warn(
                f"The winner failed at the end of a shortened epoch ({crash.rstrip('.')}). The "
                "start did not get through one either, so the settings may not be the cause."
            )
        return None

    def culprit(self) -> tuple[str, str] | None:
        """The first of its changes that also crashes alone. None if its batch size does."""
        start = self._plan.start_point
        plain = start.but(self._point.size)
        if plain != start and self._crashes(plain):
            return None
        for key, label in (each for each in self._point.variant if each not in start.variant):
            if (alone := plain.but(None, **{key: label})) == self._point or self._crashes(alone):
                return key, label
        return None

    def _crashes(self, point: Point) -> bool:
        return bool(_crash_in(self._ask(self._trial(point))))

    def time_both(self) -> None:
        """Note how long the ends take, where that is still unknown."""
        if not self._is_timed(self._finalist):
            self._time(self._finalist, self._trial(self._point))
        start = self._start
        if start and start.ok and not (self._is_the_start or self._is_timed(start)):
            self._time_the_start()

    def _trial(self, point: Point) -> Trial:
        return self._plan.trial(point, None, _limit_for(self._finalist))

    def _time_the_start(self) -> Fields:
        assert self._start is not None
        return self._time(self._start, self._plan.baseline(_limit_for(self._start, self._finalist)))

    def _is_timed(self, entry: Entry) -> bool:
        note = self._ledger.latest(entry.attempts[0]).study
        return note is None or note.epoch_ends is not None

    def _time(self, entry: Entry, trial: Trial) -> Fields:
        if found := self._ask(trial):
            step, timed = entry.seconds_per_step or 0, found.get("epoch_ends", ())
            ends = () if _has_failed(found) else (max(0, took - n * step) for took, n in timed)
            self._ledger.note(entry.attempts[0], epoch_ends=tuple(ends))
            if not _has_failed(found):
                seen = {key: found[key] for key in _OF_THE_PEAK if key in found}
                for attempt in entry.attempts:
                    self._ledger.note(attempt, **seen)
        return found

    def _ask(self, trial: Trial) -> Fields:
        if self._ledger.is_late:
            return {}
        return self._ledger.run.ask(trial, "Trying the end of an epoch", "any", kind="epochs")


def _limit_for(*entries: Entry) -> Setting:
    return Setting.of("timeout", max(each.record.wall_seconds for each in entries) + _SECONDS)


def _got_through(found: Fields) -> bool:
    """A script may expect a short batch only in an epoch's last place, and ours comes earlier."""
    may_be_ours = found.get("has_shortened_a_batch") and found.get("status") != "oom"
    return bool(may_be_ours) or found.get("status") == "ok"


def _has_failed(found: Fields) -> bool:
    return found.get("status") in ("error", "oom") and not _got_through(found)


def _crash_in(found: Fields) -> str | None:
    """A script may count on every batch of an evaluation, and a long one is cut short."""
    may_be_ours = found.get("status") == "error" and found.get("has_cut_evaluation")
    return found["message"] if _has_failed(found) and not may_be_ours else None
