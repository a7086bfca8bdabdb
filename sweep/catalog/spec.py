"""One configuration, frozen and checked. The defaults and their meanings are in `conf/`."""

import re
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from sweep.base.checking import Count, Natural, NonNegative, Positive, Rule, Seconds, Share, build
from sweep.base.errors import BadInput
from sweep.base.sizes import parse_size
from sweep.records.record import GRAPH_MODES

GROUPS = ("model", "optimizer", "precision", "compile", "data", "scheduler", "parallel")
Task = Literal[
    "auto",
    "causal-lm",
    "masked-lm",
    "seq2seq-lm",
    "sequence-classification",
    "image-classification",
]
Device = Annotated[
    str, Rule(lambda s: bool(re.fullmatch(r"auto|cpu|cuda(:\d+)?", s)), "auto, cpu, cuda or cuda:N")
]
Seed = Annotated[int, Rule(lambda n: 0 <= n < 2**32, "a whole number from 0 to 4294967295")]
Mode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


@dataclass(frozen=True, kw_only=True)
class _Group:
    preset: str  # the option that the values came from


@dataclass(frozen=True, kw_only=True)
class _Model(_Group):
    parameters: Count | None = None


@dataclass(frozen=True, kw_only=True)
class GptModel(_Model):
    kind: Literal["gpt"]
    layers: Count
    width: Count
    heads: Count
    vocab_size: Count
    context: Count
    seq_len: Count


@dataclass(frozen=True, kw_only=True)
class HfModel(_Model):
    kind: Literal["hf"]
    name: str | None
    config: dict[str, Any]
    task: Task
    pretrained: bool
    trust_remote_code: bool
    imports: tuple[str, ...] | str
    lora: dict[str, Any]
    seq_len: Count


@dataclass(frozen=True, kw_only=True)
class TimmModel(_Model):
    kind: Literal["timm"]
    name: str
    args: dict[str, Any]
    image_size: Count | None
    pretrained: bool


@dataclass(frozen=True, kw_only=True)
class CustomModel(_Model):
    kind: Literal["custom"]
    factory: Annotated[
        str, Rule(lambda s: bool(re.fullmatch(r".+:[\w.]+", s)), "FILE.py:NAME or module:NAME")
    ]
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Precision(_Group):
    compute: Literal["auto", "fp32", "bf16", "fp16"]
    weights: Literal["fp32", "bf16"]
    tf32: bool | Literal["auto"]
    fp8_width: Count | None


@dataclass(frozen=True, kw_only=True)
class Compile(_Group):
    scope: Literal["model", "blocks"] | None
    mode: Mode | None
    memory_budget: Share | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def enabled(self) -> bool:
        return self.scope is not None or self.mode is not None

    @property
    def wants_cuda_graphs(self) -> bool:
        return self.mode in GRAPH_MODES


@dataclass(frozen=True, kw_only=True)
class _Data(_Group):
    batching: Literal["pad", "pack"]
    pad_multiple: Count
    max_items: Count
    workers: Natural
    pin_memory: bool


@dataclass(frozen=True, kw_only=True)
class SyntheticData(_Data):
    kind: Literal["synthetic"]
    min_len: Count | None


@dataclass(frozen=True, kw_only=True)
class JsonlData(_Data):
    kind: Literal["jsonl"]
    path: str
    eval_path: str | None
    field: str | None
    label_field: str | None
    tokenizer: str | None


@dataclass(frozen=True, kw_only=True)
class TokenData(_Data):
    kind: Literal["tokens"]
    path: str
    eval_path: str | None
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None


@dataclass(frozen=True, kw_only=True)
class Scheduler(_Group):
    kind: Literal["constant", "cosine", "linear"]
    warmup_steps: Natural
    start: Share
    floor: Share


@dataclass(frozen=True, kw_only=True)
class Parallel(_Group):
    kind: Literal["none", "ddp", "fsdp"]
    world_size: Count
    find_unused_parameters: bool = False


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


@dataclass(frozen=True, kw_only=True)
class Train:
    steps: Count
    tokens: Count | None
    eval_every: Count | None
    eval_examples: Count
    checkpoint_every: Count | None
    keep_checkpoints: Count
    grace_seconds: NonNegative
    tensorboard: bool
    histogram_every: Count | None
    save_pretrained: bool


@dataclass(frozen=True, kw_only=True)
class Report:
    target_tokens: tuple[Count, ...] | Count
    price_per_hour: Positive | None


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    model: GptModel | HfModel | TimmModel | CustomModel
    optimizer: dict[str, Any]
    precision: Precision
    compile: Compile
    data: SyntheticData | JsonlData | TokenData
    scheduler: Scheduler
    parallel: Parallel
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
    activation_checkpointing: bool | Share
    fused_loss: bool
    attention: Literal["auto", "cudnn", "flash", "efficient", "math"]
    allocator: Literal["default", "expandable"]
    repeats: Count | None
    profile: bool
    timeout: Seconds
    time_budget: Seconds | None
    peak_tflops: Positive | None
    out: str | None
    measure: Measure
    tune: Tune
    train: Train
    report: Report


KEYS = frozenset(spec_field.name for spec_field in fields(TrialSpec))


def parse_spec(config: dict[str, Any]) -> TrialSpec:
    """Check a resolved config. Top-level keys that users added are labels, and are left out."""
    spec = build(TrialSpec, {key: value for key, value in config.items() if key in KEYS})
    if spec.memory_cap is not None:
        parse_size(spec.memory_cap, "memory_cap")
    parse_size(spec.memory_margin, "memory_margin", allow_zero=True)
    for broken, message in _contradictions(spec):
        if broken:
            raise BadInput(message)
    return spec


def _contradictions(spec: TrialSpec) -> list[tuple[object, str]]:
    model, data, world_size = spec.model, spec.data, spec.parallel.world_size
    lr = spec.optimizer.get("lr", 0)
    found: list[tuple[object, str]] = [
        (
            not isinstance(spec.optimizer.get("_target_"), str),
            "optimizer._target_ needs the optimizer's class, such as torch.optim.AdamW.",
        ),
        (
            type(lr) not in (int, float) or not lr >= 0,
            f"optimizer.lr={lr} must be a number of at least 0.",
        ),
        (
            spec.parallel.kind == "none" and world_size > 1,
            f"parallel.world_size={world_size} needs parallel=ddp or parallel=fsdp.",
        ),
        (
            ":" in spec.device and (world_size > 1 or spec.devices is not None),
            f"device={spec.device} names one GPU; use device=cuda, and devices=[...] to choose.",
        ),
        (
            spec.device == "cpu" and spec.devices is not None,
            "devices chooses among GPUs, but device=cpu; leave one of them out.",
        ),
        (
            spec.precision.weights == "bf16" and spec.precision.compute != "bf16",
            "precision.weights=bf16 needs bf16 arithmetic; use precision=bf16-true.",
        ),
        (
            (spec.compile.options or spec.compile.memory_budget is not None)
            and not spec.compile.enabled,
            "compile.options and compile.memory_budget need compiling; add compile=true.",
        ),
        (
            spec.token_budget and data.batching == "pack",
            "token_budget and data.batching=pack are two ways to fill a batch; choose one. "
            "With packing, batch_size counts rows of seq_len tokens.",
        ),
        (
            isinstance(data, TokenData) and data.batching == "pack",
            "data.batching=pack needs documents, and a flat token file has none; use data=jsonl.",
        ),
        (
            isinstance(model, HfModel) and not (model.name or model.config.get("model_type")),
            "model=hf needs model.name: a Hub name, a folder or a config.json.",
        ),
        (
            isinstance(model, HfModel) and model.pretrained and not model.name,
            "model.pretrained=true needs model.name, which says whose weights to load.",
        ),
    ]
    if isinstance(model, GptModel):
        found += [
            (
                model.width % model.heads,
                f"model.width={model.width} must be a multiple of model.heads={model.heads}.",
            ),
            (
                (spec.seq_len or model.seq_len) > model.context,
                f"seq_len={spec.seq_len or model.seq_len} is beyond the model's context; "
                f"use at most {model.context}.",
            ),
        ]
    return found
