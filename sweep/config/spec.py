"""From a resolved config to a checked `TrialSpec`."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from sweep.base.checking import build, check
from sweep.base.errors import BadInput
from sweep.base.sizes import parse_size
from sweep.base.tree import lookup
from sweep.catalog.groups import GROUPS, TokenData
from sweep.catalog.script import BATCH_KEYS
from sweep.catalog.settings import EVERY_SETTING, SETTINGS
from sweep.catalog.spec import TrialSpec
from sweep.records.defaults import SCRIPT, built_in_config, default_of
from sweep.records.record import Record

_FIELDS = {each.name for each in fields(TrialSpec)} - {"speed", "turned_on"}
KEYS = frozenset({*_FIELDS, *(key for key in SETTINGS if "." not in key)})


def _typed(config: dict[str, Any]) -> TrialSpec:
    """Top-level keys that users added are labels, and are left out."""
    if "script" in config:
        return _typed_script(config)
    speed = {}
    for key, setting in SETTINGS.items():
        absent = default_of(key) if "." in key else None  # another option may lack the part
        speed[key] = check(setting.values, lookup(config, key, absent), key)
    return _built(config, speed)


def _built(config: dict[str, Any], speed: dict[str, Any]) -> TrialSpec:
    given = {key: value for key, value in config.items() if key in _FIELDS}
    turned_on = [key for key in speed if not EVERY_SETTING[key].is_default(speed[key])]
    return build(TrialSpec, given | {"speed": speed, "turned_on": turned_on})


def _typed_script(config: dict[str, Any]) -> TrialSpec:
    """What is left to a script has no type. Our defaults stand in, and are never applied.

    A group that stands in has the preset `script`. A batch size that is left to it is None.
    """
    full = built_in_config()
    for key in GROUPS:
        full[key]["preset"] = SCRIPT
    for key, value in config.items():
        if key in BATCH_KEYS and value == SCRIPT:
            full[key] = None
        elif value != SCRIPT:
            is_part = key in GROUPS and "preset" not in value
            full[key] = full[key] | value if is_part else value
    speed = {}
    for key, setting in EVERY_SETTING.items():
        value = full[key] if key in GROUPS else lookup(config, key, SCRIPT)
        speed[key] = SCRIPT if value == SCRIPT else check(setting.values, value, key)
    return _built(full, speed)


def spec_of(record: Record) -> TrialSpec:
    """The configuration that a record measured. It ran, so it is not searched for problems."""
    return _typed(record.config)


def parse_spec(config: dict[str, Any]) -> TrialSpec:
    """Check a resolved config."""
    spec = _typed(config)
    if spec.memory_cap is not None:
        parse_size(spec.memory_cap, "memory_cap")
    parse_size(spec.memory_margin, "memory_margin", allow_zero=True)
    if problem := next(_problems(spec), None):
        raise BadInput(problem)
    return spec


def _problems(spec: TrialSpec) -> Iterator[str]:
    """Messages for the settings that contradict each other."""
    world_size, packs = spec.parallel.world_size, spec.data.batching == "pack"
    if not isinstance(spec.optimizer.get("_target_"), str):
        yield "optimizer._target_ needs the optimizer's class, such as torch.optim.AdamW."
    lr = spec.optimizer.get("lr", 0)
    if type(lr) not in (int, float) or not lr >= 0:
        yield f"optimizer.lr={lr} must be a number of at least 0."
    if spec.parallel.kind == "none" and world_size > 1 and not spec.script:
        yield f"parallel.world_size={world_size} needs parallel=ddp or parallel=fsdp."
    if ":" in spec.device and (world_size > 1 or spec.devices is not None):
        yield f"device={spec.device} names one GPU; use device=cuda, and devices=[...] to choose."
    if spec.device == "cpu" and spec.devices is not None:
        yield "devices chooses among GPUs, but device=cpu; leave one of them out."
    if spec.precision.weights == "bf16" and spec.precision.compute != "bf16":
        yield "precision.weights=bf16 needs bf16 arithmetic; use precision=bf16-true."
    has_options = spec.compile.options or spec.compile.memory_budget is not None
    if has_options and not spec.compile.enabled:
        yield "compile.options and compile.memory_budget need compiling; add compile=true."
    if spec.token_budget and packs:
        yield (
            "token_budget and data.batching=pack are two ways to fill a batch; choose one. "
            "With packing, batch_size counts rows of seq_len tokens."
        )
    if isinstance(spec.data, TokenData) and packs:
        yield "data.batching=pack needs documents, and a flat token file has none; use data=file."
    if getattr(spec.model, "quantize", None) and spec.parallel.kind == "fsdp":
        yield "FSDP cannot shard 4-bit weights; use parallel=ddp."
    for part in ("persistent_workers", "non_blocking"):
        if not (spec.script or getattr(spec.data, part)):
            yield f"data.{part}=false is for your own script; the built-in loop always has it on."
    if spec.train.tokens and spec.train.epochs:
        yield "train.tokens and train.epochs both set the run's length; give only one of them."
    yield from spec.model.problems(spec.seq_len)
