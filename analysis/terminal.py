"""Print results on standard output."""

import shlex
import sys
from pathlib import Path

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from sweep.base.text import printable

from .blocks import Cell, Headline, Table
from .headline import headline_of
from .load import Run, load_runs
from .ranking import ranking_table
from .train_report import time_table, training_headline

_MOST_ROWS = 40  # A longer table would not fit on a screen, and the report has every row.
_PIPED_WIDTH = 240  # A file or a pipe has no width, and at this one rows seldom wrap.
# A terminal that is narrower than this has no room for the columns in `_DETAILS`.
_NARROW_WIDTH = 130
_DETAILS = ("95% interval", "Spread", "Projected", "ms/step", "MFU")
_EXIT_BAD_INPUT = 2  # Command-line tools exit so by convention when they are used wrongly.
_EXIT_INTERRUPTED = 130  # Shells report Ctrl-C as 128 plus the number of SIGINT.


def say(text: str, style: str = "") -> None:
    Console(soft_wrap=True).print(Text(printable(text), style=style))


def warn(text: str) -> None:
    print(f"Warning: {printable(text)}", file=sys.stderr)


def print_table(table: Table) -> None:
    console = Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    for column, name in enumerate(table.header):
        is_number = table.is_numeric(column)
        drawn.add_column(
            Text(f" {printable(name)}"),
            justify="right" if is_number else "left",
            no_wrap=is_number or name == "Role",
            overflow="fold",
        )
    for row in table.rows:
        drawn.add_row(*(Text(f" {printable(cell.text)}") for cell in row))
    with console.capture() as captured:
        console.print(drawn)
    print("", *(line.rstrip() for line in captured.get().splitlines()), "", sep="\n", flush=True)


def _print_headline(headline: Headline) -> None:
    say(headline.heading, "bold")
    for line in headline.figure_lines:
        say(f"  {line}")
    for sentence in headline.sentences:
        say(f"  {sentence}")
    for warning in headline.warnings:
        warn(warning)


def show_run(run: Run) -> None:
    if run.kind == "train":
        print_table(time_table(run))
        _print_headline(training_headline(run))
        return
    table = ranking_table(run)
    # The last column keeps only the status, since an error's text was shown as it happened.
    rows = [[*row[:-1], Cell(row[-1].text.partition(":")[0])] for row in table.rows[:_MOST_ROWS]]
    narrow = sys.stdout.isatty() and Console().width < _NARROW_WIDTH
    kept = [c for c, name in enumerate(table.header) if not (narrow and name in _DETAILS)]
    print_table(Table([table.header[c] for c in kept], [[row[c] for c in kept] for row in rows]))
    if len(table.rows) > _MOST_ROWS:
        say(f"The report has {len(table.rows) - _MOST_ROWS:,} more rows.")
    headline = headline_of(run)
    _print_headline(headline)
    if run.kind == "tune" and run.best:
        say(f"  Reproduce: {headline.command}")
        say(f"  Settings: {run.folder / 'best.yaml'}")
        if "script" in run.best.record.config:
            say(f"  Train with them: sweep train {shlex.quote(str(run.folder / 'best.yaml'))}")


def show_folder(folder: Path) -> list[Run]:
    runs = load_runs([folder])
    show_runs(runs, folder)
    return runs


def show_runs(runs: list[Run], folder: Path) -> None:
    for run in runs:
        if len(runs) > 1:
            say(f"\n{run.name}", "bold")
        show_run(run)
    say(f"Report: {folder / 'report.html'}")


def _status_of(run: Run) -> int:
    records = run.records[-1:] if run.kind == "train" else run.records
    if (note := records[0].training) and note.exit_status is not None:  # of the user's own script
        return note.exit_status
    succeeded = run.best is not None if run.kind == "tune" else any(each.ok for each in records)
    if succeeded:
        return 0
    if run.kind == "train" and not records[0].finished:
        return _EXIT_INTERRUPTED
    return _EXIT_BAD_INPUT if any(record.bad_input for record in records) else 1


def exit_status(runs: list[Run]) -> int:
    return max(map(_status_of, runs), default=1)
