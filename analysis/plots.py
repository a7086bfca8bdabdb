"""Plots of a grid or a study. Their axes and lines follow from what the run varied."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from sweep.catalog.settings import SETTINGS
from sweep.records.verdict import Entry

from .blocks import Plot, settings_of
from .canvas import COLOURS, GREY, MARKERS, finish, label, memory_unit, new_axes, thousands
from .load import Run
from .ranking import screened_rate
from .table import MEMORY_KINDS, PHASES, setting_of

_MOST_BARS = 8
_DEFAULTS = {(key, setting.default_label) for key, setting in SETTINGS.items()}


def _is_number(text: str) -> bool:
    try:
        return abs(float(text)) < float("inf")
    except ValueError:
        return False


class Plotter:
    def __init__(self, run: Run) -> None:
        self._run = run
        # A study's confirmations repeat screened points, so the lines show the screening.
        self._entries = [entry for entry in run.entries if entry.record.role != "confirm"]
        values = {k: {setting_of(e.record, k) for e in self._entries} for k in run.varied}
        keys = [key for key in run.varied if len(values[key]) > 1]
        if run.kind == "tune":
            keys = [key for key in keys if key not in ("accumulation", "memory_cap")]
        numeric = [key for key in keys if all(map(_is_number, values[key]))]
        size_key = "batch_size" if run.records[0].config["batch_size"] else "token_budget"
        self.x_key = size_key if size_key in numeric or not keys else (numeric or keys)[0]
        self._x_is_number = self.x_key in numeric or not keys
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
            if e.record.config["memory_cap"] and e.record.memory
        }
        self._cap = caps.pop() if len(caps) == 1 else None
        self._rate_label = f"Throughput ({run.unit}/s)"
        self._memory_label = f"Peak memory ({self._unit})"

    def _line_name(self, entry: Entry) -> str:
        pairs = [(key, setting_of(entry.record, key)) for key in self._line_keys]
        if self._run.kind == "tune":
            pairs = [pair for pair in pairs if pair not in _DEFAULTS] or pairs[:1]
        else:
            pairs = [pair for pair in pairs if pair[0] in entry.record.varied] or pairs
        card = f" on {entry.card}" if len(self._run.cards) > 1 else ""
        return " ".join(f"{key}={value}" for key, value in pairs) + card

    def _rate(self, entry: Entry) -> float:
        """In the run's unit, which is samples if some of its models have no tokens."""
        record = entry.record
        scale = (record.per_second(self._run.unit) or 0) / record.rate if record.rate else 0
        return screened_rate(entry) * scale

    def _memory(self, entry: Entry) -> float:
        return (entry.peak_bytes or 0) / self._bytes

    def _draw_lines(
        self, axes: Any, point: Callable[[Entry], tuple[float, float]], joined: bool
    ) -> None:
        others: list[float] = []
        for name in dict.fromkeys([*self._styles, *self._lines]):  # the legend, fastest first
            points = sorted(point(entry) for entry in self._lines[name] if entry.ok)
            if name not in self._styles:
                others += [value for xy in (*points, (float("nan"),) * 2) for value in xy]
            elif points:
                options = {"label": label(name) or None, "linestyle": "-" if joined else "none"}
                axes.plot(*zip(*points, strict=True), markersize=5, **options, **self._styles[name])
        if others:
            line = {"linestyle": "-" if joined else "none", "linewidth": 0.6, "zorder": 1}
            axes.plot(
                others[::2], others[1::2], marker=".", color=GREY, label="other settings", **line
            )

    def _draw_cap(self, line: Callable[..., Any]) -> None:
        highest = max(entry.peak_bytes or 0 for entry in self._run.entries)
        if self._cap and self._cap < 5 * highest:  # a far cap would squeeze the points together
            line(self._cap / self._bytes, color="#555555", linestyle="--", linewidth=1, label="cap")

    def tradeoff(self) -> Plot:
        axes = new_axes(self._memory_label, self._rate_label, height=3.4)
        self._draw_lines(axes, lambda entry: (self._memory(entry), self._rate(entry)), joined=False)
        front: list[tuple[float, float]] = []
        for memory, loss in sorted(
            (self._memory(e), -self._rate(e)) for e in self._entries if e.ok
        ):
            if not front or -loss > front[-1][1]:
                front.append((memory, -loss))
        if len(front) > 1 and self._run.comparable:
            xs, ys = zip(*front, strict=True)
            axes.step(xs, ys, where="post", color=GREY, linewidth=1, zorder=0, label="Pareto front")
        if (best := self._run.best) and len(self._run.entries) > 1:
            ring = {"s": 170, "facecolors": "none", "edgecolors": "black", "zorder": 5}
            name = "recommended" if self._run.kind == "tune" else "fastest"
            axes.scatter(self._memory(best), self._rate(best), label=name, **ring)
            if self._run.kind == "tune":  # its confirmed figures, which no screened point has
                axes.scatter(self._memory(best), self._rate(best), s=8, color="black", zorder=5)
        self._draw_cap(axes.axvline)
        axes.update_datalim([(0, 0)])
        axes.margins(0.08)
        axes.set(xlim=(0, None), ylim=(0, None))
        thousands(axes.yaxis)
        return finish(axes, "tradeoff", "Throughput against memory")

    def against_size(self, memory: bool) -> Plot:
        axes = new_axes(self.x_key, self._memory_label if memory else self._rate_label)
        texts = list(dict.fromkeys(setting_of(entry.record, self.x_key) for entry in self._entries))
        places = {text: float(text) if self._x_is_number else n for n, text in enumerate(texts)}
        height = self._memory if memory else self._rate

        def x_of(entry: Entry) -> float:
            return places[setting_of(entry.record, self.x_key)]

        self._draw_lines(axes, lambda entry: (x_of(entry), height(entry)), self._x_is_number)
        if memory:
            self._draw_cap(axes.axhline)
        low, high = min(places.values()), max(places.values())
        if self._x_is_number and 0 < low * 4 <= high:
            axes.set_xscale("log", base=2)
            axes.minorticks_off()
        ticks = _spaced(places, logarithmic=axes.get_xscale() == "log")
        axes.set_xticks([places[text] for text in ticks], [label(text, 16, 3) for text in ticks])
        axes.update_datalim([(low, 0), (high, 0)])
        axes.margins(0.06)
        axes.set_ylim(0, None)
        self._mark_failures(axes, x_of)
        if not memory:
            thousands(axes.yaxis)
        name = "memory" if memory else "throughput"
        return finish(axes, name, f"{name.capitalize()} against {self.x_key}")

    def _mark_failures(self, axes: Any, x_of: Callable[[Entry], float]) -> None:
        """In a band above the scale, where nobody can read a value off them."""
        if not (failed := [entry for entry in self._entries if not entry.ok]):
            return
        colours = {
            entry.record.trial: self._styles.get(self._line_name(entry), {"color": GREY})["color"]
            for entry in failed
        }
        rows = [colour for colour in (*COLOURS, GREY) if colour in colours.values()]
        top = axes.get_ylim()[1]
        ceiling = top * (1.03 + 0.05 * len(rows))
        axes.set_yticks([tick for tick in axes.get_yticks() if tick <= top])
        axes.axhspan(top, ceiling, color="#F3F3F3", linewidth=0, zorder=0.6)
        axes.set_ylim(0, ceiling)
        for is_oom, marker, name in ((True, "x", "did not fit"), (False, "1", "failed")):
            if own := [entry for entry in failed if (entry.record.status == "oom") == is_oom]:
                shades = [colours[entry.record.trial] for entry in own]
                heights = [top * (1.04 + 0.05 * rows.index(shade)) for shade in shades]
                axes.scatter(list(map(x_of, own)), heights, c=shades, marker=marker)
                axes.scatter([], [], marker=marker, color="#555555", label=name)

    def progress(self) -> Plot:
        axes = new_axes("Trial", self._rate_label, height=3.2)
        self._draw_lines(axes, lambda entry: (entry.record.trial, self._rate(entry)), joined=False)
        trials = [entry.record.trial for entry in self._entries]
        so_far = itertools.accumulate((self._rate(entry) for entry in self._entries), max)
        axes.step(trials, list(so_far), where="post", color=GREY, zorder=0, label="best so far")
        if failed := [entry.record.trial for entry in self._entries if not entry.ok]:
            axes.plot(
                failed, [0] * len(failed), "x", color="#555555", clip_on=False, label="failed"
            )
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.xaxis.get_major_locator().set_params(integer=True)
        thousands(axes.yaxis)
        return finish(axes, "progress", "The search's progress")

    def breakdown(self, memory: bool) -> Plot | None:
        """Stacked bars for the leading configurations, and for a study's start."""
        usable = [
            e
            for e in self._run.entries
            if e.ok and e.record.phase_seconds and e.record.role != "screen"
        ]
        confirmed = {settings_of(e) for e in usable if e.record.role == "confirm"}
        usable = [
            e for e in usable if e.record.role != "baseline" or settings_of(e) not in confirmed
        ]
        shown = sorted(usable, key=lambda entry: -entry.rate.value)[:_MOST_BARS]
        if not shown:
            return None
        if memory:
            parts = {
                kind: [
                    (getattr(e.record.memory, f"{kind}_bytes", 0) or 0) / self._bytes for e in shown
                ]
                for kind in MEMORY_KINDS
            }
            rest = [
                self._memory(e) - sum(p[i] for p in parts.values()) for i, e in enumerate(shown)
            ]
            parts["context, cache and graphs"] = [size if size > 1e-6 else 0 for size in rest]
        else:
            parts = {p: [1000 * e.record.phase_seconds.get(p, 0) for e in shown] for p in PHASES}
        x_label = f"Memory ({self._unit})" if memory else "Time in one optimizer step (ms)"
        axes = new_axes(x_label, "", height=1.1 + 0.42 * len(shown))
        left = [0.0] * len(shown)
        shades = ("#332288", "#88CCEE", "#DDCC77", "#117733", "#AA4499")  # not the lines' colours
        for (name, sizes), colour in zip(parts.items(), shades, strict=True):
            if any(sizes):
                axes.barh(
                    range(len(shown)), sizes, left=left, color=colour, label=name, height=0.65
                )
                left = [a + b for a, b in zip(left, sizes, strict=True)]
        axes.set_yticks(range(len(shown)), [label(settings_of(e), 34, 3) for e in shown], size=7.5)
        axes.invert_yaxis()
        axes.grid(axis="y", visible=False)
        if memory:
            return finish(axes, "memory_by_kind", "Memory by kind")
        return finish(axes, "time_by_phase", "Time by phase")


def _spaced(places: dict[str, float], logarithmic: bool) -> list[str]:
    """As many of the values as fit side by side."""
    position = {text: math.log(x) if logarithmic else x for text, x in places.items()}
    gap = (max(position.values()) - min(position.values())) / 13
    kept: list[str] = []
    for text in sorted(places, key=position.__getitem__):
        if not kept or position[text] - position[kept[-1]] >= gap:
            kept.append(text)
    return kept


def scaling_plot(curves: dict[str, list[tuple[int, float, float]]]) -> Plot:
    axes = new_axes("Devices", "Scaling efficiency (%)", height=3.2)
    for place, (name, points) in enumerate(curves.items()):
        devices, efficiency = [n for n, _, _ in points], [100 * e for _, _, e in points]
        look = {"color": GREY, "marker": ".", "label": "other settings" * (place == len(COLOURS))}
        if place < len(COLOURS):
            look = {"color": COLOURS[place], "marker": MARKERS[place], "label": label(name)}
        axes.plot(devices, efficiency, **look)
    axes.axhline(100, color=GREY, linestyle="--", linewidth=1)
    axes.set_xticks(sorted({n for points in curves.values() for n, _, _ in points}))
    axes.set_ylim(0, None)
    return finish(axes, "scaling", "Scaling efficiency against devices")
