"""A study's answer, as best.yaml and best.json hold it."""

import dataclasses
import shlex
import statistics
from typing import Any

import yaml

from sweep.base.fingerprint import digest
from sweep.base.host import own_command
from sweep.base.secrets import MASK
from sweep.base.sizes import GIB
from sweep.base.stats import Estimate
from sweep.base.tree import lookup
from sweep.catalog.script import Checked
from sweep.job.choose import job_of
from sweep.records.format import FORMAT_VERSION
from sweep.records.notes import Offer, Proof
from sweep.records.record import PROMISED

from .extras import offers_of, proof_of, run_seconds, slow_lines_of, why_no_proof
from .load import Run
from .table import full_row, row_of, searched_keys

_WORDS = {"true": "on", "false": "off"}


def best_figures(run: Run) -> dict[str, Any] | None:
    """Return the winner's row, with its figures taken over all its confirmations."""
    if run.kind != "tune" or (best := run.best) is None:
        return None
    rows = [row_of(record) for record in best.attempts]
    figures = full_row(best.record, searched_keys(run))
    for name in ("samples_per_second", "tokens_per_second", "pass_tokens_per_second", "mfu"):
        if all(row[name] is not None for row in rows):
            figures[name] = statistics.fmean(row[name] for row in rows)
    figures["peak_memory_gib"] = best.promised_bytes and best.promised_bytes / GIB
    for name in ("allocated_gib", "reserved_gib"):
        figures[name] = max(filter(None, (row[name] for row in rows)), default=None)
    figures["seconds_per_step"] = best.seconds_per_step
    figures["watts"] = best.mean("watts")
    gain = gain_over_start(run)
    return {
        "format_version": FORMAT_VERSION,
        **figures,
        "confirmations": len(rows),
        "unit": best.record.unit,
        "rate_low": best.rate.low,
        "rate_high": best.rate.high,
        "gain": gain and gain.value,
        "proof": _proof_figures(proof) if (proof := proof_of(best)) else None,
        "proof_missing": why_no_proof(best),
        "run_seconds": run_seconds(run),
        "offers": [_offer_figures(run, each) for each in offers_of(best)],
        "slow_lines": list(map(dataclasses.asdict, slow_lines_of(best))),
        "command": best.record.command,
        "config": best_config(run),
    }


def _proof_figures(proof: Proof) -> dict[str, Any]:
    return {
        "steps": proof.steps,
        "loss_difference": proof.loss_difference,
        "weight_difference": proof.weight_difference,
        "allowed": {
            "loss_difference": proof.loss_allowed,
            "weight_difference": proof.weight_allowed,
        },
    }


def _offer_figures(run: Run, offer: Offer) -> dict[str, Any]:
    return {
        "overrides": offer.overrides,
        "gain": offer.gain,
        "peak_memory_gib": offer.peak_bytes and offer.peak_bytes / GIB,
        "loss_difference": offer.loss_difference,
        "command": train_command(run, offer.overrides),
    }


def train_command(run: Run, *overrides: str) -> str:
    name = "best.yaml" if run.kind == "tune" else "export/settings.yaml"
    words = [*own_command(), "train", str(run.folder / name), *overrides]
    command = lookup(run.records[0].config, "script.command", [])
    if any(MASK in word for word in command):  # the user must fill those in
        words += ["--", *command]
    return shlex.join(words)


def best_config(run: Run) -> dict[str, Any]:
    assert run.best is not None
    return run.best.record.config | {"out": None, "time_budget": None, "repeats": None}


def settings_file(run: Run) -> str:
    """The text of best.yaml: what changes, what is promised, and then all else."""
    assert run.best is not None
    config, promise = best_config(run), promise_of(run)
    if promise:
        promise["version"] = digest(config)
    start = run.baseline.record.config if run.baseline else config
    varied = {key.partition(".")[0] for key in run.best.record.varied}
    keys = [key for key in config if key in varied and config[key] != start.get(key)]
    changed = {key: config.pop(key) for key in keys}
    if checked := checked_in(run):
        config["script"] = config.pop("script") | {"checked": dataclasses.asdict(checked)}
    parts = {
        "What the study changes": changed,
        "What it measured with these settings": {"promise": promise} if promise else {},
        "The rest is as it was" if changed else "The settings": config,
    }
    return "\n".join(
        f"# {title}\n{yaml.safe_dump(part, sort_keys=False, allow_unicode=True)}"
        for title, part in parts.items()
        if part
    )


def promise_of(run: Run) -> dict[str, Any]:
    if not (figures := best_figures(run)):
        return {}
    return {"changes": what_changes(run)} | {name: figures[name] for name in PROMISED}


def what_changes(run: Run) -> str:
    """From what to what. Empty if the winner is what the user had."""
    if not (run.kind == "tune" and run.best and run.baseline):
        return ""
    best, start = run.best.record, run.baseline.record
    changes = job_of(best).changes_from(start, best).items()
    pairs = ((key, *(_WORDS.get(each, each) for each in pair)) for key, pair in changes)
    return ", ".join(f"{key} {old}".rstrip() + f" → {new}" for key, old, new in pairs if old != new)


def checked_in(run: Run) -> Checked | None:
    best, start = run.best and run.best.record, run.baseline and run.baseline.record
    if not (run.kind == "tune" and best and start):
        return None
    has_own_sizes = run.manifest.get("settings", {}).get("searched sizes", "[]") != "[]"
    return job_of(best).checked(best, start, has_own_sizes)


def gain_over_start(run: Run) -> Estimate | None:
    best, start = run.best, run.baseline
    if best is None or start is None or not start.ok:
        return None
    return Estimate(1.0) if run.start_won else best.over(start)
