"""Decide what a report says, and in which order."""

import itertools
from pathlib import Path

from sweep.base.text import number
from sweep.catalog.declaration import label_of
from sweep.catalog.settings import SCRIPT_SETTINGS, SETTINGS, unsearched
from sweep.catalog.spec import situation_of, spec_of
from sweep.records.folder import attempt_path
from sweep.records.record import Record
from sweep.records.verdict import Entry

from . import breakdowns, insight
from .blocks import (
    Bullets,
    Cell,
    Code,
    Headline,
    Page,
    Part,
    Plot,
    Section,
    Table,
    counted,
    figure,
    interval,
    settings_of,
    size_cell,
)
from .canvas import COLOURS, MARKERS, finish, label, memory_unit, new_axes, thousands
from .export import exports
from .headline import best_study, headline_of
from .load import Run
from .pairing import configurations
from .plots import Plotter, scaling_plot
from .ranking import memory_levels, ranked, ranking_table

_MEMORY_METHOD = (
    "On a GPU, peak memory is what nvidia-smi shows for the process: reserved memory and the CUDA "
    "context. On a CPU it is the peak of live tensors."
)
_METHOD = [
    "Each attempt runs in a fresh process. After the first step and a warm-up, it times blocks "
    "of whole optimizer steps, and waits for the device only at a block's edges.",
    "Throughput is real, unpadded tokens (or samples) over seconds. Spread is the standard "
    "deviation of one process's blocks. Intervals are 95% Student intervals over processes.",
    f"{_MEMORY_METHOD} Phases come from a pass of their own.",
    "Ranks marked = cannot be told from the first of them.",
]
_TRAINING_METHOD = [
    "Throughput is real, unpadded tokens (or samples) over seconds.",
    _MEMORY_METHOD,
]
_STUDY_METHOD = (
    "A screening trial runs a short accumulation. Tables and plots show the real one, and the rate "
    "projected for it. Only confirmations, in interleaved fresh processes, decide the winner."
)


def subtitle(run: Run) -> str:
    record = run.records[0]
    models = dict.fromkeys(spec_of(each).model.preset for each in run.records)
    cards = " and ".join(run.cards) or record.environment.get("device", "")
    count = counted(len(run.records), "attempt")
    date = record.ended.partition("T")[0]
    return " · ".join(filter(None, [", ".join(models), cards, count, date]))


def run_page(run: Run) -> Page:
    best, plotter = run.best, Plotter(run)
    sections = [Section("Ranking", [*plotter.heat_map(), ranking_table(run)])]
    if waterfall := breakdowns.waterfall(run):
        note = (
            "Each bar is one measured trial. In another order, the changes would give other shares."
        )
        sections.insert(0, Section("Where the gain comes from", [*waterfall, note]))
    by_size = [plotter.against_size(memory=False), plotter.against_size(memory=True)]
    worth_showing = bool(run.cards) and len(run.entries) > 1  # A single point makes no line.
    if worth_showing:
        lines: list[Part] = list(by_size)
        if run.kind == "tune":
            lines.append(plotter.progress())
        sections.append(Section(f"Against {plotter.x_key}", lines))
    if run.kind == "tune" and best and run.comparable:
        note = (
            "For a smaller card, take the last row that fits it. These are this card's rates, and "
            "only of the settings that were tried; a study under that cap may find better."
        )
        sections.append(Section("The best at each level of memory", [memory_levels(run), note]))
    if curves := insight.scaling(run):
        rows = [
            [Cell(name), figure(devices), figure(rate), figure(efficiency, "{:.0%}")]
            for name, points in curves.items()
            for devices, rate, efficiency in points
        ]
        table = Table(["Settings", "Devices", f"{run.unit.capitalize()}/s", "Efficiency"], rows)
        note = "Efficiency is throughput for each device, against the fewest devices measured."
        sections.append(Section("Scaling", [scaling_plot(curves), table, note]))
    if bars := breakdowns.bars(run):
        step = breakdowns.memory_over_a_step(best.record) if best else []
        sections.append(Section("Where time and memory go", [*bars, *step, *_unlike_steps(run)]))
    if best and best.record.kernels:
        sections.append(Section("Profile of the best setting", _profile(best.record)))
    if best:
        costs = [*insight.compile_payoff(run, best), *insight.projection(run, best)]
        sections.append(Section("What a long run takes", costs))
        if findings := insight.diagnose(insight.with_phases(run, best), insight.tried_keys(run)):
            sections.append(Section("Diagnosis", [Bullets(findings)]))
        files: list[Part] = [_speed_settings(best.record)]
        for name, text in exports(best.record).items():
            files += [f"export/{name}", Code(text)]
        title = "Take the settings to your own trainer" if len(files) > 1 else "The settings"
        sections.append(Section(title, files, folded=True))
    sections += [trial_details(run), method_section(run)]
    return Page(
        name=run.name,
        subtitle=subtitle(run),
        headline=headline_of(run),
        plot=plotter.tradeoff() if run.cards else None,
        unshown=[] if worth_showing else by_size,
        sections=sections,
    )


def _speed_settings(record: Record) -> Table:
    spec, rows = spec_of(record), []
    needs = unsearched(situation_of(spec, record.facts, record.on_gpu))
    for key, setting in (SCRIPT_SETTINGS if spec.script else SETTINGS).items():
        if key.startswith("parallel.") and spec.parallel.kind != "fsdp":
            continue
        other = "keeps the maths" if setting.keeps_maths else "may change the maths"
        if key in needs and setting.is_default(spec.speed[key]):
            other = f"needs {needs[key]}"
        rows.append([Cell(setting.title), Cell(f"{key}={label_of(spec.speed[key])}"), Cell(other)])
    return Table(["Setting", "Value", "Another value"], rows)


def _profile(record: Record) -> list[Part]:
    return [*_modules(record), _kernels(record)]


def _modules(record: Record) -> list[Part]:
    if not record.modules:
        return [
            "There are no figures by module. A model that is compiled whole or replayed hides them."
        ]
    total = sum(each.forward_seconds + each.backward_seconds for each in record.modules)
    rows = [
        [
            Cell(each.name),
            figure((each.forward_seconds + each.backward_seconds) / total, "{:.1%}"),
            figure(1000 * each.forward_seconds),
            figure(1000 * each.backward_seconds or None),
            size_cell(each.weights_bytes),
            size_cell(each.saved_bytes),
        ]
        for each in record.modules
    ]
    header = ["Module", "Share", "Forward (ms)", "Backward (ms)", "Weights", "Kept for backward"]
    return ["Time and memory by module, for one micro-batch:", Table(header, rows)]


def _kernels(record: Record) -> Table:
    rows = [[Cell(k.name), figure(k.calls), figure(1000 * k.seconds)] for k in record.kernels]
    return Table(["Kernel", "Calls", "ms"], rows)


def _unlike_steps(run: Run) -> list[str]:
    shown = [e.record for e in run.entries if e.ok and e.record.role != "screen"]
    if len({record.per_step(record.unit) for record in shown}) < 2:
        return []
    return ["The fastest settings, in order. Their steps differ in size, so shorter is not faster."]


def trial_details(run: Run) -> Section:
    parts: list[Part] = []
    for _, entry in ranked(run):
        inner: list[Part] = [Code(entry.record.command)]
        inner += [part for record in entry.attempts for part in _attempt_details(record)]
        if entry.warnings:
            inner.append(Bullets(list(entry.warnings.values())))
        title = f"{entry.record.status}: {settings_of(entry)}"
        parts.append(Section(title, inner, folded=True))
    return Section("Each trial", parts, folded=True)


def _attempt_details(record: Record) -> list[Part]:
    path = attempt_path(Path(), record.trial, record.attempt, ".json")
    facts = [f"{path}: {record.message or record.status}"]
    if record.first_step_seconds is not None:
        cache = f", {record.compile_cache} compile cache" if record.compile_cache else ""
        facts.append(f"first step {number(record.first_step_seconds)} s{cache}")
    values = {"first loss": record.first_loss, "last loss": record.last_loss, **record.metrics}
    values |= {f"evaluation {name}": value for name, value in record.evaluation.items()}
    facts += [f"{name} {value:.4g}" for name, value in values.items() if value is not None]
    if record.blocks:
        times = (f"{b.steps} x {number(1000 * b.seconds / b.steps)}" for b in record.blocks)
        facts.append(f"blocks (steps x ms): {', '.join(times)}")
    parts: list[Part] = ["; ".join(facts)]
    if record.kernels:
        parts += _profile(record)
    if record.traceback:
        parts.append(Code(record.traceback))
    return parts


def method_section(run: Run) -> Section:
    methods = {"grid": _METHOD, "tune": [*_METHOD, _STUDY_METHOD], "train": _TRAINING_METHOD}
    parts: list[Part] = [Bullets(methods[run.kind])]
    if "command" in run.manifest:
        parts.append(Code(str(run.manifest["command"])))
    parts.append(insight.environment_table([run], differing_only=False))
    return Section("Method and environment", parts, folded=True)


def overview_page(runs: list[Run]) -> Page:
    """Set several runs side by side. They are not ranked, since their hardware may differ."""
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
                size_cell(best.peak_bytes),
            ]
            sentences.append(f"{run.title}: {rate} with {headline.settings}.")
        else:
            row += [Cell(""), Cell(""), Cell("")]
            sentences.append(f"{run.title}: {headline.title}.")
        summary.append(row)
    header = ["Run", "Device", "Best settings", "Throughput", "95% interval", "Peak memory"]
    sections = [Section("The best of each run", [Table(header, summary)])]
    differences = insight.environment_table(runs, differing_only=True)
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
            if first.study and first.study.projected_rate:  # these rates are not projected
                name += f" (as screened, at accumulation={first.config['accumulation']})"
            row = [Cell(name)]
            for run, found in zip(runs, by_run, strict=True):
                row += _rate_and_memory(found.get(key), run.unit)
            rows.append(row)
    if not rows:
        return "These runs share none."
    names = [f"{run.name}: {what}" for run in runs for what in (f"{run.unit}/s", "memory")]
    return Table(["Settings", *names], rows)


def _rate_and_memory(entry: Entry | None, unit: str) -> list[Cell]:
    if entry is None:
        return [Cell(""), Cell("")]
    rate = figure(entry.rate_in(unit)) if entry.ok else Cell(entry.record.status)
    return [rate, size_cell(entry.peak_bytes)]


def _overview_plot(runs: list[Run]) -> Plot:
    unit = "tokens" if all(run.unit == "tokens" for run in runs if run.cards) else "samples"
    name, size = memory_unit([entry.peak_bytes or 0 for run in runs for entry in run.entries])
    axes = new_axes(f"Peak memory ({name})", f"Throughput ({unit}/s)", height=3.4)
    styles = itertools.cycle(zip(COLOURS, MARKERS, strict=True))
    for run, (colour, marker) in zip(runs, styles, strict=False):
        entries = [entry for entry in run.entries if entry.ok]
        xs = [(entry.peak_bytes or 0) / size for entry in entries]
        ys = [entry.rate_in(unit) for entry in entries]
        axes.plot(
            xs, ys, linestyle="none", color=colour, marker=marker, label=label(f"run {run.title}")
        )
    axes.update_datalim([(0, 0)])
    axes.margins(0.08)
    axes.set(xlim=(0, None), ylim=(0, None))
    thousands(axes.yaxis)
    return finish(axes, "tradeoff", "Throughput against memory")
