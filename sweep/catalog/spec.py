"""One configuration, frozen and checked. The defaults and their meanings are in `conf/`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, cast

from sweep.base.checking import (
    Count,
    Flag,
    Natural,
    NonNegative,
    Positive,
    Rule,
    Seconds,
    build,
    check,
)
from sweep.base.errors import BadInput
from sweep.base.sizes import parse_size
from sweep.base.tree import lookup
from sweep.catalog.declaration import Situation, label_of
from sweep.catalog.groups import GROUPS, Compile, Data, Parallel, Precision, Scheduler, TokenData
from sweep.catalog.models import Model
from sweep.catalog.script import BATCH_KEYS, Script
from sweep.catalog.settings import EVERY_SETTING, SETTINGS
from sweep.records.defaults import SCRIPT, built_in_config, default_of
from sweep.records.record import Facts, Record

Device = Annotated[
    str, Rule(lambda s: bool(re.fullmatch(r"auto|cpu|cuda(:\d+)?", s)), "auto, cpu, cuda or cuda:N")
]
Seed = Annotated[int, Rule(lambda n: 0 <= n < 2**32, "a whole number from 0 to 4294967295")]


@dataclass(frozen=True, kw_only=True)
class Measure:
    warmup_steps: Natural | None
    steps: Count | None
    blocks: Count
    seconds: NonNegative
    block_seconds: Positive
    settle_seconds: NonNegative


@dataclass(frozen=True, kw_only=True)
class Tune:
    start: dict[str, Any]
    max_batch_size: Count
    max_accumulation: Count
    max_trials: Count
    finalists: Count
    repeats: Count
    sampler: Literal["model", "tpe", "random", "grid"]
    storage: str | None
    explain: Flag


@dataclass(frozen=True, kw_only=True)
class Train:
    steps: Count
    tokens: Count | None
    epochs: Positive | None
    eval_every: Count | None
    eval_examples: Count
    checkpoint_every: Count | None
    keep_checkpoints: Count
    grace_seconds: NonNegative
    tensorboard: Flag
    histogram_every: Count | None
    save_pretrained: Flag


@dataclass(frozen=True, kw_only=True)
class Report:
    target_tokens: tuple[Count, ...] | Count
    price_per_hour: Positive | None


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    model: Model
    data: Data
    scheduler: Scheduler
    speed: dict[str, Any]  # the checked value of each setting in `SETTINGS`
    batch_size: Count | None
    accumulation: Count | None
    global_batch_size: Count | None
    token_budget: Count | None
    seq_len: Count | None
    seed: Seed
    device: Device
    devices: tuple[Natural, ...] | Literal["all"] | None
    memory_cap: Any
    memory_margin: Any
    grad_clip: Positive | None
    repeats: Count | None
    profile: Flag
    timeout: Seconds
    time_budget: Seconds | None
    peak_tflops: Positive | None
    out: str | None
    measure: Measure
    tune: Tune
    train: Train
    report: Report
    script: Script | None = None

    def leaves(self, key: str) -> bool:
        """Whether a speed setting is left to the user's own script."""
        return label_of(self.speed[key]) == SCRIPT

    @property
    def replays(self) -> bool:
        """Whether CUDA graphs run the model, which hides its modules and its allocations."""
        return self.compile.wants_cuda_graphs or self.speed["cuda_graph"] is True

    @property
    def optimizer(self) -> dict[str, Any]:
        return cast(dict[str, Any], self.speed["optimizer"])

    @property
    def precision(self) -> Precision:
        return cast(Precision, self.speed["precision"])

    @property
    def compile(self) -> Compile:
        return cast(Compile, self.speed["compile"])

    @property
    def parallel(self) -> Parallel:
        return cast(Parallel, self.speed["parallel"])


_FIELDS = {each.name for each in fields(TrialSpec)} - {"speed"}
KEYS = frozenset({*_FIELDS, *(key for key in SETTINGS if "." not in key)})


def _typed(config: dict[str, Any]) -> TrialSpec:
    """Top-level keys that users added are labels, and are left out."""
    if "script" in config:
        return _typed_script(config)
    speed = {}
    for key, setting in SETTINGS.items():
        absent = default_of(key) if "." in key else None  # another option may lack the part
        speed[key] = check(setting.values, lookup(config, key, absent), key)
    given = {key: value for key, value in config.items() if key in _FIELDS}
    return build(TrialSpec, given | {"speed": speed})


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
    given = {key: value for key, value in full.items() if key in _FIELDS}
    return build(TrialSpec, given | {"speed": speed})


def spec_of(record: Record) -> TrialSpec:
    """The configuration that a record measured. It ran, so it is not searched for problems."""
    return _typed(record.config)


def situation_of(spec: TrialSpec, facts: Facts | None, on_gpu: bool) -> Situation:
    """There are no facts if the model could not be built."""
    return Situation(
        facts=facts or Facts(parameters=0, trainable_parameters=0),
        on_gpu=on_gpu,
        packs=spec.data.batching == "pack",
        distributed=spec.parallel.kind != "none",
        sharded=spec.parallel.kind == "fsdp",
    )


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
    if spec.train.tokens and spec.train.epochs:
        yield "train.tokens and train.epochs both set the run's length; give only one of them."
    yield from spec.model.problems(spec.seq_len)
