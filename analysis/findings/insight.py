"""Work out a run's projections, the payoff of compiling, and its scaling."""

import math
from datetime import timedelta
from typing import NamedTuple

from sweep.base.checking import build
from sweep.base.sizes import format_size
from sweep.base.text import number
from sweep.base.tree import flatten
from sweep.catalog.settings import SETTINGS
from sweep.catalog.spec import Report
from sweep.config.spec import spec_of
from sweep.job.choose import job_of
from sweep.records.defaults import default_of
from sweep.records.record import Kernel, Record
from sweep.records.verdict import Entry

from ..blocks import Cell, Part, Table, counted, figure, settings_of
from ..extras import counts_epoch_ends, run_seconds
from ..load import Run
from ..table import setting_of, world_size_of
from .ranking import screened_rate

_SECONDS_PER_HOUR = 3600
_LEAST_HOURS = 0.001
_BRIEF = Cell(f"under {_LEAST_HOURS}", 0)


class ScalingPoint(NamedTuple):
    devices: int
    rate: float
    efficiency: float


def kernel_shares(record: Record) -> list[tuple[Kernel, float]]:
    total = record.kernel_seconds or sum(each.seconds for each in record.kernels)
    return [(each, each.seconds / total) for each in record.kernels]


def _short(count: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if count >= size:
            return f"{count / size:g}{suffix}"
    return f"{count:,.0f}"


def _wanted(run: Run, best: Entry) -> Report:
    """A resumed run may ask for other targets or prices."""
    latest = run.manifest.get("report") or {}
    return build(Report, vars(spec_of(best.record).report) | latest, "report")


def _epoch_size(best: Entry) -> int | None:
    """In the unit of its rate."""
    return getattr(best.record.facts, f"epoch_{best.record.unit}", None)


def memory_figure(entry: Entry) -> list[tuple[str, str, str]]:
    if not ((memory := entry.record.memory) and (peak := entry.promised_bytes)):
        return []
    cap = f"of a {format_size(memory.cap_bytes)} cap"
    kind = "" if memory.kind == "process" else ", tensors only"
    ends = "" if peak == entry.peak_bytes else ", at an epoch's end"
    return [("Peak memory", format_size(peak), cap + kind + ends)]


def _own_run(best: Entry) -> tuple[int, float] | None:
    """Its steps, and its size in the unit of its rate."""
    record = best.record
    steps = job_of(record).planned_steps(record.facts)
    return (steps, steps * (record.per_step(record.unit) or 0)) if steps else None


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=math.ceil(seconds)))


def length_figure(run: Run, best: Entry) -> list[tuple[str, str, str]]:
    if (own := _own_run(best)) and (whole := run_seconds(run)):
        beside = (
            "epochs' ends, without rarer work"
            if counts_epoch_ends(best)
            else "start, without evaluations or saves"
        )
        remark = f"projected for its {own[0]:,} steps and its {beside}"
        if whole["before"] and not run.start_won:
            remark = f"{_duration(whole['before'])} before; {remark}"
        return [("The whole run", _duration(whole["after"] or 0), remark)]
    if not ((size := _epoch_size(best)) and best.rate.value):
        return []
    seconds, remark = size / best.rate.value, f"projected for {size:,} {best.record.unit}"
    if price := _wanted(run, best).price_per_hour:
        cost = seconds / _SECONDS_PER_HOUR * price * world_size_of(best.record)
        remark += f", at a cost of {cost:,.2f}"
    return [("One epoch", _duration(seconds), remark)]


def projection(run: Run, best: Entry) -> list[Part]:
    wanted = _wanted(run, best)
    targets, price = wanted.target_tokens, wanted.price_per_hour
    if not isinstance(targets, tuple):
        targets = (targets,)
    devices, watts = world_size_of(best.record), best.mean("watts")
    header = [best.record.unit.capitalize(), "Hours"]
    note = (
        "These are training steps only. They leave out start-up, compiling, evaluation, "
        "checkpoints and restarts, and on synthetic data the loading too. They say nothing of "
        "how well the model learns."
    )
    if watts:
        header.append("Energy (kWh)")
        note += " Energy is the GPUs' own, within about 10%, without the host or cooling."
    if price:
        header.append("Cost")
        note += f" Cost is {price:g} an hour for each device, on {devices}."
    rows = []
    named = {_short(target): target for target in targets}
    if own := _own_run(best):
        is_asked = list(targets) != default_of("report")["target_tokens"]
        named = {f"The whole run, {own[1]:,.0f}": round(own[1])} | (named if is_asked else {})
    elif size := _epoch_size(best):
        named = {f"One epoch, {size:,}": size} | named
    for name, target in named.items():
        hours = target / best.rate.value / _SECONDS_PER_HOUR
        row = [Cell(name, float(target)), figure(hours) if hours >= _LEAST_HOURS else _BRIEF]
        if watts:
            kilowatt_hours = hours * watts / 1000
            row.append(figure(float(f"{kilowatt_hours:.2g}")))  # Only two digits are certain.
        if price:
            row.append(figure(hours * price * devices, "{:,.2f}"))
        rows.append(row)
    return [Table(header, rows), note]


def _workload(entry: Entry) -> tuple[object, ...]:
    """Entries for which this is equal train the same thing on the same kind of card."""
    spec = spec_of(entry.record)
    state = [spec.speed[key] for key, setting in SETTINGS.items() if setting.changes_state]
    return (entry.card, job_of(spec).workload(), spec.model, spec.data, spec.seq_len, *state)


def _graph(record: Record) -> tuple[object, ...]:
    """Attempts at one workload for which this is equal compile the same kernels."""
    spec = spec_of(record)
    settings = [spec.speed[key] for key, setting in SETTINGS.items() if setting.changes_graph]
    return (spec.batch_size, spec.token_budget, *settings)


def _is_eager(entry: Entry) -> bool:
    return spec_of(entry.record).compile.scope is None


def compile_payoff(run: Run, best: Entry) -> list[Part]:
    workload = _workload(best)
    alike = [entry for entry in run.entries if entry.ok and _workload(entry) == workload]
    if _is_eager(best):
        if all(_is_eager(entry) for entry in alike):
            return []
        return ["The best setting is eager, so compiling does not pay off here."]
    cold = [record for entry in alike for record in entry.attempts if record.compile_seconds]
    own = [record for record in cold if _graph(record) == _graph(best.record)]
    if not own:
        return ["The compile cache was warm, so this run cannot say what compiling costs."]
    seconds, mode = own[0].compile_seconds or 0, spec_of(best.record).compile
    # Trials of one mode share kernels, so one that came later had less to compile.
    longest = max(record.compile_seconds or 0 for record in cold if spec_of(record).compile == mode)
    cost = f"With compiling, the first step took {number(seconds)} s"
    if own[0].compile_contended:
        cost += " beside other compiles"
    if number(longest) != number(seconds):
        cost += f", and up to {number(longest)} s in trials with which it shares kernels"
    eager = [entry for entry in alike if _is_eager(entry) and entry.is_sound]
    if not eager:
        return [f"{cost}. No eager setting ran, so this run cannot say when that pays off."]
    rival = max(eager, key=screened_rate)
    # The rival's steps may be of another size, so both are timed on the best setting's work.
    work = best.record.per_step(best.record.unit) or 0
    saved = work / screened_rate(rival) - work / best.rate.value
    when = "does not pay off"
    if saved > 0:
        fewest, most = math.ceil(seconds / saved), math.ceil(longest / saved)
        steps = counted(most, "step") if fewest == most else f"{fewest:,} to {most:,} steps"
        when = f"pays off after about {steps}"
    return [f"{cost}. Against the best eager setting, {settings_of(rival)}, that {when}."]


def scaling(run: Run) -> dict[str, list[ScalingPoint]]:
    """Return a curve for each configuration that ran on several numbers of devices."""
    others = [key for key in run.varied if key != "parallel.world_size"]
    groups: dict[str, dict[int, float]] = {}
    for entry in run.entries:
        if entry.ok and entry.record.role == "grid":
            parallel = spec_of(entry.record).parallel
            label = " ".join(f"{key}={setting_of(entry.record, key)}" for key in others)
            if len(run.cards) > 1:
                label += f" on {entry.card}"
            rates = groups.setdefault(label or parallel.preset, {})
            rates[parallel.world_size] = entry.rate_in(run.unit)
    if "parallel.world_size" not in run.varied:
        # In a grid such as parallel=none,ddp, the trial on one device begins the other's curve.
        for label, rates in groups.items():
            for kind in ("ddp", "fsdp"):
                alone = label.replace(f"parallel={kind}", "parallel=none")
                if alone != label:
                    rates.update(groups.get(alone, {}))
    return {label: _curve(rates) for label, rates in groups.items() if len(rates) > 1}


def _curve(rates: dict[int, float]) -> list[ScalingPoint]:
    fewest = min(rates)
    rate_per_device = rates[fewest] / fewest
    return [
        ScalingPoint(devices, rate, rate / devices / rate_per_device)
        for devices, rate in sorted(rates.items())
    ]


def environment_table(runs: list[Run], *, differing_only: bool) -> Table:
    columns = []
    for run in runs:
        values: dict[str, list[str]] = {}
        for record in run.records:
            for key, value in flatten(record.environment).items():
                values.setdefault(key, []).append(str(value))
        columns.append({key: ", ".join(dict.fromkeys(seen)) for key, seen in values.items()})
    rows = []
    for key in dict.fromkeys(key for column in columns for key in column):
        differs = len({column.get(key) for column in columns}) > 1
        if differs or not differing_only:
            rows.append([Cell(key), *(Cell(column.get(key, "")) for column in columns)])
    return Table(["Environment", *(run.name for run in runs)], rows)
