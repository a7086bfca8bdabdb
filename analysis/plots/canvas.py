"""Give every plot the same look."""

import contextlib
import io
import math
import textwrap
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sweep.base.sizes import GIB, MIB
from sweep.base.text import printable

from ..blocks import Plot

# People with any common colour blindness can tell these colours of Okabe and Ito's apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "h")
GREY = "#B0B0B0"
DARK_GREY = "#555555"
RING = {"s": 170, "facecolors": "none", "edgecolors": "black", "zorder": 5}  # around a best point
# A legend gets as many columns as fit a plot's width, and the plot grows by the legend's height.
_LEGEND_WIDTH_CHARACTERS = 95
_LEGEND_MARKER_CHARACTERS = 10
_LEGEND_ROW_INCHES = 0.16
_CHARACTER_SIZE = (0.013, 0.035)  # in a point's label, as shares of the plot's width and height
_LABEL_GAP = 0.062  # of the plot's height; it clears the ring
_MOST_LABELS = 60  # more could not be read
_DRAWING = threading.RLock()  # Matplotlib's style is global, so one thread draws at a time.
_STYLE = {
    "text.parse_math": False,  # A model called $x$ must not be typeset as a formula.
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10,
    "grid.color": "#E8E8E8",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "svg.hashsalt": "stepsweep",
}


@contextlib.contextmanager
def style() -> Iterator[None]:
    with _DRAWING, mpl.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type, unused-ignore]
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")
        yield


def new_axes(x_label: str, y_label: str, *, height: float = 3.7) -> Any:
    axes = Figure(figsize=(6.2, height), layout="constrained").subplots()
    axes.set(xlabel=label(x_label), ylabel=label(y_label))
    return axes


def label(text: str, width: int = 80, lines: int = 2) -> str:
    return "\n".join(textwrap.wrap(printable(text), width, max_lines=lines, placeholder="…"))


def label_points(axes: Any, points: list[tuple[float, float, str]]) -> None:
    """Each label goes above its point, or else below. Earlier points come first.

    A label is left out where it would cover a label or a point, or repeat one that is close by.
    """
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    shares = [(x / (right - left), y / (top - bottom), label(text, 16, 1)) for x, y, text in points]
    width, height = _CHARACTER_SIZE
    taken = [(x, y, "o") for x, y, _ in shares]  # a point takes about the room of a letter
    labelled: list[tuple[float, float, str]] = []

    def near(x: float, y: float, text: str, others: list[tuple[float, float, str]]) -> list[str]:
        return [
            other
            for across, up, other in others
            if abs(x - across) < width * len(text + other) / 2 and abs(y - up) < height
        ]

    for x, y, text in shares[:_MOST_LABELS]:
        free = [up for up in (y + _LABEL_GAP, y - _LABEL_GAP) if not near(x, up, text, taken)]
        if free and text not in near(x, y, text, labelled):
            taken.append((x, free[0], text))
            labelled.append((x, y, text))
            look = {"size": 7, "color": DARK_GREY, "ha": "center", "va": "center"}
            blank = {"facecolor": "white", "linewidth": 0, "pad": 0.5}  # a line may pass behind it
            axes.text(x, free[0], text, transform=axes.transAxes, bbox=blank, zorder=2, **look)


def thousands(axis: Any) -> None:
    axis.set_major_formatter(EngFormatter(sep=""))


def memory_unit(sizes: Sequence[float]) -> tuple[str, float]:
    return ("GiB", GIB) if max(sizes, default=0) >= GIB else ("MiB", MIB)


def finish(axes: Any, name: str, title: str) -> Plot:
    axes.set_title(label(title, 70))
    figure = axes.figure
    handles, names = axes.get_legend_handles_labels()
    if handles:
        longest = max(len(line) for text in names for line in text.splitlines())
        fitting = _LEGEND_WIDTH_CHARACTERS // (longest + _LEGEND_MARKER_CHARACTERS)
        columns = max(1, min(len(names), fitting))
        rows = math.ceil(len(names) / columns) + sum(text.count("\n") for text in names)
        figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * rows)
        figure.legend(handles, names, loc="outside lower center", ncols=columns)
    png, svg = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=150)
    figure.set_layout_engine("none")  # The SVG reuses the layout that was made for the PNG.
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Plot(name, title, png.getvalue(), svg.getvalue())
