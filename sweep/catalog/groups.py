"""The config groups other than `model`, as types. Their defaults and meanings are in `conf/`."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from sweep.base.checking import ByKind, Count, Flag, Natural, Share

GROUPS = ("model", "optimizer", "precision", "compile", "data", "scheduler", "parallel")
Mode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


@dataclass(frozen=True, kw_only=True)
class Group:
    preset: str  # the option that the values came from


@dataclass(frozen=True, kw_only=True)
class Precision(Group):
    compute: Literal["auto", "fp32", "bf16", "fp16"]
    weights: Literal["fp32", "bf16"]
    tf32: Flag | Literal["auto"]
    fp8_width: Count | None


@dataclass(frozen=True, kw_only=True)
class Compile(Group):
    scope: Literal["model", "blocks"] | None
    mode: Mode | None
    memory_budget: Share | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def enabled(self) -> bool:
        return self.scope is not None or self.mode is not None

    @property
    def wants_cuda_graphs(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")


@dataclass(frozen=True, kw_only=True)
class _Batching(Group):
    batching: Literal["pad", "pack"]
    pad_multiple: Count
    max_items: Count
    workers: Natural
    pin_memory: Flag
    prefetch: Count
    persistent_workers: Flag
    non_blocking: Flag


@dataclass(frozen=True, kw_only=True)
class SyntheticData(_Batching):
    kind: Literal["synthetic"]
    min_len: Count | None


@dataclass(frozen=True, kw_only=True)
class ExampleData(_Batching):
    path: str
    eval_path: str | None
    field: str | None
    label_field: str | None
    tokenizer: str | None
    train_on: Literal["responses", "all"] | None


@dataclass(frozen=True, kw_only=True)
class JsonlData(ExampleData):
    kind: Literal["jsonl"]


@dataclass(frozen=True, kw_only=True)
class FileData(ExampleData):
    kind: Literal["file"]


@dataclass(frozen=True, kw_only=True)
class TokenData(_Batching):
    kind: Literal["tokens"]
    path: str
    eval_path: str | None
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None


@dataclass(frozen=True, kw_only=True)
class ImageData(_Batching):
    kind: Literal["images"]
    path: str
    eval_path: str | None


Data = Annotated[SyntheticData | JsonlData | FileData | TokenData | ImageData, ByKind()]


@dataclass(frozen=True, kw_only=True)
class Scheduler(Group):
    kind: Literal["constant", "cosine", "linear"]
    warmup_steps: Natural
    start: Share
    floor: Share


@dataclass(frozen=True, kw_only=True)
class Parallel(Group):
    kind: Literal["none", "ddp", "fsdp"]
    world_size: Count
    find_unused_parameters: Flag = False
    reshard: Flag = True
    reduce_each: Flag = True
