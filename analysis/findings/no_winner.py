"""Word the answer of a run that has no winner: why not, and what comes nearest."""

import statistics
from collections import Counter

from sweep.base.sizes import format_size
from sweep.base.text import number
from sweep.records.notes import Fallback
from sweep.records.verdict import Entry

from ..blocks import Headline, counted, settings_of
from ..load import Run
from .diagnosis import main_limit
from .insight import memory_figure
from .ranking import screened_rate, unconfirmed_leader

_UNCONFIRMED = (
    "The study ended before a setting was confirmed and checked. "
    "The same command with the same out= goes on; raise time_budget if it ran out."
)
NOTHING_SEARCHED = (
    "A limit ended the search early, before it had tried anything but the starting settings. To "
    "look for faster ones, raise time_budget or tune.max_trials, and give the same out=."
)


def hold_sentences(run: Run) -> list[str]:
    holds = (record.study.hold for record in run.records if record.study)
    return [hold.describe() for hold in holds if hold][:1]


def headline_without_best(run: Run) -> Headline:
    if run.kind == "grid" and not run.comparable:
        sentences = []
        for card, unit in dict.fromkeys((e.card, e.record.unit) for e in run.entries if e.ok):
            group = [e for e in run.entries if e.ok and (e.card, e.record.unit) == (card, unit)]
            top = max(group, key=lambda entry: (entry.is_sound, entry.rate.value))
            sentences.append(f"On {card}: {settings_of(top)}, {number(top.rate.value)} {unit}/s.")
        return Headline(title="Fastest of each kind", sentences=sentences, warnings=run.warnings)
    if _why_no_best(run) == _UNCONFIRMED and (leader := unconfirmed_leader(run)):
        return _unconfirmed(run, leader)
    title = "No recommendation" if any(entry.ok for entry in run.entries) else "No trial succeeded"
    sentences = [_why_no_best(run), *hold_sentences(run)]
    tried = [(entry, fallback) for entry in run.entries if (fallback := _fallback(entry))]
    fitting = [(entry, fallback) for entry, fallback in tried if entry.is_sound]
    if fitting:
        entry, fallback = fitting[-1]
        need, verb = (
            format_size(entry.peak_bytes or 0),
            "keeps" if fallback.keeps_maths else "changes",
        )
        sentences += [
            f"The mildest fallback that fits is {fallback.changes}. It needs {need}, and {verb} "
            "the maths."
        ]
        return Headline(
            title=title, sentences=sentences, warnings=run.warnings, command=fallback.command
        )
    if tried:
        sentences.append(f"No fallback fits either; the last was {tried[-1][1].changes}.")
    return Headline(title=title, sentences=sentences, warnings=run.warnings)


def _unconfirmed(run: Run, leader: Entry) -> Headline:
    record, start, rate = leader.record, run.baseline, screened_rate(leader)
    basis = "confirmed" if record.role == "confirm" else "unconfirmed"
    if leader.awaits_check:
        basis += f" in {counted(len(leader.attempts), 'attempt')}, maths not checked"
    figures = [("Throughput", f"{number(rate)} {record.unit}/s", basis)]
    is_alone = not any(each.finished and each.role == "screen" for each in run.records)
    figures += memory_figure(leader)
    if start and start.ok and start is not leader:
        remark = f"from {number(start.rate.value)} {record.unit}/s"
        figures.append(("Gain over the start", f"{rate / start.rate.value:.2f}x", remark))
    return Headline(
        title="Not searched" if is_alone else "Best so far, unconfirmed",
        settings=settings_of(leader),
        figures=figures,
        sentences=[NOTHING_SEARCHED if is_alone else _UNCONFIRMED, *hold_sentences(run)],
        limit=main_limit(run, leader),
        warnings=[*run.warnings, *leader.warnings.values()],
        command=(record.study and record.study.real_command) or record.command,
    )


def _fallback(entry: Entry) -> Fallback | None:
    return entry.record.study.fallback if entry.record.study else None


def _why_no_best(run: Run) -> str:
    if run.damage and run.kind == "tune":
        return "A damaged record leaves the study without a winner. An earlier best.yaml is kept."
    entries = [entry for entry in run.entries if not _fallback(entry)]
    judged = [e for e in entries if e.ok and e.record.role in ("confirm", "grid")]
    if any(entry.creeps for entry in judged):
        judged += [entry for entry in entries if entry.record.role == "baseline" and entry.leaks]
    is_waiting = any(entry.is_sound and entry.awaits_check for entry in judged)
    if (doubted := [entry for entry in judged if entry.doubts]) and not is_waiting:
        doubtful = max(doubted, key=lambda entry: entry.rate.value)
        reason = f"{settings_of(doubtful)} ran, but {' and '.join(doubtful.doubts)}."
        return " ".join([reason, *doubtful.warnings.values()])
    failed = [e.record for e in entries if e.record.role == "confirm" and not e.ok]
    if failed and all(record.finished for record in failed):
        return f"No finalist passed its confirmation. {failed[0].message}"
    cut_off = run.kind == "tune" and not all(entry.record.finished for entry in entries)
    if cut_off or any(entry.is_sound for entry in entries):
        return _UNCONFIRMED
    too_large = [e for e in entries if e.record.status == "oom" or e.ok]
    if too_large and (run.kind == "tune" or len(too_large) == len(entries)):
        last = run.records[-1].study
        return _nothing_fits(too_large, cut_short=bool(last and last.cut_short))
    counts = Counter(entry.record.status for entry in entries)
    tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    message = statistics.mode(entry.record.message for entry in entries)
    if len(entries) > 1:
        return f"{tally}. Most often: {message}"
    return f"{tally}. {message}"


def _nothing_fits(too_large: list[Entry], cut_short: bool) -> str:
    verdict = "A limit ended the search before anything fitted" if cut_short else "Nothing fits"
    known = [entry for entry in too_large if entry.peak_bytes]
    if not known:
        return f"{verdict}. {settings_of(too_large[-1])}: {too_large[-1].record.message}"
    least = min(known, key=lambda entry: entry.peak_bytes or 0)
    record, memory = least.record, least.record.memory
    assert memory is not None
    bound = "needs" if memory.optimizer_bytes is not None else "needs at least"
    name = settings_of(least)
    if record.role == "screen":
        # A screening trial's accumulation is shorter than the user's, so it is not named.
        name = " ".join(f"{k}={v}" for k, v in record.varied.items() if k != "accumulation")
    return (
        f"{verdict} under the cap of {format_size(memory.cap_bytes)}. The smallest setting "
        f"tried, {name}, {bound} {format_size(least.peak_bytes or 0)}."
    )
