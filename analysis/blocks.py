"""The pieces that a report is made of. They hold plain text; each output escapes it its own way."""

from dataclasses import dataclass, field

from sweep.base.sizes import format_size
from sweep.base.stats import Estimate
from sweep.records.verdict import Entry


@dataclass(frozen=True)
class Cell:
    text: str
    order: float | None = None  # makes it a number, for sorting and alignment


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[Cell]]

    def is_numeric(self, column: int) -> bool:
        return any(row[column].order is not None for row in self.rows)


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    png: bytes
    svg: bytes


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: list[str]


@dataclass(frozen=True)
class Section:
    title: str
    parts: "list[Part]"
    folded: bool = False


Part = str | Table | Plot | Code | Bullets | Section


@dataclass(frozen=True, kw_only=True)
class Headline:
    title: str
    settings: str = ""
    figures: list[tuple[str, str, str]] = field(default_factory=list)  # name, value, remark
    sentences: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    command: str = ""

    @property
    def heading(self) -> str:
        return f"{self.title}: {self.settings}" if self.settings else self.title

    @property
    def figure_lines(self) -> list[str]:
        return [
            f"{name}: {value} ({remark})" if remark else f"{name}: {value}"
            for name, value, remark in self.figures
        ]


@dataclass(frozen=True, kw_only=True)
class Page:
    name: str
    subtitle: str
    headline: Headline
    plot: Plot | None
    sections: list[Section]
    unshown: list[Plot] = field(default_factory=list)  # still written, since scripts expect them

    def plots(self) -> list[Plot]:
        parts = [self.plot, *(part for section in self.sections for part in section.parts)]
        return [part for part in parts if isinstance(part, Plot)] + self.unshown


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def figure(value: float | None, template: str = "") -> Cell:
    if value is None:
        return Cell("")
    return Cell(template.format(value) if template else number(value), value)


def size_cell(size_bytes: int | None) -> Cell:
    return Cell(format_size(size_bytes), size_bytes) if size_bytes else Cell("")


def interval(estimate: Estimate, template: str = "") -> str:
    if estimate.low is None or estimate.high is None:
        return ""
    return f"{figure(estimate.low, template).text} to {figure(estimate.high, template).text}"


def settings_of(entry: Entry) -> str:
    record = entry.record
    size_key = "batch_size" if record.config["batch_size"] else "token_budget"
    default = {"model": record.config["model"]["preset"], size_key: record.config[size_key]}
    return " ".join(f"{key}={value}" for key, value in (record.varied or default).items())
