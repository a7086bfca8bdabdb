"""Print results on standard output."""

import re
import sys
from pathlib import Path

import rich.box
import rich.table
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from sweep.base.text import printable, width_of, wrapped
from sweep.records.folder import attempt_path

from .answer import train_command
from .blocks import Cell, Headline, Table, figure, settings_of
from .extras import describe_offer, offers_of
from .findings.headline import best_study, headline_of
from .findings.insight import kernel_shares
from .findings.ranking import fastest_study, ranking_table
from .load import Run, load_runs
from .pages.train_report import time_table, training_headline

_MOST_ROWS = 40  # A longer table would not fit on a screen, and the report has every row.
_TOP_KERNELS, _KERNEL_CHARACTERS = 8, 72
# While a table is too wide, these columns are left out in turn.
_DETAILS = ("95% interval", "Spread", "MFU", "ms/step")
_SHELL_WORD = re.compile(r"""(?:[^\s'"]|'[^']*'|"[^"]*")+""")  # as `shlex.join` quotes them
_SHORT_TITLE = 20  # characters; after a longer one, a command begins on a line of its own
_EXIT_BAD_INPUT = 2  # Command-line tools exit so by convention when they are used wrongly.
_EXIT_INTERRUPTED = 130  # Shells report Ctrl-C as 128 plus the number of SIGINT.


def _width() -> int:
    return width_of(sys.stdout)


def say(text: str, style: str = "") -> None:
    lines = (wrapped(line, _width()) for line in printable(text).split("\n"))
    Console(soft_wrap=True).print(Text("\n".join(lines), style=style))


def warn(text: str) -> None:
    print(wrapped(f"Warning: {printable(text)}", width_of(sys.stderr)), file=sys.stderr)


def _print_command(title: str, command: str) -> None:
    """Long commands go on after a backslash, so that they can be pasted."""
    lines = wrapped(f"{title}:", _width()).split("\n")
    if len(title) > _SHORT_TITLE:
        lines.append("   ")
    for word in _SHELL_WORD.findall(printable(command)):
        if len(f"{lines[-1]} {word} \\") > _width():
            lines[-1] += " \\"
            lines.append("   ")
        lines[-1] += f" {word}"
    print(*lines, sep="\n")


def print_table(table: Table) -> None:
    console = Console(width=_width())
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
        drawn.add_row(*(Padding(Text(printable(cell.text)), (0, 0, 0, 1)) for cell in row))
    with console.capture() as captured:
        console.print(drawn)
    print("", *(line.rstrip() for line in captured.get().splitlines()), "", sep="\n", flush=True)


def _short_ranking(run: Run) -> Table:
    table = ranking_table(run)
    # The last column keeps only the status, since an error's text was shown as it happened.
    rows = [[*row[:-1], Cell(re.split("[:,]", row[-1].text)[0])] for row in table.rows[:_MOST_ROWS]]
    columns = {name: [row[place] for row in rows] for place, name in enumerate(table.header)}
    for name in _DETAILS:
        widths = (max(len(n), *(len(cell.text) for cell in columns[n])) + 2 for n in columns)
        if sum(widths) > _width():
            columns.pop(name, None)
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def _print_profile(run: Run) -> None:
    if not (run.best and (record := run.best.record).kernels):
        return
    rows = [
        [figure(share, "{:.1%}"), figure(each.calls), Cell(each.name[:_KERNEL_CHARACTERS])]
        for each, share in kernel_shares(record)[:_TOP_KERNELS]
    ]
    say(f"The top kernels of {settings_of(run.best)}:")
    print_table(Table(["Share", "Calls", "Kernel"], rows))
    say(f"Trace: {attempt_path(run.folder, record.trial, record.attempt, '.trace.json')}")


def _print_answer(run: Run, headline: Headline, next_command: str) -> None:
    """What needs care comes first, so that the output ends with the answer itself."""
    for warning in headline.warnings:
        warn(warning)
    for sentence in headline.sentences if headline.figures else ():
        say(sentence)
    if headline.changes:
        say("What each change gave:")
    for change in headline.changes:
        say(f"  {change}")
    if headline.slow_lines:
        say("Lines that still cost time:")
    for line in headline.slow_lines:
        say(f"  {line}")
    print()
    say(headline.heading, "bold")
    if headline.what_changes:
        say(f"  Changes: {headline.what_changes}")
    for line in filter(None, [*(headline.figure_lines or headline.sentences), headline.limit]):
        say(f"  {line}")
    for offer in offers_of(run.best) if run.best else ():
        _print_command(
            f"If you accept other rounding, {describe_offer(offer)}",
            train_command(run, offer.overrides),
        )
    if next_command:
        _print_command("Next", next_command)


def _show_run(run: Run, report: Path) -> None:
    next_command = ""
    if run.kind == "train":
        print_table(time_table(run))
        headline = training_headline(run)
    else:
        print_table(_short_ranking(run))
        if len(run.entries) > _MOST_ROWS:
            say(f"The report has {len(run.entries) - _MOST_ROWS:,} more rows.")
        _print_profile(run)
        headline = headline_of(run)
        if run.kind == "tune" or (run.best and len(run.entries) > 1):
            next_command = train_command(run) if run.best else headline.command
    say(f"Report: {report}")
    _print_answer(run, headline, next_command)


def show_folder(folder: Path) -> list[Run]:
    runs = load_runs([folder])
    show_runs(runs, folder)
    return runs


def show_runs(runs: list[Run], folder: Path) -> None:
    if len(runs) == 1:
        return _show_run(runs[0], folder / "report.html")
    for run in runs:
        say(f"\n{run.title}", "bold")
        _show_run(run, run.folder / "report.html")
    say(f"\nSide by side: {folder / 'report.html'}")
    for sentence in best_study(runs):
        say(sentence, "bold")
    if fastest := fastest_study(runs):
        _print_command("Next", train_command(fastest))
    return None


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
