"""Decide what a report says, and in which order."""

from pathlib import Path

from sweep.base.text import number
from sweep.catalog.declaration import label_of
from sweep.config.spec import spec_of
from sweep.job.choose import job_of
from sweep.records.folder import attempt_path
from sweep.records.record import Record

from ..blocks import (
    Bullets,
    Cell,
    Code,
    Page,
    Part,
    Section,
    Table,
    counted,
    figure,
    settings_of,
    size_cell,
)
from ..export import exports
from ..extras import proof_of
from ..findings import insight
from ..findings.diagnosis import diagnose_run
from ..findings.headline import headline_of
from ..findings.ranking import memory_levels, ranked, ranking_table
from ..load import Run
from ..plots import breakdowns
from ..plots.proof import proof_plot
from ..plots.rates import Plotter, scaling_plot

_MEMORY_METHOD = (
    "On a GPU, peak memory is what nvidia-smi shows for the process: reserved memory and the CUDA "
    "context. On a CPU it is the peak of live tensors."
)
_METHOD = [
    "After the first step and a warm-up, each attempt times blocks of whole optimizer steps, and "
    "waits for the device only at a block's edges. Only screening trials may share a process.",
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
_PROOF_METHOD = (
    "Both runs have dropout turned off, and give each example the same random numbers. Their first "
    "gradients are compared, and after each step their losses and how far their weights have moved."
)


def subtitle(run: Run) -> str:
    record = run.records[0]
    models = dict.fromkeys(job_of(each).title for each in run.records)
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
    if best and (proof := proof_of(best)):
        sections.insert(0, Section("The same training", [proof_plot(proof), _PROOF_METHOD]))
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
            "only of the settings that were tried; a study under that cap may find better. Of "
            "rates within 1%, the simpler setting counts as the best."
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
        sections.append(Section("Where time and memory go", [*bars, *_unlike_steps(run), *step]))
    if best and best.record.kernels:
        sections.append(Section("Profile of the best setting", _profile(best.record)))
    if best:
        costs = [*insight.compile_payoff(run, best), *insight.projection(run, best)]
        sections.append(Section("What a long run takes", costs))
        if findings := diagnose_run(run, best):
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
    needs = job_of(spec).unsearched(record.facts, record.on_gpu)
    for key, setting in job_of(spec).settings.items():
        if key.startswith("parallel.") and spec.parallel.kind != "fsdp":
            continue
        other = "keeps the maths" if setting.keeps_maths else "may change the maths"
        if key in needs and setting.is_default(spec.speed[key]):
            other = f"needs {needs[key]}"
        value = f"{key}={label_of(spec.speed[key])}"
        if key == "optimizer" and record.facts and record.facts.own_optimizer:
            value = f"the workload's {record.facts.own_optimizer}"
        rows.append([Cell(setting.title), Cell(value), Cell(other)])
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
    rows = [
        [Cell(each.name), figure(share, "{:.1%}"), figure(each.calls), figure(1000 * each.seconds)]
        for each, share in insight.kernel_shares(record)
    ]
    return Table(["Kernel", "Share", "Calls", "ms"], rows)


def _unlike_steps(run: Run) -> list[str]:
    shown = [e.record for e in run.entries if e.ok and e.record.role != "screen"]
    if len({record.per_step(record.unit) for record in shown}) < 2:
        return []
    return ["The fastest come first. Their steps differ in size, so a shorter bar is not faster."]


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
