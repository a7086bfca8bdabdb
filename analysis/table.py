"""Turn records into the rows of results.csv and the DataFrame."""

import functools
import re
from typing import Any

import pandas as pd

from sweep.base.checking import spell
from sweep.base.sizes import GIB
from sweep.base.text import printable
from sweep.base.tree import flatten, lookup
from sweep.config.spec import spec_of
from sweep.job.choose import job_of
from sweep.records.defaults import BUILT_IN, SCRIPT, option_of
from sweep.records.record import Record

from .load import Run

PHASES = ("data", "forward", "loss", "backward", "optimizer", "other")
MEMORY_KINDS = ("weights", "gradients", "optimizer", "activations")
# These columns hold whole numbers, which pandas would turn into floats where a row has none.
_WHOLE = (
    "batch_size",
    "accumulation",
    "global_batch_size",
    "token_budget",
    "seq_len",
    "parameters",
    "trainable_parameters",
    "truncated_examples",
    "allocator_retries",
    "script_start",
)
# A spreadsheet runs a cell that starts with one of these as a formula, unless it is a number.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def _placeholder_values(record: Record) -> dict[str, str]:
    return dict(lookup(record.config, "script.values", {}))


def setting_of(record: Record, key: str) -> str:
    """Spell the value of any key that a user may vary, as it is written on the command line."""
    if key in (filled_in := _placeholder_values(record)):
        return str(filled_in[key])
    value = lookup(record.config, key)
    is_part = key in ("optimizer", "parallel") and "preset" not in (value or ())
    if (is_part or value is None) and not job_of(record).has_our_loop:
        return "null" if key in flatten(record.config) and value is None else SCRIPT
    if isinstance(value, dict) and "preset" in value:
        return str(value["preset"])
    return record.varied.get(key) or spell(value)


@functools.cache
def _precisions() -> dict[str, dict[str, Any]]:
    return {path.stem: option_of("precision", path.stem) for path in BUILT_IN.glob("precision/*")}


def _precision_of(record: Record) -> str:
    """The option that ran, even if a file or an override changed the parts of the chosen one."""
    ran = spec_of(record).precision
    name = record.varied.get("precision") or record.precision or ran.preset
    options = _precisions()
    if ran.compute == "auto" or name not in options:
        return name
    alike = [
        each
        for each, option in sorted(options.items())
        if all(option[key] == getattr(ran, key) for key in ("compute", "weights"))
        and bool(option["fp8_width"]) == bool(ran.fp8_width)
    ]
    return name if name in alike else next(iter(alike), "custom")


def world_size_of(record: Record) -> int:
    return job_of(record).world_size_in(record)


def padding_share(record: Record) -> float | None:
    """Of what the model reads. That is not counted where a setting takes padding out."""
    if "padding" in spec_of(record).turned_on:
        return None
    real, padded = record.total("tokens"), record.total("padded_tokens")
    return 1 - real / padded if real and padded and real <= padded else None


def row_of(record: Record) -> dict[str, Any]:
    spec, facts, memory = spec_of(record), record.facts, record.memory

    def gib(name: str) -> float | None:
        size = getattr(memory, f"{name}_bytes", None)
        return None if size is None else size / GIB

    tokens, passes = record.per_second("tokens"), facts.passes if facts else 1
    return {
        "trial": record.trial,
        "attempt": record.attempt,
        "role": record.role,
        "status": record.status,
        "message": record.message,
        "model": setting_of(record, "model"),
        "optimizer": (facts and facts.own_optimizer) or setting_of(record, "optimizer"),
        "precision": _precision_of(record),
        "compile": setting_of(record, "compile"),
        "batch_size": record.config["batch_size"],
        "accumulation": None if spec.token_budget else record.config["accumulation"],
        "samples_per_second": record.per_second("samples"),
        "tokens_per_second": tokens,
        "tokens_per_step": record.per_step("tokens"),
        "trained_tokens_per_step": record.per_step("trained_tokens"),
        "seconds_per_step": record.seconds_per_step,
        "peak_memory_gib": gib("peak"),
        "memory_kind": memory and memory.kind,
        "allocated_gib": gib("allocated"),
        "reserved_gib": gib("reserved"),
        "first_loss": record.first_loss,
        "last_loss": record.last_loss,
        "spread": record.spread,
        "mfu": record.mfu,
        "global_batch_size": (facts and facts.samples_per_step) or spec.global_batch_size,
        "token_budget": spec.token_budget,
        "micro_batches_per_step": record.per_step("micro_batches"),
        "seq_len": (facts and facts.seq_len) or spec.seq_len,
        "world_size": world_size_of(record),
        "pass_tokens_per_second": tokens and tokens * passes,
        "padding_share": padding_share(record),
        "truncated_examples": facts and facts.truncated_examples,
        "parameters": facts and facts.parameters,
        "trainable_parameters": facts and facts.trainable_parameters,
        "first_step_seconds": record.first_step_seconds,
        "compile_cache": record.compile_cache,
        "compile_seconds": record.compile_seconds,
        **{f"{phase}_seconds": record.phase_seconds.get(phase) for phase in PHASES},
        "evaluation_seconds": record.evaluation_seconds,
        "memory_cap_gib": gib("cap"),
        **{f"{kind}_gib": gib(kind) for kind in ("after_init", *MEMORY_KINDS, "evaluation")},
        "allocator_retries": memory and memory.allocator_retries,
        "watts": record.watts,
        "projected_rate": record.study and record.study.projected_rate,
        "device_name": record.environment.get("device"),
        "phase": record.phase,
        "warnings": " ".join(record.warnings),
        "wall_seconds": record.wall_seconds,
        "script_start": record.script_start,
    }


def full_row(record: Record, varied: list[str]) -> dict[str, Any]:
    row = row_of(record)
    own = {"model", "optimizer", "precision", "compile", *_WHOLE}
    own -= {*_placeholder_values(record)} & {*_WHOLE}  # those are text, and no counts of ours
    for key in varied:
        if key not in own:
            # A user's label gets a prefix where it would overwrite a figure.
            row[f"setting.{key}" if key in row else key] = setting_of(record, key)
    row |= {f"metric.{name}": value for name, value in record.metrics.items()}
    return row | {f"eval.{name}": value for name, value in record.evaluation.items()}


def searched_keys(run: Run) -> list[str]:
    notes = (record.study.point for record in run.records if record.study)
    return list(dict.fromkeys([*run.varied, *(key for point in notes for key in point)]))


def results_frame(run: Run) -> pd.DataFrame:
    keys = searched_keys(run)
    frame = pd.DataFrame([full_row(record, keys) for record in run.records])
    figures = [name for name in frame.columns if frame[name].isna().all()]
    whole = [name for name in _WHOLE if not (frame[name] == SCRIPT).any()]
    return frame.astype(dict.fromkeys(figures, "float64") | dict.fromkeys(whole, "Int64"))


def _as_text(value: Any) -> Any:
    """Put a quote before text that a spreadsheet would otherwise run as a formula."""
    if not isinstance(value, str):
        return value
    if value.lstrip(" ").startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(value):
        return "'" + printable(value)
    return printable(value)


def to_csv(frame: pd.DataFrame) -> str:
    safe = frame.copy()
    for name in frame.columns:
        if not pd.api.types.is_numeric_dtype(frame[name]):
            safe[name] = frame[name].map(_as_text)
    return str(safe.rename(columns=_as_text).to_csv(index=False))
