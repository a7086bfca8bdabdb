"""Word the answer that stands at the top of a report and at the end of the terminal's output."""

import statistics
from collections import Counter

from sweep.base.sizes import format_estimate, format_size
from sweep.base.text import number
from sweep.catalog.spec import spec_of
from sweep.records.record import WayOut
from sweep.records.verdict import SMALL_BATCH_TOLERANCE, Entry

from .blocks import Headline, counted, interval, settings_of
from .contributions import contributions
from .insight import epoch_figure, main_limit
from .load import Run
from .ranking import is_tie, screened_rate, unconfirmed_leader
from .table import gain_over_start

_DISAGREE = 1.1  # the fastest process over the slowest, beyond what a busy host explains
_UNCONFIRMED = (
    "The study ended before a setting was confirmed. "
    "The same command with the same `out` goes on; raise time_budget if it ran out."
)
# It names no path, so that a report is the same wherever its folder is.
_TRAIN_OR_MEASURE = (
    "To train with these settings, give this run's best.yaml to sweep train. To measure them again:"
)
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
            *_maths_sentences(best),
            *_little_timed(run, best),
        ],
        changes=contributions(run),
        limit=main_limit(best),
        warnings=[
            *run.damage,
            *best.warnings.values(),
            *_split_warning(best),
            *_creep(best),
            *_disagreement(best),
        ],
        about_command=_TRAIN_OR_MEASURE if run.kind == "tune" else "",
        command=best.record.command,
    )


def _script_sentences(best: Entry) -> list[str]:
    facts = best.record.facts
    if not (facts and (script := facts.script)):
        return []
    batch = f"{script.batch_size} x {script.accumulation}"
    ranks = f" on each of {script.world_size} ranks" if script.world_size > 1 else ""
    sentences = [f"A step has {facts.samples_per_step:,} samples, as {batch}{ranks}."]
    if script.unseen:
        sentences.append(
            f"Not seen: {' and '.join(script.unseen)}. The real run may need more memory there."
        )
    return sentences


def _maths_sentences(best: Entry) -> list[str]:
    if (note := best.record.study) is None:
        return []
    if (maths := note.maths) is None:
        return ["Its loss and gradients were not checked against the untouched model."]
    if "loss" not in maths:  # it changes nothing in the model
        return []
    claim = "At one batch_size, it keeps the maths." if "split" in maths else "It keeps the maths."
    sentence = (
        f"{claim} Against the untouched model's first step, the relative difference is "
        f"{maths['loss']:.2g} in the loss and {maths['gradients']:.2g} in the gradients."
    )
    if "noise" in maths:
        sentence += f" Rounding alone moves them by {maths['noise']:.2g}."
    return [sentence]


def _split_warning(best: Entry) -> list[str]:
    maths = (best.record.study and best.record.study.maths) or {}
    if "split" not in maths:
        return []
    return [
        f"At the start's batch_size the gradients differ by {maths['split']:.2%}. So the data "
        "depends on how a step is split, or the loss does, as a contrastive one would. Give "
        "batch_size to hold it."
    ]


def _disagreement(best: Entry) -> list[str]:
    low, high = min(best.rates), max(best.rates)
    if high <= low * _DISAGREE:
        return []
    return [
        f"Its processes disagree, from {number(low)} to {number(high)} {best.record.unit}/s. "
        "Check that the machine is idle, or raise measure.seconds."
    ]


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


def _memory_figure(entry: Entry) -> list[tuple[str, str, str]]:
    if not ((memory := entry.record.memory) and entry.peak_bytes):
        return []
    cap = f"of a {format_size(memory.cap_bytes)} cap"
    kind = "" if memory.kind == "process" else ", tensors only"
    return [("Peak memory", format_size(entry.peak_bytes), cap + kind)]


def _figures(run: Run, best: Entry) -> list[tuple[str, str, str]]:
    record = best.record
    figures = [("Throughput", f"{number(best.rate.value)} {record.unit}/s", _certainty(best))]
    figures += _memory_figure(best)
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
        if leader.standing.changes > best.standing.changes:
            return [f"{lead}, but so small a gain is not worth more settings."]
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
        if start and note and note.prefer_small_batch and (size := _data_set_below_a_step(start)):
            sentences.append(f"Those cannot win: a step is larger than the data set of {size}.")
    elif note and note.prefer_small_batch:
        sentences.append(
            f"Its global batch is {spec_of(best.record).global_batch_size:,}, the smallest that "
            f"is projected to come within {SMALL_BATCH_TOLERANCE:.0%} of the best. "
            "Set global_batch_size to hold your own."
        )
    if note and (larger := note.larger_cap):
        key = next(iter(note.point))
        change = f"{larger['gain'] - 1:+z.0%} to {larger['gain_high'] - 1:+z.0%}"
        cap = format_estimate(larger["bytes"])
        sentences.append(
            f"A cap of {cap} would fit {key}={larger['size']:.0f}, "
            f"for {change} in throughput (predicted, not measured)."
        )
    return sentences


def _data_set_below_a_step(entry: Entry) -> int | None:
    size = entry.record.facts.epoch_samples if entry.record.facts else None
    return size if size and size < (entry.record.per_step("samples") or 0) else None


def _without_best(run: Run) -> Headline:
    if run.kind == "grid" and not run.comparable:
        sentences = []
        for card, unit in dict.fromkeys((e.card, e.record.unit) for e in run.entries if e.ok):
            group = [e for e in run.entries if e.ok and (e.card, e.record.unit) == (card, unit)]
            top = max(group, key=lambda entry: (entry.is_sound, entry.rate.value))
            sentences.append(f"On {card}: {settings_of(top)}, {number(top.rate.value)} {unit}/s.")
        return Headline(title="Fastest of each kind", sentences=sentences, warnings=run.damage)
    if why_no_best(run) == _UNCONFIRMED and (leader := unconfirmed_leader(run)):
        return _unconfirmed(run, leader)
    title = "No recommendation" if any(entry.ok for entry in run.entries) else "No trial succeeded"
    sentences = [why_no_best(run)]
    tried = [(entry, way) for entry in run.entries if (way := _way_out(entry))]
    fitting = [(entry, way) for entry, way in tried if entry.is_sound]
    if fitting:
        entry, way = fitting[-1]
        need, verb = format_size(entry.peak_bytes or 0), "keeps" if way.keeps_maths else "changes"
        sentences += [
            f"The mildest way out that fits is {way.changes}. It needs {need}, and {verb} "
            "the maths."
        ]
        return Headline(title=title, sentences=sentences, warnings=run.damage, command=way.command)
    if tried:
        sentences.append(f"No way out fits either; the last was {tried[-1][1].changes}.")
    return Headline(title=title, sentences=sentences, warnings=run.damage)


def _unconfirmed(run: Run, leader: Entry) -> Headline:
    record, start, rate = leader.record, run.baseline, screened_rate(leader)
    figures = [("Throughput", f"{number(rate)} {record.unit}/s", "unconfirmed")]
    figures += _memory_figure(leader)
    if start and start.ok and start is not leader:
        remark = f"from {number(start.rate.value)} {record.unit}/s"
        figures.append(("Gain over the start", f"{rate / start.rate.value:.2f}x", remark))
    return Headline(
        title="Best so far, unconfirmed",
        settings=settings_of(leader),
        figures=figures,
        sentences=[_UNCONFIRMED],
        limit=main_limit(leader),
        warnings=[*run.damage, *leader.warnings.values()],
        command=(record.study and record.study.real_command) or record.command,
    )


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
    failed = [e.record for e in entries if e.record.role == "confirm" and not e.ok]
    if failed and all(record.finished for record in failed):
        return f"No finalist passed its confirmation. {failed[0].message}"
    cut_off = run.kind == "tune" and not all(entry.record.finished for entry in entries)
    if cut_off or any(entry.is_sound for entry in entries):
        return _UNCONFIRMED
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


def fastest_study(runs: list[Run]) -> Run | None:
    """Of several, if their rates can be compared."""
    won = [(run, run.best) for run in runs if run.kind == "tune" and run.best]
    if len(won) < 2 or len({(best.card, best.record.unit) for _, best in won}) > 1:
        return None
    return max(won, key=lambda pair: pair[1].rate.value)[0]


def best_study(runs: list[Run]) -> list[str]:
    if not ((run := fastest_study(runs)) and (best := run.best)):
        return []
    rate = f"{number(best.rate.value)} {best.record.unit}/s"
    return [f"The fastest study is {run.title}: {rate} with {settings_of(best)}."]
