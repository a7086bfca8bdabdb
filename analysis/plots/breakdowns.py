"""Plot where time and memory go, and where a study's gain came from."""

import itertools
from typing import Any

from sweep.base.text import number
from sweep.records.record import Record
from sweep.records.verdict import Entry

from ..blocks import Plot, settings_of
from ..findings.contributions import way_to_the_winner
from ..findings.ranking import real_accumulation, screened_rate
from ..load import Run
from ..table import MEMORY_KINDS, PHASES
from .canvas import COLOURS, DARK_GREY, GREY, finish, label, memory_unit, new_axes, thousands

_MOST_BARS = 16  # More bars than this make a plot too tall to take in at once.
_MOST_LINES, _LINE_INCHES = 6, 0.14  # of a bar's name
_ROUNDING = 1e-6  # Less memory than this, in a plot's unit, is left over from rounding alone.
# A bar's parts have other colours than the lines, so that they are not taken for settings.
_BAR_COLOURS = ("#332288", "#88CCEE", "#DDCC77", "#117733", "#AA4499", "#999999")


def bars(run: Run) -> list[Plot]:
    """Time and memory as stacked bars. The titles say if any trial is left out."""
    ran = [entry for entry in run.entries if entry.ok and entry.record.phase_seconds]
    confirmed = {settings_of(entry) for entry in ran if entry.record.role == "confirm"}
    ran = [e for e in ran if e.record.role != "screen" or settings_of(e) not in confirmed]
    kept = sorted(ran, key=lambda e: (e.record.role != "baseline", -screened_rate(e)))[:_MOST_BARS]
    shown = sorted(kept, key=lambda entry: -screened_rate(entry))
    if not shown:
        return []
    which = f", for {len(shown)} of {len(ran)} trials that ran" if len(shown) < len(ran) else ""
    unit, size = memory_unit([entry.peak_bytes or 0 for entry in run.entries])
    times = [_milliseconds_by_phase(entry) for entry in shown]
    time = _stacked_bars(shown, times, "Time in one optimizer step (ms)")
    memory = _stacked_bars(shown, [_memory_by_kind(e, size) for e in shown], f"Memory ({unit})")
    return [
        finish(time, "time_by_phase", f"Time by phase{which}"),
        finish(memory, "memory_by_kind", f"Memory by kind{which}"),
    ]


def _memory_by_kind(entry: Entry, unit_bytes: float) -> dict[str, float]:
    sizes = {
        kind: (getattr(entry.record.memory, f"{kind}_bytes", 0) or 0) / unit_bytes
        for kind in MEMORY_KINDS
    }
    # On a CPU, even a data set that is held in tensors counts among these.
    sizes["activations and other tensors"] = sizes.pop("activations")
    rest = (entry.peak_bytes or 0) / unit_bytes - sum(sizes.values())
    sizes["context, cache and graphs"] = rest if rest > _ROUNDING else 0
    return sizes


def _milliseconds_by_phase(entry: Entry) -> dict[str, float]:
    """A screening trial's micro-batches are scaled up to the real accumulation."""
    record, scale = entry.record, 1.0
    if (real := real_accumulation(entry)).isdigit():
        scale = int(real) / record.config["accumulation"]
    times = {phase: 1000 * record.phase_seconds.get(phase, 0) for phase in PHASES}
    return {phase: time if phase == "optimizer" else time * scale for phase, time in times.items()}


def _stacked_bars(entries: list[Entry], bars: list[dict[str, float]], x_label: str) -> Any:
    """Draw one bar for each entry. Every bar names the same parts."""
    axes = new_axes(x_label, "")
    rows = range(len(bars))
    left = [0.0] * len(bars)
    for name, colour in zip(bars[0], _BAR_COLOURS, strict=False):
        sizes = [bar[name] for bar in bars]
        if any(sizes):
            axes.barh(rows, sizes, left=left, color=colour, label=name, height=0.65)
            left = [edge + size for edge, size in zip(left, sizes, strict=True)]
    roles = ["" if e.record.role == "grid" else f"{e.record.role}: " for e in entries]
    _name_rows(axes, [role + settings_of(e) for role, e in zip(roles, entries, strict=True)])
    return axes


def _name_rows(axes: Any, names: list[str]) -> None:
    """The plot grows with its longest name, since names often differ only at their ends."""
    labels = [label(name, 46, _MOST_LINES) for name in names]
    lines = max(3, *(len(each.splitlines()) for each in labels))
    axes.figure.set_figheight(1.1 + _LINE_INCHES * lines * len(labels))
    axes.set_yticks(range(len(labels)), labels, size=7.5)
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)


def waterfall(run: Run) -> list[Plot]:
    if not (steps := way_to_the_winner(run)):
        return []
    axes = new_axes(f"Throughput ({run.unit}/s)", "")
    rates = [rate for _, rate in steps]
    spans = [*itertools.pairwise([0.0, *rates]), (0.0, rates[-1])]
    for row, (before, after) in enumerate(spans):
        colour = COLOURS[2] if after > before else COLOURS[1]
        whole = GREY if row == 0 else COLOURS[0]
        bar = axes.barh(row, after - before, 0.65, before, color=colour if before else whole)
        text = f"{after / before:.2f}x" if before else number(after)
        axes.bar_label(bar, [text], padding=3, size=8)
    _name_rows(axes, [*(name for name, _ in steps), "the winner"])
    axes.set_xlim(0, max(rates) * 1.2)
    thousands(axes.xaxis)
    return [finish(axes, "waterfall", "From the start to the winner")]


def memory_over_a_step(record: Record) -> list[Plot]:
    """Only each phase's start, peak and end are known, so a peak is drawn in the middle."""
    if not (phases := record.step_memory):
        return []
    unit, size = memory_unit([each.peak_bytes for each in phases])
    axes = new_axes(
        "Phases of the first micro-batches, and the update", f"Tensors ({unit})", height=3
    )
    for place, each in enumerate(phases):
        xs, levels = [place - 0.5, place + 0.5], [each.start_bytes / size, each.end_bytes / size]
        if each.peak_bytes > max(each.start_bytes, each.end_bytes):
            xs.insert(1, place)
            levels.insert(1, each.peak_bytes / size)
        axes.fill_between(xs, levels, color=_BAR_COLOURS[PHASES.index(each.phase)], linewidth=0)
        axes.plot(xs, levels, color=DARK_GREY, linewidth=1)
    axes.set_xticks(range(len(phases)), [each.phase for each in phases], size=8)
    axes.set_ylim(0, None)
    axes.grid(axis="x", visible=False)
    return [finish(axes, "memory_over_step", "Memory over one step of the best setting")]
