"""Word the answer that stands at the top of a report and at the end of the terminal's output."""

import statistics
from collections import Counter

from sweep.base.sizes import format_size
from sweep.catalog.spec import spec_of
from sweep.records.record import WayOut
from sweep.records.verdict import SMALL_BATCH_TOLERANCE, Entry

from .blocks import Headline, counted, interval, number, settings_of
from .contributions import contributions
from .insight import epoch_figure
from .load import Run
from .ranking import is_tie
from .table import gain_over_start

_FEW_STEPS = 50  # scripts often log, or collect garbage, every 10 to 50 steps


def headline_of(run: Run) -> Headline:
    best = run.best
    if best is None:
        return _without_best(run)
    if run.kind == "tune":
        title, sentences = "Recommended", _study_sentences(run, best)
    else:
        title, sentences = _title(run), _against_slowest(run, best.card)
    return Headline(
        title=title,
        settings=settings_of(best),
        figures=_figures(run, best),
        sentences=[
            *_rivals(run, best),
            *sentences,
            *_script_sentences(best),
            *_little_timed(run, best),
        ],
        warnings=[*run.damage, *best.warnings.values(), *_creep(best)],
        command=best.record.command,
    )


def _script_sentences(best: Entry) -> list[str]:
    facts, note = best.record.facts, best.record.study
    if not (facts and (script := facts.script)):
        return []
    batch = f"{script.batch_size} x {script.accumulation}"
    ranks = f" on each of {script.world_size} ranks" if script.world_size > 1 else ""
    sentences = [f"A step has {facts.samples_per_step:,} samples, as {batch}{ranks}."]
    if note and (maths := note.maths):
        rounding = (
            f" Rounding alone moves them by {maths['noise']:.2g}." if "noise" in maths else ""
        )
        sentences.append(
            "Against the untouched model on the script's first batch, the relative difference is "
            f"{maths['loss']:.2g} in the loss and {maths['gradients']:.2g} in the gradients."
            + rounding
        )
    elif note and maths is None:
        sentences.append("Its loss and gradients were not checked against the untouched model.")
    if script.unseen:
        sentences.append(
            f"Not seen: {' and '.join(script.unseen)}. The real run may need more memory there."
        )
    return sentences


def _title(run: Run) -> str:
    if run.kind == "train":
        return "Trained"
    return "Fastest" if len(run.entries) > 1 else "Measured"


def _certainty(entry: Entry) -> str:
    if len(entry.attempts) > 1:
        return f"95%: {interval(entry.rate)}, {len(entry.attempts)} processes"
    if entry.record.spread is None:
        return "one process"
    return f"one process, blocks ±{entry.record.spread:.1%}"


def _figures(run: Run, best: Entry) -> list[tuple[str, str, str]]:
    record, memory = best.record, best.record.memory
    figures = [("Throughput", f"{number(best.rate.value)} {record.unit}/s", _certainty(best))]
    if memory and best.peak_bytes:
        cap = f"of a {format_size(memory.cap_bytes)} cap"
        kind = "" if memory.kind == "process" else ", tensors only"
        figures.append(("Peak memory", format_size(best.peak_bytes), cap + kind))
    if mfu := best.mean("mfu"):
        figures.append(("MFU", f"{mfu:.1%}", "of the dense peak"))
    if (gain := gain_over_start(run)) and not run.start_won:
        assert run.baseline is not None
        bounds = f"95%: {interval(gain, '{:.2f}')}; " if gain.low else ""
        start = f"{bounds}from {number(run.baseline.rate.value)} {record.unit}/s"
        figures.append(("Gain over the start", f"{gain.value:.2f}x", start))
    return figures + epoch_figure(run, best)


def _little_timed(run: Run, best: Entry) -> list[str]:
    steps = max(record.steps for record in best.attempts)
    if run.kind == "train" or not 0 < steps < _FEW_STEPS:
        return []
    return [
        f"A process was timed for at most {counted(steps, 'step')}, so a rarer stall is not in "
        "this figure; measure.steps times more."
    ]


def _creep(best: Entry) -> list[str]:
    if best.record.role != "confirm" or not (best.creeps and best.record.memory):
        return []
    first, *_, last = best.record.memory.held_bytes
    return [
        f"Memory rose at every reading, by {format_size(last - first)} while it was timed. If it "
        "goes on so, a long run will run out; look for tensors that are kept from step to step."
    ]


def _rivals(run: Run, best: Entry) -> list[str]:
    """Say why the table's first row is not the answer, or not the only one."""
    others = [
        e for e in run.entries if e.ok and e.record.role == best.record.role and e is not best
    ]
    leader = max(others, key=lambda entry: entry.rate.value, default=None)
    if leader and leader.rate.value > best.rate.value:
        lead = f"{settings_of(leader)} was {leader.rate.value / best.rate.value - 1:.1%} faster"
        if leader.doubts:
            return [f"{lead}, but {' and '.join(leader.doubts)}."]
        if (leader.peak_bytes or 0) > (best.peak_bytes or 0):
            return [f"{lead}, but needs {format_size(leader.peak_bytes or 0)}."]
    elif leader and leader.rate.value and is_tie(leader, best):
        return [f"It cannot be told from the next, {settings_of(leader)}."]
    return []


def _against_slowest(run: Run, card: str) -> list[str]:
    group = [entry for entry in run.entries if entry.is_sound and entry.card == card]
    if len(group) < 2 or len({entry.record.unit for entry in group}) > 1:
        return []
    slowest, *_, fastest = sorted(group, key=lambda entry: entry.rate.value)
    ratio = fastest.over(slowest)
    bounds = f"95%: {interval(ratio, '{:.2f}')}" if ratio.low else "add repeats=3 for an interval"
    sentence = (
        f"{ratio.value:.2f}x the throughput of the slowest, {settings_of(slowest)} ({bounds})."
    )
    if spec_of(slowest.record).model != spec_of(fastest.record).model:
        sentence += " That is another model."
    return [sentence]


def _study_sentences(run: Run, best: Entry) -> list[str]:
    note, start = best.record.study, run.baseline
    sentences = []
    if start and not start.ok:
        sentences.append(f"The starting settings failed. {start.record.message}")
    if run.manifest and not run.manifest.get("ended"):
        sentences.append("The study has not ended; the same command with the same `out` goes on.")
    if start and start.started_slowly and not run.start_won:
        fairer = best.over(Entry(start.attempts[1:])).value
        sentences.append(
            f"The start's first attempt was far slower than its others; without it the gain is "
            f"{fairer:.2f}x."
        )
    if run.start_won:
        sentences.append("The starting settings are the best that it found.")
    if note and note.cut_short:
        sentences.append("A limit ended the search early, so faster settings may be untried.")
    if (gain := gain_over_start(run)) and gain.value < 1:
        sentences.append("It measured no faster than the starting settings.")
    elif note and note.prefer_small_batch:
        sentences.append(
            f"Its global batch is {spec_of(best.record).global_batch_size:,}, the smallest that "
            f"is projected to come within {SMALL_BATCH_TOLERANCE:.0%} of the best. "
            "Set global_batch_size to hold your own."
        )
    if shares := contributions(run):
        sentence = f"What each change gave in screening: {'; '.join(shares)}."
        if len(shares) > 1:
            sentence += " They overlap, so they do not multiply to the whole."
        sentences.append(sentence)
    if note and (larger := note.larger_cap):
        key = next(iter(note.point))
        change = f"{larger['gain'] - 1:+z.0%} to {larger['gain_high'] - 1:+z.0%}"
        cap = format_size(larger["bytes"], round_up=True)
        sentences.append(
            f"A cap of about {cap} would fit {key}={larger['size']:.0f}, "
            f"for {change} in throughput (predicted, not measured)."
        )
    return sentences


def _without_best(run: Run) -> Headline:
    if run.kind == "grid" and not run.comparable:
        sentences = []
        for card, unit in dict.fromkeys((e.card, e.record.unit) for e in run.entries if e.ok):
            group = [e for e in run.entries if e.ok and (e.card, e.record.unit) == (card, unit)]
            top = max(group, key=lambda entry: (entry.is_sound, entry.rate.value))
            sentences.append(f"On {card}: {settings_of(top)}, {number(top.rate.value)} {unit}/s.")
        return Headline(title="Fastest of each kind", sentences=sentences, warnings=run.damage)
    title = "No recommendation" if any(entry.ok for entry in run.entries) else "No trial succeeded"
    sentences = [why_no_best(run)]
    tried = [(entry, way) for entry in run.entries if (way := _way_out(entry))]
    fitting = [(entry, way) for entry, way in tried if entry.is_sound]
    if fitting:
        entry, way = fitting[-1]
        need, verb = format_size(entry.peak_bytes or 0), "keeps" if way.keeps_maths else "changes"
        sentences += [
            f"The mildest way out that fits is {way.changes}. It needs {need}, and {verb} "
            "the maths. To tune with it:",
            way.command,
        ]
    elif tried:
        sentences.append(f"No way out fits either; the last was {tried[-1][1].changes}.")
    return Headline(title=title, sentences=sentences, warnings=run.damage)


def _way_out(entry: Entry) -> WayOut | None:
    return entry.record.study.way_out if entry.record.study else None


def why_no_best(run: Run) -> str:
    if run.damage and run.kind == "tune":
        return "A damaged record leaves the study without a winner. An earlier best.yaml is kept."
    entries = [entry for entry in run.entries if not _way_out(entry)]
    judged = [e for e in entries if e.ok and e.record.role in ("confirm", "grid")]
    if any(entry.creeps for entry in judged):
        judged += [entry for entry in entries if entry.record.role == "baseline" and entry.leaks]
    if doubted := [entry for entry in judged if entry.doubts]:
        doubtful = max(doubted, key=lambda entry: entry.rate.value)
        reason = f"{settings_of(doubtful)} ran, but {' and '.join(doubtful.doubts)}."
        return " ".join([reason, *doubtful.warnings.values()])
    if failed := next((e for e in entries if e.record.role == "confirm" and not e.ok), None):
        return f"No finalist passed its confirmation. {failed.record.message}"
    cut_off = run.kind == "tune" and not all(entry.record.finished for entry in entries)
    if cut_off or any(entry.is_sound for entry in entries):
        return (
            "The study ended before a setting was confirmed. "
            "The same command with the same `out` goes on; raise time_budget if it ran out."
        )
    too_large = [e for e in entries if e.record.status == "oom" or e.ok]
    if too_large and (run.kind == "tune" or len(too_large) == len(entries)):
        return _nothing_fits(too_large)
    counts = Counter(entry.record.status for entry in entries)
    tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    message = statistics.mode(entry.record.message for entry in entries)
    if len(entries) > 1:
        return f"{tally}. Most often: {message}"
    return f"{tally}. {message}"


def _nothing_fits(too_large: list[Entry]) -> str:
    known = [entry for entry in too_large if entry.peak_bytes]
    if not known:
        return f"Nothing fits. {settings_of(too_large[-1])}: {too_large[-1].record.message}"
    least = min(known, key=lambda entry: entry.peak_bytes or 0)
    record, memory = least.record, least.record.memory
    assert memory is not None
    bound = "needs" if memory.optimizer_bytes is not None else "needs at least"
    name = settings_of(least)
    if record.role == "screen":
        # A screening trial's accumulation is shorter than the user's, so it is not named.
        name = " ".join(f"{k}={v}" for k, v in record.varied.items() if k != "accumulation")
    return (
        f"Nothing fits under the cap of {format_size(memory.cap_bytes)}. The smallest setting, "
        f"{name}, {bound} {format_size(least.peak_bytes or 0)}."
    )
