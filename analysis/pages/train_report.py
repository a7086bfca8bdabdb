"""Report on a `train` run, with what its study promised beside what it measured."""

import dataclasses
import json
import math
from collections import Counter
from typing import Any

from sweep.base.sizes import GIB, format_size
from sweep.base.text import number
from sweep.config.spec import spec_of
from sweep.job.choose import job_of
from sweep.records.record import Block, Record

from ..blocks import Cell, Code, Headline, Page, Part, Plot, Section, Table, figure, size_cell
from ..load import Run
from ..plots.canvas import COLOURS, DARK_GREY, finish, memory_unit, new_axes

_MOST_POINTS = 2000  # More points than this make a plot's file larger but show nothing new.
_MARKED_POINTS = 30  # A curve with fewer points marks each, since a single one draws no line.
_COMPILING_STEPS = 3  # The first steps may compile, and their times would dwarf the others.
_KEPT = 0.95  # of the promised rate; runs differ from each other by less than the rest
Line = dict[str, Any]


def read_metrics(run: Run) -> list[Line]:
    path = run.folder / "metrics.jsonl"
    if not path.exists():
        return []
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.endswith("\n")]


def training_headline(run: Run) -> Headline:
    record, job = run.records[-1], job_of(run.records[-1])
    timed = [each for each in run.records if each.blocks]
    promise = next((r.training.promise for r in reversed(run.records) if r.training), {})
    figures, sentences = [], []
    if timed:
        blocks = [block for each in timed for block in each.blocks]
        unit = "samples" if any(block.tokens is None for block in blocks) else "tokens"
        rate = sum(getattr(b, unit) for b in blocks) / sum(b.seconds for b in blocks)
        remark = "in training steps"
        if promised := promise.get(f"{unit}_per_second"):
            remark = f"{rate / promised - 1:+z.1%} against the promised {number(promised)}"
            if rate < promised * _KEPT:
                cause = _likely_cause(record, blocks, promise)
                sentences.append(f"It missed its promise by {1 - rate / promised:.0%}. {cause}")
        figures.append(("Throughput", f"{number(rate)} {unit}/s", remark))
    if peaks := [(each.peak_bytes, each.memory) for each in run.records if each.peak_bytes]:
        peak, memory = max(peaks, key=lambda pair: pair[0])
        remark = f"of a {format_size(memory.cap_bytes)} cap" if memory else ""
        if promised := promise.get("peak_memory_gib"):
            remark += f", {peak / GIB / promised - 1:+z.1%} against the promise"
        figures.append(("Peak memory", format_size(peak), remark))
    if record.last_loss is not None:
        held_out = record.evaluation.get("loss")
        remark = "" if held_out is None else f"{held_out:.4f} in evaluation"
        figures.append(("Last loss", f"{record.last_loss:.4f}", remark))
    if not record.ok:
        sentences.append(f"{record.status}: {record.message}")
    elif record.message:
        sentences.append(record.message)
    sentences += job.remarks(record)
    if promise.get("changed"):
        sentences.append(f"The promise was made with other {', '.join(promise['changed'])}.")
    if promise and record.environment and promise["device_name"] != record.environment["device"]:
        sentences.append(f"The promise was made on {promise['device_name']}.")
    counts = [each.training.steps for each in run.records if each.training]
    steps = max(counts, default=0) if job.has_our_loop else sum(counts)  # ours counts on
    legs = f", in {len(run.records)} legs" if len(run.records) > 1 else ""
    return Headline(
        title="Trained" if record.ok else "Training stopped",
        settings=f"{steps:,} steps of {job.name}{legs}",
        figures=figures,
        sentences=sentences,
        warnings=[*run.warnings, *record.warnings.values()],
    )


def _likely_cause(record: Record, blocks: list[Block], promise: dict[str, Any]) -> str:
    if promise.get("changed") or promise["device_name"] != record.environment.get("device"):
        return "That was made for another setting or device."
    if "growing_steps" in record.warnings:
        return "The study saw only its first, smaller steps."
    if promise["tokens_per_second"] and all(block.tokens for block in blocks):
        length = sum(block.tokens or 0 for block in blocks) / sum(block.samples for block in blocks)
        timed = promise["tokens_per_second"] / promise["samples_per_second"]
        if not _KEPT < length / timed < 1 / _KEPT:
            return (
                f"The likely cause is its data: a sample has {number(length)} tokens here, and had "
                f"{number(timed)} in the steps that the study timed."
            )
    return (
        "The likely causes are another program on this machine, slow storage, or work that is "
        "done too seldom for the study's few steps to show it. Raise measure.seconds to see that."
    )


def _curve(
    axes: Any, lines: list[Line], key: str, name: str, colour: str, scale: float = 1
) -> None:
    points = [(line["step"], line[key] * scale) for line in lines if line.get(key) is not None]
    if points:
        stride = math.ceil(len(points) / _MOST_POINTS)
        points = points[::stride]
        marker = "o" if len(points) < _MARKED_POINTS else ""
        axes.plot(*zip(*points, strict=True), color=colour, label=name, marker=marker, markersize=4)


def _plots(run: Run, lines: list[Line]) -> list[Plot]:
    record = run.records[-1]
    promise = record.training.promise if record.training else {}
    dashes = {"linestyle": "--", "linewidth": 1}
    loss = new_axes("Step", "Loss", height=3.4)
    _curve(loss, lines, "loss", "training", COLOURS[0])
    _curve(loss, lines, "eval_loss", "evaluation", COLOURS[1])
    time = new_axes("Step", "Time in one step (ms)", height=3.2)
    later = lines[_COMPILING_STEPS:] or lines
    _curve(time, later, "step_seconds", "step", COLOURS[0], 1000)
    _curve(time, later, "data_seconds", "waiting for data", COLOURS[1], 1000)
    if promise and record.facts and record.facts.samples_per_step:
        seconds = record.facts.samples_per_step / promise["samples_per_second"]
        time.axhline(1000 * seconds, color=COLOURS[2], label="promised", **dashes)
    unit, size = memory_unit([(line.get("peak_memory_gib") or 0) * GIB for line in lines])
    memory = new_axes("Step", f"Memory ({unit})", height=3.2)
    _curve(memory, lines, "peak_memory_gib", "peak so far", COLOURS[0], GIB / size)
    _curve(memory, lines, "held_gib", "held between steps", COLOURS[1], GIB / size)
    if promise:
        promised = promise["peak_memory_gib"] * GIB / size
        memory.axhline(promised, color=COLOURS[2], label="promised", **dashes)
    if record.memory and spec_of(record).memory_cap:
        memory.axhline(record.memory.cap_bytes / size, color=DARK_GREY, label="cap", **dashes)
    for axes in (time, memory):
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    return [
        finish(loss, "loss", "Loss"),
        finish(time, "step_time", "Step time"),
        finish(memory, "memory", "Memory over time"),
    ]


def time_table(run: Run) -> Table:
    seconds: Counter[str] = Counter()
    for record in run.records:
        if record.training:
            seconds.update(record.training.seconds)
    total = sum(seconds.values()) or 1
    usual = ["data", "evaluation", "checkpoints"] if job_of(run.records[0]).has_our_loop else []
    names = dict.fromkeys(["steps", *usual, *seconds])
    rows = [[Cell(n), figure(seconds[n]), figure(seconds[n] / total, "{:.1%}")] for n in names]
    return Table(["Spent on", "Seconds", "Share"], rows)


def _legs_table(run: Run) -> Table:
    def row(record: Record) -> list[Cell]:
        timed = dataclasses.replace(record, status="ok")  # its steps count, however it ended
        return [
            figure(record.attempt, "{}"),
            Cell(record.status),
            figure(record.steps, "{:,}"),
            Cell(f"{number(timed.rate)} {timed.unit}/s" if record.blocks else ""),
            size_cell(record.peak_bytes),
            Cell(record.command),
        ]

    header = ["Leg", "Status", "Timed steps", "Throughput", "Peak memory", "Command"]
    return Table(header, list(map(row, run.records)))


def training_page(run: Run, subtitle: str, details: list[Section]) -> Page:
    lines = read_metrics(run)
    plots = _plots(run, lines) if lines else []
    note = "Time that was lost with a killed process is not counted."
    if job_of(run.records[0]).has_our_loop:
        note = f"Steps include compiling. {note}"
    sections = [Section("Time and memory", [*plots[1:], time_table(run), note])]
    if len(run.records) > 1:
        sections.append(Section("Legs", [_legs_table(run)]))
    if samples := [line for line in lines if "sample" in line]:
        parts: list[Part] = []
        first, *later = samples
        for line in [first, *later[-2:]]:
            parts += [f"Step {line['step']:,}", Code(line["sample"])]
        sections.append(Section("Samples", parts))
    return Page(
        name=run.name,
        subtitle=subtitle,
        headline=training_headline(run),
        plot=plots[0] if plots else None,
        sections=sections + details,
    )
