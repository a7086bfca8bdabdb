"""One configuration, frozen and checked. The defaults and their meanings are in `conf/`."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast

from sweep.base.checking import (
    Count,
    Flag,
    Natural,
    NonNegative,
    Positive,
    Rule,
    Seconds,
)
from sweep.base.sizes import parse_size
from sweep.catalog.declaration import label_of
from sweep.catalog.groups import Compile, Data, Parallel, Precision, Scheduler
from sweep.catalog.models import Model
from sweep.catalog.script import Script
from sweep.records.defaults import SCRIPT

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
    proof_steps: Count | None
    offers: Flag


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
    turned_on: tuple[str, ...]  # the keys in `speed` that are not at their defaults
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

    def cap_bytes(self, device_bytes: int) -> int | None:
        if self.memory_cap is None:
            return None
        return parse_size(self.memory_cap, "memory_cap").bytes_of(device_bytes)

    @property
    def source(self) -> Script | Model:
        return self.script or self.model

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
