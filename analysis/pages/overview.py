"""The report that sets several runs side by side."""

import itertools

from sweep.base.text import number
from sweep.records.verdict import Entry

from ..blocks import (
    Cell,
    Headline,
    Page,
    Part,
    Plot,
    Section,
    Table,
    figure,
    interval,
    settings_of,
    size_cell,
)
from ..findings.headline import best_study, headline_of
from ..findings.insight import environment_table
from ..findings.pairing import configurations
from ..findings.ranking import ranking_table, screened_rate_in
from ..load import Run
from ..plots.canvas import COLOURS, MARKERS, RING, finish, label, memory_unit, new_axes, thousands


def overview_page(runs: list[Run]) -> Page:
    """The runs are not ranked, since their hardware may differ."""
    summary, sentences = [], []
    for run in runs:
        best, headline = run.best, headline_of(run)
        row = [Cell(run.title), Cell(", ".join(run.cards))]
        row.append(Cell(headline.settings if best else " ".join(headline.sentences)))
        if best:
            rate = f"{number(best.rate.value)} {best.record.unit}/s"
            row += [
                Cell(rate, best.rate.value),
                Cell(interval(best.rate)),
                size_cell(best.promised_bytes),
            ]
            sentences.append(f"{run.title}: {rate} with {headline.settings}.")
        else:
            row += [Cell(""), Cell(""), Cell("")]
            sentences.append(f"{run.title}: {headline.heading}.")
        summary.append(row)
    header = ["Run", "Device", "Best settings", "Throughput", "95% interval", "Peak memory"]
    sections = [Section("The best of each run", [Table(header, summary)])]
    differences = environment_table(runs, differing_only=True)
    sections += [
        Section("Equal configurations", [_equal_configurations(runs)]),
        Section(
            "How the environments differ", [differences if differences.rows else "They do not."]
        ),
        *(Section(f"Ranking: {run.title}", [ranking_table(run)], folded=True) for run in runs),
    ]
    return Page(
        name=f"{len(runs)} runs",
        subtitle=", ".join(run.name for run in runs),
        headline=Headline(
            title="Side by side",
            sentences=[*best_study(runs), *sentences],
            warnings=[d for r in runs for d in r.damage],
        ),
        plot=_overview_plot(runs),
        sections=sections,
    )


def _equal_configurations(runs: list[Run]) -> Part:
    by_run = [configurations(run) for run in runs]
    rows = []
    for key in dict.fromkeys(key for found in by_run for key in found):
        present = [found[key] for found in by_run if key in found]
        if len(present) > 1:
            name, first = settings_of(present[0]), present[0].record
            if any(e.record.study and e.record.study.projected_rate for e in present):
                # These rates are not projected.
                name += f" (as screened, at accumulation={first.config['accumulation']})"
            row = [Cell(name)]
            for run, found in zip(runs, by_run, strict=True):
                row += _rate_and_memory(found.get(key), run.unit)
            rows.append(row)
    if not rows:
        return "These runs share none."
    names = []
    for run in runs:
        names += [
            f"{run.title}: {run.unit if run.cards else _unit(runs)}/s",
            f"{run.title}: memory",
        ]
    return Table(["Settings", *names], rows)


def _rate_and_memory(entry: Entry | None, unit: str) -> list[Cell]:
    if entry is None:
        return [Cell(""), Cell("")]
    rate = figure(entry.rate_in(unit)) if entry.ok else Cell(entry.record.status)
    return [rate, size_cell(entry.peak_bytes)]


def _unit(runs: list[Run]) -> str:
    return "tokens" if all(run.unit == "tokens" for run in runs if run.cards) else "samples"


def _overview_plot(runs: list[Run]) -> Plot:
    unit = _unit(runs)
    name, size = memory_unit([entry.peak_bytes or 0 for run in runs for entry in run.entries])
    axes = new_axes(f"Peak memory ({name})", f"Throughput ({unit}/s)", height=3.4)

    def places(entries: list[Entry]) -> tuple[list[float], list[float]]:
        xs = [(entry.peak_bytes or 0) / size for entry in entries]
        return xs, [screened_rate_in(entry, unit) for entry in entries]

    styles = itertools.cycle(zip(COLOURS, MARKERS, strict=True))
    for run, (colour, marker) in zip(runs, styles, strict=False):
        look = {"linestyle": "none", "color": colour, "marker": marker}
        screened = [e for e in run.entries if e.ok and e.record.role == "screen"]
        others = [e for e in run.entries if e.ok and e.record.role != "screen"]
        axes.plot(*places(others), label=label(f"run {run.title}"), **look)
        axes.plot(*places(screened), fillstyle="none", **look)
    if bests := [run.best for run in runs if run.best]:
        axes.scatter(*places(bests), label="the best of a run", **RING)
    axes.update_datalim([(0, 0)])
    axes.margins(0.08)
    axes.set(xlim=(0, None), ylim=(0, None))
    thousands(axes.yaxis)
    hollow = " (hollow: screened)" if any(run.kind == "tune" for run in runs) else ""
    return finish(axes, "tradeoff", f"Throughput against memory{hollow}")
