"""What follows from the figures: the diagnosis, projections, compile payoff and scaling."""

import math

from sweep.base.checking import spell
from sweep.base.tree import flatten
from sweep.catalog.settings import SETTINGS
from sweep.catalog.spec import situation_of, spec_of
from sweep.records.record import HOST_BOUND, Record
from sweep.records.verdict import Entry

from .blocks import Cell, Part, Table, figure, number, settings_of
from .load import Run
from .ranking import screened_rate
from .table import padding_share, setting_of


def is_host_bound(record: Record) -> bool:
    return (record.host_share or 0) > HOST_BOUND


def _shares(record: Record) -> dict[str, float]:
    total = sum(record.phase_seconds.values())
    return {phase: seconds / total for phase, seconds in record.phase_seconds.items() if total}


def is_data_bound(record: Record) -> bool:
    return _shares(record).get("data", 0) > 0.1


def diagnose(record: Record) -> list[str]:
    if not (share := _shares(record)):
        return []
    config, found = record.config, []
    if is_data_bound(record):
        found.append(
            f"Bound by data: the step waits for batches {share['data']:.0%} of its time. Try "
            f"data.workers={max(2, 2 * config['data']['workers'])}, or prepare examples ahead."
        )
    if (padding := padding_share(record) or 0) > 0.15:
        remedy = "a smaller token_budget" if config["token_budget"] else "token_budget"
        remedy += ", or data.batching=pack for a causal model"
        if config["data"]["batching"] == "pack":
            remedy = "a longer seq_len, whose rows fill more evenly"
        found.append(
            f"Bound by padding: {padding:.0%} of the tokens in a batch are padding. Try {remedy}."
        )
    if share.get("optimizer", 0) > 0.2:
        fused = "" if config["optimizer"].get("fused") else ", or the fused optimizer=adamw"
        found.append(
            f"Bound by the optimizer: the update takes {share['optimizer']:.0%} of the step. "
            f"Try a larger global_batch_size{fused}."
        )
    if is_host_bound(record):
        graphs = spec_of(record).compile.wants_cuda_graphs
        found.append(
            "Bound by the host: the GPU finishes kernels as fast as Python launches them, or the "
            "code waits for it, as `.item()` does. Try a larger batch_size"
            + ("." if graphs else ", or compile=reduce-overhead.")
        )
    if found:
        return found
    untried = _advised(record)
    compute = sum(share.get(phase, 0) for phase in ("forward", "loss", "backward"))
    advice = f" Try {' and '.join(untried)}." if untried and record.role != "confirm" else ""
    return [f"Bound by the model's own work: forward and backward take {compute:.0%}.{advice}"]


def _advised(record: Record) -> list[str]:
    """The settings that usually pay, that apply here, and that this trial left at their default."""
    spec, found = spec_of(record), []
    situation = situation_of(spec, record.facts, record.on_gpu)
    for key, setting in SETTINGS.items():
        candidates = setting.candidates(situation) if setting.candidates else []
        if spell(setting.advised) in map(spell, candidates) and setting.is_default(spec.speed[key]):
            found.append(f"{key}={spell(setting.advised)}")
    return found


def _short(count: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if count >= size:
            return f"{count / size:g}{suffix}"
    return f"{count:,.0f}"


def projection(run: Run, best: Entry) -> list[Part]:
    record = best.record
    wanted = run.manifest.get("report") or record.config["report"]
    targets, price = wanted["target_tokens"], wanted["price_per_hour"]
    devices, watts = record.config["parallel"]["world_size"], best.mean("watts")
    header = [record.unit.capitalize(), "Hours"]
    header += ["Energy (kWh)"] * bool(watts) + ["Cost"] * bool(price)
    rows = []
    for target in targets if isinstance(targets, list) else [targets]:
        hours = target / best.rate.value / 3600
        rows.append([Cell(_short(target), target), figure(hours)])
        rows[-1] += [figure(float(f"{hours * watts / 1000:.2g}"))] if watts else []
        rows[-1] += [figure(hours * price * devices, "{:,.2f}")] if price else []
    return [
        Table(header, rows),
        "These are training steps only. They leave out start-up, compiling, evaluation, "
        "checkpoints and restarts, and on synthetic data the loading too. They say nothing of "
        "how well the model learns."
        + " Energy is the GPUs' own, within about 10%, without the host or cooling." * bool(watts)
        + (f" Cost is {price:g} an hour for each device, on {devices}." if price else ""),
    ]


def _workload(entry: Entry) -> tuple[object, ...]:
    config = entry.record.config
    keys = ("model", "data", "seq_len", "precision", "optimizer", "parallel")
    return (entry.card, *(config[key] for key in keys))


def compile_payoff(run: Run, best: Entry) -> list[Part]:
    alike = [entry for entry in run.entries if entry.ok and _workload(entry) == _workload(best)]
    eager = [e for e in alike if e.record.config["compile"]["scope"] is None and e.is_sound]
    if best.record.config["compile"]["scope"] is None:
        tried = any(entry.record.config["compile"]["scope"] for entry in alike)
        return ["The best setting is eager, so compiling does not pay off here."] if tried else []
    same = ["batch_size", "token_budget", *(key for key in SETTINGS if SETTINGS[key].changes_graph)]
    cold = [
        record
        for entry in alike
        for record in entry.attempts
        if record.compile_seconds and all(record.config[k] == best.record.config[k] for k in same)
    ]
    if not cold:
        return ["The compile cache was warm, so this run cannot say what compiling costs."]
    seconds, mode = cold[0].compile_seconds or 0, best.record.config["compile"]
    # Trials of one mode share kernels, so one that came later had less to compile.
    longest = max(
        record.compile_seconds or 0
        for entry in alike
        for record in entry.attempts
        if record.config["compile"] == mode
    )
    cost = f"With compiling, the first step took {number(seconds)} s"
    cost += " beside other compiles" * cold[0].compile_contended
    if number(longest) != number(seconds):
        cost += f", and up to {number(longest)} s in trials with which it shares kernels"
    if not eager:
        return [f"{cost}. No eager setting ran, so this run cannot say when that pays off."]
    rival = max(eager, key=screened_rate)
    # The rival's steps may be of another size, so both are timed on the best setting's work.
    work = best.record.per_step(best.record.unit) or 0
    saved = work / screened_rate(rival) - work / best.rate.value
    when = "does not pay off"
    if saved > 0:
        counts = dict.fromkeys(f"{math.ceil(each / saved):,}" for each in (seconds, longest))
        steps = " to ".join(counts)
        when = f"pays off after about {steps} step{'s' * (steps != '1')}"
    return [f"{cost}. Against the best eager setting, {settings_of(rival)}, that {when}."]


def scaling(run: Run) -> dict[str, list[tuple[int, float, float]]]:
    """Devices, throughput and efficiency, for each setting that ran on several numbers of them."""
    groups: dict[str, dict[int, float]] = {}
    for entry in run.entries:
        if entry.ok and entry.record.role == "grid":
            others = [key for key in run.varied if key != "parallel.world_size"]
            label = " ".join(f"{key}={setting_of(entry.record, key)}" for key in others)
            label += f" on {entry.card}" * (len(run.cards) > 1)
            devices = entry.record.config["parallel"]["world_size"]
            groups.setdefault(label or setting_of(entry.record, "parallel"), {})[devices] = (
                entry.rate_in(run.unit)
            )
    if "parallel.world_size" not in run.varied:  # as in parallel=none,ddp
        for label, rates in list(groups.items()):
            for kind in ("ddp", "fsdp"):
                alone = label.replace(f"parallel={kind}", "parallel=none")
                rates |= groups.get(alone, {}) if alone != label else {}
    return {
        label: [
            (n, rate, rate / n / (rates[min(rates)] / min(rates)))
            for n, rate in sorted(rates.items())
        ]
        for label, rates in groups.items()
        if len(rates) > 1
    }


def environment_table(runs: list[Run], *, differing_only: bool) -> Table:
    columns = []
    for run in runs:
        values: dict[str, dict[str, None]] = {}
        for record in run.records:
            for key, value in flatten(record.environment).items():
                values.setdefault(key, {})[str(value)] = None
        columns.append({key: ", ".join(seen) for key, seen in values.items()})
    rows = [
        [Cell(key), *(Cell(column.get(key, "")) for column in columns)]
        for key in dict.fromkeys(key for column in columns for key in column)
        if not differing_only or len({column.get(key) for column in columns}) > 1
    ]
    return Table(["Environment", *(run.name for run in runs)], rows)
