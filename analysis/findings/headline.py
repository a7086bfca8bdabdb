"""Word the answer that stands at the top of a report and at the end of the terminal's output."""

from sweep.base.sizes import format_estimate, format_size
from sweep.base.text import number
from sweep.config.spec import spec_of
from sweep.job.choose import job_of
from sweep.records.verdict import SMALL_BATCH_TOLERANCE, Entry

from ..answer import gain_over_start, what_changes
from ..blocks import Headline, counted, interval, settings_of
from ..extras import (
    describe_offer,
    describe_slow_line,
    offers_of,
    proof_figure,
    slow_lines_of,
    why_no_proof,
)
from ..load import Run
from .contributions import contributions
from .diagnosis import main_limit
from .insight import length_figure, memory_figure
from .no_winner import NOTHING_SEARCHED, headline_without_best, hold_sentences
from .ranking import fastest_study, is_tie

_DISAGREE = 1.1  # the fastest process over the slowest, beyond what a busy host explains
# It names no path, so that a report is the same wherever its folder is.
_TRAIN_OR_MEASURE = (
    "To train with these settings, give this run's best.yaml to sweep train. To measure them again:"
)
_FEW_STEPS = 50  # scripts often log, or collect garbage, every 10 to 50 steps


def headline_of(run: Run) -> Headline:
    best = run.best
    if best is None:
        return headline_without_best(run)
    if run.kind == "tune":
        title = "Not searched" if run.searched_nothing else "Recommended"
        sentences = _study_sentences(run, best)
    else:
        title, sentences = _title(run), _against_slowest(run, best.card)
    changes = what_changes(run)
    is_as_it_was = title == "Recommended" and run.start_won and not changes
    return Headline(
        title=title,
        settings=_unchanged(best) if is_as_it_was else settings_of(best),
        what_changes=changes,
        figures=_figures(run, best),
        sentences=[
            *_rivals(run, best),
            *sentences,
            *job_of(best.record).remarks(best.record),
            *_maths_sentences(best),
            *_little_timed(run, best),
        ],
        changes=contributions(run),
        slow_lines=[describe_slow_line(each, best) for each in slow_lines_of(best)],
        offers=list(map(describe_offer, offers_of(best))),
        limit=main_limit(run, best),
        warnings=[
            *run.warnings,
            *best.warnings.values(),
            *_split_warning(best),
            *_creep(best),
            *_disagreement(best),
        ],
        about_command=_TRAIN_OR_MEASURE if run.kind == "tune" else "",
        command=best.record.command,
    )


def _unchanged(best: Entry) -> str:
    return f"{settings_of(best)}, as it is" if best.record.varied else "change nothing"


def _maths_sentences(best: Entry) -> list[str]:
    if (note := best.record.study) is None or not (reason := why_no_proof(best)):
        return []
    sentence = f"No proof over several steps was made: {reason}."
    if note.maths and "loss" in note.maths:
        sentence += (
            f" There, the relative difference is {note.maths['loss']:.2g} in the loss and "
            f"{note.maths['gradients']:.2g} in the gradients."
        )
    return [sentence]


def _split_warning(best: Entry) -> list[str]:
    maths = (best.record.study and best.record.study.maths) or {}
    if maths.get("split") is None:
        return []
    return [
        f"At the start's batch_size, a step's gradients differ by {maths['split']:.2%}, so this "
        "is another training. To avoid that, leave batch_size out, or give only the baseline's."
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


def _figures(run: Run, best: Entry) -> list[tuple[str, str, str]]:
    record = best.record
    figures = [("Throughput", f"{number(best.rate.value)} {record.unit}/s", _certainty(best))]
    figures += memory_figure(best)
    if mfu := best.mean("mfu"):
        figures.append(("MFU", f"{mfu:.1%}", "of the dense peak"))
    if (gain := gain_over_start(run)) and not run.start_won:
        assert run.baseline is not None
        bounds = f"95%: {interval(gain, '{:.2f}')}; " if gain.low else ""
        start = f"{bounds}from {number(run.baseline.rate.value)} {record.unit}/s"
        figures.append(("Gain over the start", f"{gain.value:.2f}x", start))
    return figures + length_figure(run, best) + proof_figure(best)


def _little_timed(run: Run, best: Entry) -> list[str]:
    steps = max(record.steps for record in best.attempts)
    if run.kind == "train" or not 0 < steps < _FEW_STEPS:
        return []
    return [
        f"A process was timed for at most {counted(steps, 'step')}, so a rarer stall is not in "
        "this figure. Set measure.steps to time more of them."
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
        sentences.append("The study has not ended; the same command with the same out= goes on.")
    if start and start.started_slowly and not run.start_won:
        first = f"{number(start.attempts[0].rate)} {start.record.unit}/s"
        sentences.append(f"The start's first attempt made only {first}, and is not counted.")
    sentences += hold_sentences(run)
    if run.searched_nothing:
        sentences.append(NOTHING_SEARCHED)
    elif run.start_won:
        sentences.append("The starting settings are the best that it found.")
    if note and note.cut_short and not run.searched_nothing:
        sentences.append(
            "A limit ended the search early, so faster or simpler settings may be untried."
        )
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
        memory, cap = best.record.memory, format_estimate(larger["bytes"])
        is_beyond = memory is not None and larger["bytes"] > memory.device_bytes
        limit = "device" if is_beyond else "cap"
        sentences.append(
            f"A {limit} of {cap} would fit the winner at {key}={larger['size']:.0f}, "
            f"for {change} in throughput (predicted, not measured)."
        )
    return sentences


def _data_set_below_a_step(entry: Entry) -> int | None:
    size = entry.record.facts.epoch_samples if entry.record.facts else None
    return size if size and size < (entry.record.per_step("samples") or 0) else None


def best_study(runs: list[Run]) -> list[str]:
    if not ((run := fastest_study(runs)) and (best := run.best)):
        return []
    rate = f"{number(best.rate.value)} {best.record.unit}/s"
    which = "" if all(each.best for each in runs if each.kind == "tune") else " with a winner"
    return [f"The fastest study{which} is {run.title}: {rate} with {settings_of(best)}."]
