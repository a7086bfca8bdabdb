"""A report is made of these pieces. They hold plain text, which each output escapes for itself."""

from dataclasses import dataclass, field

from sweep.base.sizes import format_size
from sweep.base.stats import Estimate
from sweep.base.text import number
from sweep.job.choose import job_of
from sweep.records.verdict import Entry


@dataclass(frozen=True)
class Cell:
    text: str
    order: float | None = None  # A cell that has an order is sorted and aligned as a number.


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
    what_changes: str = ""  # from what to what
    # Each figure has a name, a value and a remark.
    figures: list[tuple[str, str, str]] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)  # what each of a winner's gave
    slow_lines: list[str] = field(default_factory=list)
    offers: list[str] = field(default_factory=list)
    limit: str = ""
    warnings: list[str] = field(default_factory=list)
    about_command: str = ""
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
    # These plots are left off the page, but written to files because scripts expect them.
    unshown: list[Plot] = field(default_factory=list)

    def plots(self) -> list[Plot]:
        parts = [self.plot, *(part for section in self.sections for part in section.parts)]
        return [part for part in parts if isinstance(part, Plot)] + self.unshown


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


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def settings_of(entry: Entry) -> str:
    """Name an entry by the settings that were varied, or else by its model and batch."""
    note, varied = entry.record.study, entry.record.varied
    if note and note.real_settings:
        varied = note.real_settings
    elif note and note.projected_rate:  # the first release did not store the real accumulation
        varied = {key: value for key, value in varied.items() if key != "accumulation"}
    if varied:
        return " ".join(f"{key}={value}" for key, value in varied.items())
    job = job_of(entry.record)
    # A label lists the user's fixed settings, as if a study's other rows lacked them.
    return job.title if note else job.label()
