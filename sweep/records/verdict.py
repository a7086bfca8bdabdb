"""From attempts to configurations, and from configurations to a winner."""

import functools
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from sweep.base.stats import Estimate, mean_interval, ratio_interval
from sweep.records.record import Record

TIE = 0.01  # of finalists this close, the simplest wins, and then the one with less memory
SMALL_BATCH_TOLERANCE = 0.02  # what a smaller global batch may cost, if the user left it open
SAME_MEMORY = 1.01  # peaks this close count as equal
FEWEST_TO_WIN = 2  # confirmations, unless the user allows fewer
_FAR_FASTER = 1.25  # far beyond the drift of a host-bound run
_WIDEST_TIE = 0.03  # however noisy the rates are, a change that gains this much is kept
Key = TypeVar("Key")


class Standing(NamedTuple):
    """What a winner is chosen by."""

    rate: float
    changes: int  # settings that differ from the start's, beside the size
    peak_bytes: float
    error: float = 0.0  # the rate's standard error, as a share of it
    samples: float = 0  # in a step; only where the user left the global batch open


def preferred(standings: Mapping[Key, Standing]) -> Key:
    fastest = max(standings.values(), key=lambda each: each.rate)

    def ties(each: Standing) -> bool:
        margin = SMALL_BATCH_TOLERANCE if each.samples else TIE
        if each.changes < fastest.changes:  # a gain that is lost in the noise counts as none
            margin = max(margin, min(_WIDEST_TIE, math.hypot(each.error, fastest.error)))
        return each.rate >= fastest.rate * (1 - margin)

    tied = {key: each for key, each in standings.items() if ties(each)}
    simplest = min((each.samples, each.changes) for each in tied.values())
    tied = {key: each for key, each in tied.items() if (each.samples, each.changes) == simplest}
    least = min(each.peak_bytes for each in tied.values())
    lean = (key for key, each in tied.items() if each.peak_bytes <= least * SAME_MEMORY)
    return max(lean, key=lambda key: tied[key].rate)


@dataclass(frozen=True)
class Entry:
    """One configuration's attempts on one kind of device."""

    attempts: tuple[Record, ...]

    @functools.cached_property
    def record(self) -> Record:
        """The attempt that speaks for all: a failure if there is one, else the median."""
        failed = [record for record in self.attempts if not record.ok]
        by_rate = sorted(self.attempts, key=lambda record: record.rate)
        return failed[0] if failed else by_rate[len(by_rate) // 2]

    @property
    def ok(self) -> bool:
        return self.record.ok

    @functools.cached_property
    def counted(self) -> tuple[Record, ...]:
        """The attempts that its figures come from. A start that is too slow would inflate gains."""
        is_start = self.attempts[0].role == "baseline"
        return self.attempts[1:] if is_start and self.started_slowly else self.attempts

    @property
    def rates(self) -> list[float]:
        return [record.rate for record in self.counted]

    @functools.cached_property
    def rate(self) -> Estimate:
        return mean_interval(self.rates) if self.ok else Estimate(0.0)

    def rate_in(self, unit: str) -> float:
        """The mean throughput in tokens or samples, where runs of both kinds share an axis."""
        return statistics.fmean(record.per_second(unit) or 0.0 for record in self.counted)

    def mean(self, figure: str) -> float | None:
        """One of `Record`'s figures, over the same attempts as `rate`."""
        values = [getattr(record, figure) for record in self.counted]
        return statistics.fmean(values) if self.ok and None not in values else None

    @property
    def seconds_per_step(self) -> float | None:
        """At the mean rate, so that the two figures agree."""
        work = [record.per_step(record.unit) or 0.0 for record in self.counted]
        return statistics.fmean(work) / self.rate.value if self.rate.value else None

    @property
    def peak_bytes(self) -> int | None:
        return max(filter(None, (record.peak_bytes for record in self.attempts)), default=None)

    @property
    def promised_bytes(self) -> int | None:
        """The peak with the ends of epochs, which are tried for a winner and not for its rivals."""
        ends = (record.study.epoch_peak_bytes for record in self.attempts if record.study)
        return max(filter(None, (self.peak_bytes, *ends)), default=None)

    @property
    def card(self) -> str:
        return str(self.record.environment.get("device", ""))

    @property
    def warnings(self) -> dict[str, str]:
        return {name: text for record in self.attempts for name, text in record.warnings.items()}

    @property
    def leaks(self) -> bool:
        return self.ok and all(record.memory and record.memory.grows for record in self.attempts)

    @property
    def creeps(self) -> bool:
        """Its memory rose at every reading of every attempt, however little."""
        return self.ok and all(record.memory and record.memory.growth for record in self.attempts)

    @property
    def retried(self) -> bool:
        counted = any(record.memory and record.memory.allocator_retries for record in self.attempts)
        return counted or "allocator_retries" in self.warnings

    @property
    def doubts(self) -> list[str]:
        """Why a long run could not rely on it, although it ran."""
        found = {
            "its memory grows from step to step": self.leaks,
            "its allocator had to retry": self.retried,
            "it compiled again while it was timed": "recompiled" in self.warnings,
            "it does not train as the start does": "other_training" in self.warnings,
            "its maths could not be checked": "unchecked" in self.warnings,
        }
        return [doubt for doubt, applies in found.items() if applies]

    @property
    def is_sound(self) -> bool:
        return self.ok and not self.doubts

    @property
    def is_checked(self) -> bool:
        return any(record.study and record.study.maths is not None for record in self.attempts)

    @property
    def awaits_check(self) -> bool:
        notes = (record.study for record in self.attempts if record.study)
        return not self.is_checked and any(note.awaits_check for note in notes)

    def loses_to(self, start: "Entry | None") -> bool:
        """Whether this finalist is slower than a start that could be recommended in its place."""
        note = self.attempts[-1].study
        if not (start and start.is_sound and note and note.must_beat_start):
            return False
        return self.record.varied != start.record.varied and self.rate.value < start.rate.value

    @property
    def started_slowly(self) -> bool:
        """Whether later attempts were far faster than the first, as after a cold file cache."""
        return self.ok and self.record.rate > self.attempts[0].rate * _FAR_FASTER

    @property
    def standing(self) -> Standing:
        rates, note = self.rates, self.record.study
        error = statistics.stdev(rates) / math.sqrt(len(rates)) if len(rates) > 1 else 0.0
        is_open = note is not None and note.prefer_small_batch
        return Standing(
            rate=self.rate.value,
            changes=note.changes if note else 0,
            peak_bytes=self.peak_bytes or 0,
            error=error / self.rate.value,
            samples=(self.record.per_step("samples") or 0) if is_open else 0,
        )

    def over(self, other: "Entry") -> Estimate:
        return ratio_interval(self.rates, other.rates)


def entries_of(records: Iterable[Record]) -> list[Entry]:
    """An interrupted attempt counts only for a trial that has no finished one."""
    by_trial: dict[int, list[Record]] = {}
    for record in records:
        by_trial.setdefault(record.trial, []).append(record)
    entries = []
    for attempts in by_trial.values():
        finished = [record for record in attempts if record.finished] or attempts[-1:]
        if finished[0].role == "train":
            finished = attempts[-1:]
        cards = [record.environment.get("device") for record in finished]
        known = [card for card in dict.fromkeys(cards) if card] or [None]
        for card in known:
            own = (r for r, c in zip(finished, cards, strict=True) if c in (card, None))
            entries.append(Entry(tuple(own)))
    return entries


def choose_winner(entries: Iterable[Entry]) -> Entry | None:
    """The finalist to recommend. There is none until the best one's maths has been checked."""
    best = best_finalist(entries)
    return None if best is None or best.awaits_check else best


def best_finalist(entries: Iterable[Entry]) -> Entry | None:
    """By confirmations alone. Screening figures never count: they favour the lucky."""
    judged = [entry for entry in entries if entry.record.role in ("baseline", "confirm")]
    start = next((entry for entry in judged if entry.record.role == "baseline"), None)
    # A leak for each micro-batch is smaller with fewer of them, but it is the same leak.
    leaky = any(entry.leaks for entry in judged)
    finalists = [
        entry
        for entry in judged
        if entry.record.role == "confirm"
        and entry.is_sound
        and not (leaky and entry.creeps)
        and not entry.loses_to(start)
        and len(entry.attempts) >= _attempts_needed(entry.record)
    ]
    if not finalists:
        return None
    return finalists[preferred(dict(enumerate(entry.standing for entry in finalists)))]


def _attempts_needed(record: Record) -> int:
    config = record.config
    repeats: int = config["repeats"] or config["tune"]["repeats"]
    return 1 if config["time_budget"] else min(FEWEST_TO_WIN, repeats)
