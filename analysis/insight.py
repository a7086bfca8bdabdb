"""What follows from the figures: the diagnosis, projections, compile payoff and scaling."""

import math

from sweep.records import Record
from sweep.tree import flatten
from sweep.verdict import Entry

from .blocks import Cell, Part, Table, figure, number, settings_of
from .load import Run
from .ranking import screened_rate
from .table import padding_share, setting_of


def is_host_bound(record: Record) -> bool:
    return (record.host_share or 0) > 0.9


def diagnose(record: Record) -> list[str]:
    total = sum(record.phase_seconds.values())
    if not total:
        return []
    share = {phase: seconds / total for phase, seconds in record.phase_seconds.items()}
    config, found = record.config, []
    if share.get("data", 0) > 0.1:
        found.append(
            f"Bound by data: the step waits for batches {share['data']:.0%} of its time. Try "
            f"data.workers={max(2, 2 * config['data']['workers'])}, or prepare examples ahead."
        )
    if (padding := padding_share(record) or 0) > 0.15:
        remedy = "a smaller token_budget" if config["token_budget"] else "token_budget"
        found.append(
            f"Bound by padding: {padding:.0%} of the tokens in a batch are padding. "
            f"Try {remedy}, or data.batching=pack for a causal model."
        )
    if share.get("optimizer", 0) > 0.2:
        fused = "" if config["optimizer"].get("fused") else ", or the fused optimizer=adamw"
        found.append(
            f"Bound by the optimizer: the update takes {share['optimizer']:.0%} of the step. "
            f"Try a larger global_batch_size{fused}."
        )
    if is_host_bound(record):
        graphs = config["compile"]["mode"] in ("reduce-overhead", "max-autotune")
        found.append(
            "Bound by the host: the GPU finishes kernels as fast as Python launches them, or the "
            "code waits for it, as `.item()` does. Try a larger batch_size"
            + ("." if graphs else ", or compile=reduce-overhead.")
        )
    if found:
        return found
    untried = ["compile=true"] * (config["compile"]["scope"] is None)
    untried += ["fused_loss=true"] * bool(
        record.facts and record.facts.has_head and not config["fused_loss"]
    )
    compute = sum(share.get(phase, 0) for phase in ("forward", "loss", "backward"))
    advice = f" Try {' and '.join(untried)}." if untried and record.role != "confirm" else ""
    return [f"Bound by the model's own work: forward and backward take {compute:.0%}.{advice}"]


def _short(count: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if count >= size:
            return f"{count / size:g}{suffix}"
    return f"{count:,.0f}"


def projection(run: Run, best: Entry) -> list[Part]:
    record = best.record
    wanted = run.manifest.get("report") or record.config["report"]
    targets, price = wanted["target_tokens"], wanted["price_per_hour"]
    devices = record.config["parallel"]["world_size"]
    header = [record.unit.capitalize(), "Hours"]
    header += ["Energy (kWh)"] * bool(record.watts) + ["Cost"] * bool(price)
    rows = []
    for target in targets if isinstance(targets, list) else [targets]:
        hours = target / best.rate.value / 3600
        rows.append([Cell(_short(target), target), figure(hours)])
        rows[-1] += [figure(hours * record.watts / 1000)] if record.watts else []
        rows[-1] += [figure(hours * price * devices, "{:,.2f}")] if price else []
    return [
        Table(header, rows),
        "These are training steps only. They leave out start-up, compiling, evaluation, "
        "checkpoints and restarts, and on synthetic data the loading too. Energy is the GPUs' own, "
        "without the host or cooling. They say nothing of how well the model learns.",
    ]


def _workload(entry: Entry) -> tuple[object, ...]:
    config = entry.record.config
    keys = ("model", "data", "seq_len", "precision", "optimizer", "parallel")
    return (entry.card, *(config[key] for key in keys))


def compile_payoff(run: Run, best: Entry) -> list[Part]:
    if best.record.config["compile"]["scope"] is None:
        return []
    alike = [entry for entry in run.entries if entry.ok and _workload(entry) == _workload(best)]
    eager = [entry for entry in alike if entry.record.config["compile"]["scope"] is None]
    same = ("compile", "batch_size", "token_budget", "fused_loss", "attention")
    cold = [
        record
        for entry in alike
        for record in entry.attempts
        if record.compile_seconds and all(record.config[k] == best.record.config[k] for k in same)
    ]
    if not eager:
        return []
    if not cold:
        return ["The compile cache was warm, so this run cannot say what compiling costs."]
    rival, seconds = max(eager, key=screened_rate), cold[0].compile_seconds or 0
    work = best.record.per_step(best.record.unit) or 0
    saved = work / screened_rate(rival) - work / best.rate.value
    if saved <= 0:
        return []
    shared = " beside other compiles" * cold[0].compile_contended
    return [
        f"The first step with a cold cache took {number(seconds)} s{shared}. Against the best "
        f"eager setting, {settings_of(rival)}, that pays off after about "
        f"{math.ceil(seconds / saved):,} steps."
    ]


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
                entry.rate.value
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
