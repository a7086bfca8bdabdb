"""Plot a grid or a study. The axes and lines follow from what the run varied."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from sweep.base.sizes import format_size
from sweep.base.text import number
from sweep.catalog.settings import SETTINGS
from sweep.config.spec import spec_of
from sweep.job.choose import job_of
from sweep.records.defaults import SCRIPT
from sweep.records.verdict import Entry

from ..blocks import Plot
from ..findings.insight import ScalingPoint
from ..findings.ranking import pareto_front, screened_rate, screened_rate_in
from ..load import Run
from ..table import setting_of
from .canvas import (
    COLOURS,
    DARK_GREY,
    GREY,
    MARKERS,
    RING,
    finish,
    label,
    label_points,
    memory_unit,
    new_axes,
    thousands,
)

_MOST_TICKS = 13  # About this many labels fit side by side under a plot.
_FAR_CAP = 5  # A cap this many times the highest peak is not drawn, as it would squeeze the points.
_LOGARITHMIC_SPAN = 4  # Sizes that span this factor usually double, so their axis is logarithmic.
_UPRIGHT_CHARACTERS = 70  # Labels under a plot are turned once they add up to more than this.
# Each colour of failed trials has a row beside the scale. This is a share of the scale's height.
_ROW_HEIGHT = 0.05
_MOST_COLUMNS, _MOST_HEAT_ROWS = 8, 24  # of a heat map whose cells can still be read
_DARK_SHADE = 0.6  # from here, a cell needs white text
_FAILURES = {"oom": "did not fit"}
_Placing = Callable[[Entry], tuple[float, float]]
_DEFAULTS = {(key, setting.default_label) for key, setting in SETTINGS.items()}


def _is_default(entry: Entry, key: str, value: str) -> bool:
    return (key, value) in _DEFAULTS if job_of(entry.record).has_our_loop else value == SCRIPT


def _value(entry: Entry, key: str) -> str:
    """A batch size that was left to a script is plotted where it was counted."""
    value = setting_of(entry.record, key)
    if key == "batch_size" and value == SCRIPT:
        return str(job_of(entry.record).batch_size_in(entry.record) or value)
    return value


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


class Plotter:
    def __init__(self, run: Run) -> None:
        self._run = run
        # A study's confirmations repeat screened points, so the lines show the screening.
        self._entries = [entry for entry in run.entries if entry.record.role != "confirm"]
        self._confirmed = [e for e in run.entries if e.ok and e.record.role == "confirm"]
        values = {k: {_value(e, k) for e in self._entries} for k in run.varied}
        keys = [key for key in run.varied if len(values[key]) > 1]
        if run.kind == "tune":
            keys = [key for key in keys if key not in ("accumulation", "memory_cap")]
        numeric = [key for key in keys if all(map(_is_number, values[key]))]
        size_key = "token_budget" if spec_of(run.records[0]).token_budget else "batch_size"
        if size_key in numeric or not keys:
            self.x_key = size_key
        else:
            self.x_key = numeric[0] if numeric else keys[0]
        self._x_is_number = all(_is_number(_value(entry, self.x_key)) for entry in self._entries)
        self._line_keys = [key for key in keys if key != self.x_key]
        self._lines: dict[str, list[Entry]] = {}
        for entry in self._entries:
            self._lines.setdefault(self._line_name(entry), []).append(entry)
        by_speed = sorted(self._lines, key=lambda n: -max(map(screened_rate, self._lines[n])))
        self._styles: dict[str, dict[str, Any]] = {
            name: {"color": COLOURS[place], "marker": MARKERS[place], "zorder": 3 - place / 10}
            for place, name in enumerate(by_speed[: len(COLOURS)])
        }
        self._unit, self._bytes = memory_unit([entry.peak_bytes or 0 for entry in run.entries])
        caps = {
            e.record.memory.cap_bytes
            for e in run.entries
            if spec_of(e.record).memory_cap and e.record.memory
        }
        self._cap = caps.pop() if len(caps) == 1 else None
        self._rate_label = f"Throughput ({run.unit}/s)"
        self._memory_label = f"Peak memory ({self._unit})"

    def _line_name(self, entry: Entry) -> str:
        pairs = [(key, _value(entry, key)) for key in self._line_keys]
        if self._run.kind == "tune":
            pairs = [pair for pair in pairs if not _is_default(entry, *pair)] or pairs[:1]
        else:
            pairs = [pair for pair in pairs if pair[0] in entry.record.varied] or pairs
        card = f" on {entry.card}" if len(self._run.cards) > 1 else ""
        if pairs and all(value == SCRIPT for _, value in pairs):
            return f"{job_of(entry.record).name} as it is{card}"
        return " ".join(f"{key}={value}" for key, value in pairs) + card

    def _rate(self, entry: Entry) -> float:
        """Return the rate in the run's unit, which is samples if any model has no tokens."""
        return screened_rate_in(entry, self._run.unit)

    def _memory(self, entry: Entry) -> float:
        return (entry.peak_bytes or 0) / self._bytes

    def _place(self, entry: Entry) -> tuple[float, float]:
        return self._memory(entry), self._rate(entry)

    def _draw_lines(self, axes: Any, point: _Placing, joined: bool) -> None:
        linestyle, fill = "-" if joined else "none", "none" if self._run.kind == "tune" else "full"
        others: list[tuple[float, float]] = []
        # The lines that have a style come first, so that the legend begins with the fastest.
        for name in dict.fromkeys([*self._styles, *self._lines]):
            points = sorted(point(entry) for entry in self._lines[name] if entry.ok)
            if name not in self._styles:
                others += [*points, (math.nan, math.nan)]  # Matplotlib breaks a line at NaN.
            elif points:
                options = {"label": label(name) or None, "linestyle": linestyle, "fillstyle": fill}
                axes.plot(*zip(*points, strict=True), markersize=5, **options, **self._styles[name])
        if others:
            xs, ys = zip(*others, strict=True)
            line = {"linestyle": linestyle, "linewidth": 0.6, "zorder": 1, "fillstyle": fill}
            axes.plot(xs, ys, marker=".", color=GREY, label="other settings", **line)

    def _draw_confirmed(self, axes: Any, point: _Placing) -> None:
        if self._confirmed:
            xs, ys = zip(*map(point, self._confirmed), strict=True)
            name = "confirmed (hollow: screened)"
            axes.scatter(xs, ys, s=16, color="black", zorder=5, label=name)

    def _draw_cap(self, line: Callable[..., Any]) -> None:
        highest = max(entry.peak_bytes or 0 for entry in self._run.entries)
        if self._cap and self._cap < _FAR_CAP * highest:
            line(self._cap / self._bytes, color=DARK_GREY, linestyle="--", linewidth=1, label="cap")

    def tradeoff(self) -> Plot:
        axes = new_axes(self._memory_label, self._rate_label, height=3.4)
        self._draw_lines(axes, self._place, joined=False)
        self._draw_confirmed(axes, self._place)
        front = list(map(self._place, pareto_front(self._run)))
        if len(front) > 1 and self._run.comparable:
            xs, ys = zip(*front, strict=True)
            axes.step(xs, ys, where="post", color=GREY, linewidth=1, zorder=0, label="Pareto front")
        if (best := self._run.best) and len(self._run.entries) > 1:
            name = "recommended" if self._run.kind == "tune" else "fastest"
            axes.scatter(self._memory(best), self._rate(best), label=name, **RING)
        self._draw_cap(axes.axvline)
        axes.update_datalim([(0, 0)])
        axes.margins(0.08, 0.11)  # with room for the top point's label
        axes.set(xlim=(0, None), ylim=(0, None))
        thousands(axes.yaxis)
        by_speed = sorted((e for e in self._entries if e.ok), key=lambda e: -self._rate(e))
        first = [entry for entry in (best, self._run.baseline) if entry and entry.ok]
        label_points(
            axes, [(*self._place(e), self._name(e)) for e in (*first, *self._confirmed, *by_speed)]
        )
        return finish(axes, "tradeoff", f"Throughput against memory, labelled by {self.x_key}")

    def _name(self, entry: Entry) -> str:
        value = _value(entry, self.x_key)
        return f"start: {value}" if entry.record.role == "baseline" else value

    def against_size(self, *, memory: bool) -> Plot:
        axes = new_axes(self.x_key, self._memory_label if memory else self._rate_label)
        texts = dict.fromkeys(_value(e, self.x_key) for e in (*self._entries, *self._confirmed))
        places = {text: float(text) if self._x_is_number else n for n, text in enumerate(texts)}
        height = self._memory if memory else self._rate

        def x_of(entry: Entry) -> float:
            return places[_value(entry, self.x_key)]

        def point(entry: Entry) -> tuple[float, float]:
            return x_of(entry), height(entry)

        self._draw_lines(axes, point, self._x_is_number)
        self._draw_confirmed(axes, point)
        if memory:
            self._draw_cap(axes.axhline)
        low, high = min(places.values()), max(places.values())
        if self._x_is_number and low > 0 and high >= low * _LOGARITHMIC_SPAN:
            axes.set_xscale("log", base=2)
            axes.minorticks_off()
        ticks = _spaced(places, logarithmic=axes.get_xscale() == "log")
        is_crowded = len(ticks) * max(map(len, ticks)) > _UPRIGHT_CHARACTERS
        turned = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        names = [label(text, 24, 1) if is_crowded else label(text, 16, 3) for text in ticks]
        axes.set_xticks([places[text] for text in ticks], names, **turned)
        axes.update_datalim([(low, 0), (high, 0)])
        axes.margins(0.06)
        axes.set_ylim(0, None)
        self._mark_failures(axes, x_of, above=memory)
        if not memory:
            thousands(axes.yaxis)
        name = "memory" if memory else "throughput"
        return finish(axes, name, f"{name.capitalize()} against {self.x_key}")

    def _mark_failures(self, axes: Any, x_of: Callable[[Entry], float], above: bool) -> None:
        """Mark failed trials in a band outside the scale, so that nobody reads a value off them."""
        failed = [entry for entry in self._entries if entry.record.finished and not entry.ok]
        if above:  # any other failure there would read as a lack of memory
            failed = [entry for entry in failed if entry.record.status == "oom"]
        if not failed:
            return
        for name in dict.fromkeys(map(self._line_name, failed)):
            if name and name in self._styles and not any(each.ok for each in self._lines[name]):
                axes.scatter([], [], marker="_", c=self._styles[name]["color"], label=label(name))
        colours = {
            id(entry): self._styles.get(self._line_name(entry), {"color": GREY})["color"]
            for entry in failed
        }
        rows = [colour for colour in (*COLOURS, GREY) if colour in colours.values()]
        top = axes.get_ylim()[1]
        edge, row = (top, top * _ROW_HEIGHT) if above else (0, -top * _ROW_HEIGHT)
        end = edge + row * (len(rows) + 1)
        axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= top])
        axes.axhspan(edge, end, color="#F3F3F3", linewidth=0, zorder=0.6)
        axes.set_ylim(min(0, end), max(top, end))
        for is_oom, marker, name in ((True, "x", "did not fit"), (False, "1", "failed")):
            if own := [entry for entry in failed if (entry.record.status == "oom") == is_oom]:
                shades = [colours[id(entry)] for entry in own]
                heights = [edge + row * (rows.index(shade) + 1) for shade in shades]
                axes.scatter(list(map(x_of, own)), heights, c=shades, marker=marker)
                axes.scatter([], [], marker=marker, color=DARK_GREY, label=name)

    def progress(self) -> Plot:
        axes = new_axes("Trials so far", self._rate_label, height=3.2)
        # A trial has an entry for each card that it ran on.
        count = {id(entry): n for n, entry in enumerate(self._entries, start=1)}
        self._draw_lines(axes, lambda e: (count[id(e)], self._rate(e)), joined=False)
        trials = list(count.values())
        so_far = itertools.accumulate((self._rate(entry) for entry in self._entries), max)
        axes.step(trials, list(so_far), where="post", color=GREY, zorder=0, label="best so far")
        if failed := [count[id(e)] for e in self._entries if e.record.finished and not e.ok]:
            axes.plot(
                failed, [0] * len(failed), "x", color=DARK_GREY, clip_on=False, label="failed"
            )
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.xaxis.get_major_locator().set_params(integer=True)
        thousands(axes.yaxis)
        return finish(axes, "progress", "The search's progress")

    def heat_map(self) -> list[Plot]:
        """For a grid of exactly two keys."""
        if self._run.kind != "grid" or len(self._line_keys) != 1 or not self._run.comparable:
            return []
        keys = self.x_key, self._line_keys[0]
        cells = {(_value(e, keys[0]), _value(e, keys[1])): e for e in self._entries}
        columns, rows = (_in_order(each) for each in zip(*cells, strict=True))
        if len(columns) > len(rows) and len(columns) > _MOST_COLUMNS:
            keys, columns, rows = keys[::-1], rows, columns
            cells = {place[::-1]: entry for place, entry in cells.items()}
        if len(columns) > _MOST_COLUMNS or len(rows) > _MOST_HEAT_ROWS:
            return []
        axes = new_axes(*keys, height=1.3 + 0.42 * len(rows))
        fastest = max(map(self._rate, self._entries))
        shades = [[math.nan] * len(columns) for _ in rows]
        for (column, row), entry in cells.items():
            x, y = columns.index(column), rows.index(row)
            text, colour = _FAILURES.get(entry.record.status, entry.record.status), DARK_GREY
            if entry.ok:
                shades[y][x] = self._rate(entry) / fastest
                text = f"{number(self._rate(entry))}\n{format_size(entry.peak_bytes or 0)}"
                colour = "white" if shades[y][x] > _DARK_SHADE else "black"
            axes.text(x, y, text, ha="center", va="center", size=7.5, color=colour)
        axes.imshow(shades, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        axes.set_xticks(range(len(columns)), [label(each, 11, 3) for each in columns])
        axes.set_yticks(range(len(rows)), [label(each, 24) for each in rows])
        axes.grid(visible=False)
        return [finish(axes, "heat_map", f"{self._rate_label} and peak memory")]


def _in_order(texts: Iterable[str]) -> list[str]:
    """Each once. Numbers are sorted, and names stay as the user listed them."""
    unique = list(dict.fromkeys(texts))
    return sorted(unique, key=float) if all(map(_is_number, unique)) else unique


def _spaced(places: dict[str, float], logarithmic: bool) -> list[str]:
    """Choose as many of an axis's labels as fit side by side."""
    position = {text: math.log(x) if logarithmic else x for text, x in places.items()}
    gap = (max(position.values()) - min(position.values())) / _MOST_TICKS
    kept: list[str] = []
    for text in sorted(places, key=position.__getitem__):
        if not kept or position[text] - position[kept[-1]] >= gap:
            kept.append(text)
    return kept


def scaling_plot(curves: dict[str, list[ScalingPoint]]) -> Plot:
    axes = new_axes("Devices", "Scaling efficiency (%)", height=3.2)
    for place, (name, points) in enumerate(curves.items()):
        devices = [point.devices for point in points]
        efficiency = [100 * point.efficiency for point in points]
        if place < len(COLOURS):
            look = {"color": COLOURS[place], "marker": MARKERS[place], "label": label(name)}
        else:
            is_first_grey = place == len(COLOURS)
            look = {
                "color": GREY,
                "marker": ".",
                "label": "other settings" if is_first_grey else "",
            }
        axes.plot(devices, efficiency, **look)
    axes.axhline(100, color=GREY, linestyle="--", linewidth=1)
    axes.set_xticks(sorted({point.devices for points in curves.values() for point in points}))
    axes.set_ylim(0, None)
    return finish(axes, "scaling", "Scaling efficiency against devices")
