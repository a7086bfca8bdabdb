"""Work out a run's diagnosis, its projections, the payoff of compiling, and its scaling."""

import math
from collections import Counter
from collections.abc import Collection
from datetime import timedelta
from typing import NamedTuple

from sweep.base.checking import build, spell
from sweep.base.sizes import format_size
from sweep.base.text import number
from sweep.base.tree import flatten
from sweep.catalog.settings import SETTINGS
from sweep.catalog.spec import Report, situation_of, spec_of
from sweep.records.record import Kernel, Record, waits_for_host
from sweep.records.verdict import Entry

from ..blocks import Cell, Part, Table, counted, figure, settings_of
from ..load import Run
from ..table import padding_share, setting_of, world_size_of
from .ranking import screened_rate

# A diagnosis names a cost only above these shares, since removing less would gain little.
_PADDING_BOUND = 0.15
_OTHER_BOUND = 0.2
_OPTIMIZER_BOUND = 0.2
_MAINLY_DATA = 0.2  # a shorter wait is mentioned, but is not called the limit
_ALSO = "Also,"
_LEAST_BUSY = 1e-6  # of a step; keeps a quotient finite
_SECONDS_PER_HOUR = 3600
_LEAST_HOURS = 0.001
_BRIEF = Cell(f"under {_LEAST_HOURS}", 0)


class ScalingPoint(NamedTuple):
    devices: int
    rate: float
    efficiency: float


def _shares(record: Record) -> dict[str, float]:
    total = sum(record.phase_seconds.values())
    if not total:
        return {}
    return {phase: seconds / total for phase, seconds in record.phase_seconds.items()}


def with_phases(run: Run, entry: Entry) -> Record:
    """A short script may end before its phases are timed. Another attempt then speaks for it."""
    alike = (each for each in run.records if each.ok and each.varied == entry.record.varied)
    timed = (each for each in (entry.record, *alike) if each.phase_seconds)
    return next(timed, entry.record)


def main_limit(run: Run, entry: Entry) -> str:
    """The diagnosis's first finding and any lesser wait for data, without their advice."""
    found = [each.partition(" Try ")[0] for each in diagnose(with_phases(run, entry))]
    shown = [*found[:1], *(each for each in found if each.startswith(_ALSO))]
    return " ".join(shown).replace("Bound by", "The main limit is", 1)


def kernel_shares(record: Record) -> list[tuple[Kernel, float]]:
    total = record.kernel_seconds or sum(each.seconds for each in record.kernels)
    return [(each, each.seconds / total) for each in record.kernels]


def tried_keys(run: Run) -> set[str]:
    """The keys of which a study has tried several values."""
    pairs = {pair for record in run.records if record.study for pair in record.study.point.items()}
    return {key for key, count in Counter(key for key, _ in pairs).items() if count > 1}


def _advice(remedies: dict[str, str], tried: Collection[str]) -> str:
    """Each remedy stands under the key that it changes."""
    left = [remedy for key, remedy in remedies.items() if key not in tried]
    return f" Try {', or '.join(left)}." if left else ""


def diagnose(record: Record, tried: Collection[str] = ()) -> list[str]:
    if not (share := _shares(record)):
        return []
    limits = _limits(record, share, tried)
    if not record.is_data_bound:
        return limits or [_own_work(record, share)]
    waiting = _waiting(record, share, tried)
    if share["data"] > _MAINLY_DATA:
        return [f"Bound by data: {waiting}", *limits]
    return [*(limits or [_own_work(record, share)]), f"{_ALSO} {waiting}"]


def _waiting(record: Record, share: dict[str, float], tried: Collection[str]) -> str:
    spec = spec_of(record)
    waits = f"the step waits for batches {share['data']:.0%} of its time"
    workers = f"data.workers={max(2, 2 * spec.data.workers)}"
    if spec.script:
        workers = "more data.workers"
        if "other" not in share:  # it has no DataLoader
            waits = f"{share['data']:.0%} of a step goes to batches and logging"
    unhindered = record.rate / max(1 - share["data"], _LEAST_BUSY)
    advice = _advice({"data.workers": workers, "data": "preparing examples ahead"}, tried)
    return (
        f"{waits}. With no waiting, it would make about "
        f"{number(float(f'{unhindered:.2g}'))} {record.unit}/s.{advice}"
    )


def _limits(record: Record, share: dict[str, float], tried: Collection[str]) -> list[str]:
    """Those beside the data and the model's own work."""
    spec = spec_of(record)
    found = []
    if (padding := padding_share(record) or 0) > _PADDING_BOUND:
        if spec.script:
            remedy = "grouping examples by length, or packing them"
        elif spec.data.batching == "pack":
            remedy = "a longer seq_len, whose rows fill more evenly"
        elif spec.token_budget:
            remedy = "a smaller token_budget, or data.batching=pack for a causal model"
        else:
            remedy = "token_budget, or data.batching=pack for a causal model"
        found.append(
            f"Bound by padding: {padding:.0%} of the tokens in a batch are padding. Try {remedy}."
        )
    if share.get("optimizer", 0) > _OPTIMIZER_BOUND:
        fused = "" if spec.optimizer.get("fused") else ", or the fused optimizer=adamw"
        found.append(
            f"Bound by the optimizer: the update takes {share['optimizer']:.0%} of the step. "
            f"Try a larger global_batch_size{fused}."
        )
    if share.get("other", 0) > _OTHER_BOUND:
        found.append(
            f"Bound by the script's own work between passes, such as logging: {share['other']:.0%} "
            "of the step. Try doing it less often."
        )
    if waits_for_host(record.host_share):
        size_key = "token_budget" if spec.token_budget else "batch_size"
        remedies = {size_key: f"a larger {size_key}"}
        if not (spec.replays or spec.script):
            remedies |= {"cuda_graph": "cuda_graph=true", "compile": "compile=reduce-overhead"}
        found.append(
            "Bound by the host: the GPU finishes kernels as fast as Python launches them, or the "
            f"code waits for it, as `.item()` does.{_advice(remedies, tried)}"
        )
    return found


def _own_work(record: Record, share: dict[str, float]) -> str:
    untried = _advised(record)
    compute = sum(share.get(phase, 0) for phase in ("forward", "loss", "backward"))
    advice = f" Try {' and '.join(untried)}." if untried and record.role != "confirm" else ""
    return f"Bound by the model's own work: forward and backward take {compute:.0%}.{advice}"


def _advised(record: Record) -> list[str]:
    """List the settings that usually pay, that apply here, and that the trial left at default."""
    spec = spec_of(record)
    found = []
    situation = situation_of(spec, record.facts, record.on_gpu)
    script = situation.facts.script
    settled = {*script.own, *script.fixed} if script else set()
    for key, setting in SETTINGS.items():
        if setting.candidates is None or key in settled or not setting.is_default(spec.speed[key]):
            continue
        if spell(setting.advised) in map(spell, setting.candidates(situation)):
            found.append(f"{key}={spell(setting.advised)}")
    return found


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
    if not ((memory := entry.record.memory) and entry.peak_bytes):
        return []
    cap = f"of a {format_size(memory.cap_bytes)} cap"
    kind = "" if memory.kind == "process" else ", tensors only"
    return [("Peak memory", format_size(entry.peak_bytes), cap + kind)]


def epoch_figure(run: Run, best: Entry) -> list[tuple[str, str, str]]:
    if not ((size := _epoch_size(best)) and best.rate.value):
        return []
    seconds, remark = size / best.rate.value, f"projected for {size:,} {best.record.unit}"
    if price := _wanted(run, best).price_per_hour:
        cost = seconds / _SECONDS_PER_HOUR * price * world_size_of(best.record)
        remark += f", at a cost of {cost:,.2f}"
    return [("One epoch", str(timedelta(seconds=math.ceil(seconds))), remark)]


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
    if size := _epoch_size(best):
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
    return (entry.card, spec.script, spec.model, spec.data, spec.seq_len, *state)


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
