"""What one attempt at one configuration measured. Reports are built from these alone."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sweep.base.checking import Count, Natural, Positive
from sweep.records.notes import StudyNote, TrainingNote

HOST_BOUND = 0.9  # above this `host_share`, the device was waiting for the host
DATA_BOUND = 0.05  # above this share of a step, the loader is a limit
_LEAK = 0.01  # less growth than this within one trial may be the allocator settling
PROMISED = ("samples_per_second", "tokens_per_second", "peak_memory_gib", "device_name")
Status = Literal["ok", "oom", "diverged", "unsupported", "timeout", "interrupted", "error"]
Role = Literal["grid", "baseline", "screen", "confirm", "train"]


def waits_for_host(host_share: float | None) -> bool:
    return (host_share or 0) > HOST_BOUND


@dataclass(frozen=True, kw_only=True)
class Block:
    """Whole optimizer steps between two synchronizations. Counts cover all ranks."""

    steps: Count
    seconds: Positive
    samples: Natural
    micro_batches: Natural = 0  # on one rank
    tokens: Natural | None = None
    padded_tokens: Natural | None = None
    trained_tokens: Natural | None = None  # those that have a loss


def paces_of(blocks: Sequence[Block]) -> list[list[float]]:
    """Each block's seconds for a step, for a real token and for a padded one, as far as known.

    Where lengths vary, a step's time may follow any of these, so a change must show in all.
    """
    counts = zip(*((each.steps, each.tokens, each.padded_tokens) for each in blocks), strict=True)
    known = (sizes for sizes in counts if all(sizes))
    return [[each.seconds / n for each, n in zip(blocks, sizes, strict=True)] for sizes in known]


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on the fullest device."""

    kind: Literal["process", "tensors"]
    cap_bytes: int
    device_bytes: int
    peak_bytes: int | None = None
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    context_bytes: int | None = None
    after_init_bytes: int | None = None
    weights_bytes: int | None = None
    gradients_bytes: int | None = None
    optimizer_bytes: int | None = None
    evaluation_bytes: int | None = None
    held_bytes: tuple[int, ...] = ()  # what outlived each timed block
    allocator_retries: int = 0

    @property
    def activations_bytes(self) -> int | None:
        """What the peak holds beside the model's state: activations, temporaries and batches."""
        if self.allocated_bytes is None or self.optimizer_bytes is None:
            return None
        state = (self.weights_bytes or 0) + (self.gradients_bytes or 0) + self.optimizer_bytes
        return max(0, self.allocated_bytes - state)

    @property
    def growth(self) -> float:
        """The share by which held memory grew, if it grew every time it was read. Else 0."""
        held = self.held_bytes
        steady = len(held) >= 3 and all(a < b for a, b in itertools.pairwise(held))
        return (held[-1] - held[0]) / max(held[0], 1) if steady else 0.0

    @property
    def grows(self) -> bool:
        return self.growth >= _LEAK


@dataclass(frozen=True, kw_only=True)
class ScriptFacts:
    """What a trial learnt about the user's own script."""

    trainer: str | None = None  # "Trainer" or "Lightning"
    batch_size: int | None = None  # on one rank
    accumulation: int | None = None
    world_size: int = 1
    batch_held_by: str | None = None  # why only placeholders can change the batch
    split_matters: str | None = None  # why its trainer would learn otherwise at another batch size
    own_global_batch: int | None = None  # that it gives its trainer, whatever we make of it
    model_signature: str | None = None  # a hash of the model's classes and its weights' shapes
    code_files: dict[str, str] = field(default_factory=dict)  # its code and configs, by their hash
    own: dict[str, str] = field(default_factory=dict)  # the settings that it turns on itself
    fixed: tuple[str, ...] = ()  # the settings that a study cannot change in it
    learning_rates: tuple[float, ...] = ()  # of its first steps
    unseen: tuple[str, ...] = ()  # what may need more memory than the trial saw
    examples: int | None = None  # in the data set that it trains on
    longest_index: int | None = None  # of the data's longest example; -1 if none is longer
    planned_steps: int | None = None  # of its whole run, as its trainer or its loops have them
    # From a new start to the end of its first step, and what later steps spent on compiling.
    start_seconds: float | None = None
    other_precisions: tuple[str, ...] = ()  # that may be faster, if it computes in fp32
    can_keep_workers: bool = False  # its loader's workers would give the same data if they stayed
    token_limit: int | None = None  # under `padding`, the most tokens whose activations are kept
    untimed_steps: int | None = None  # before timing began; only where lengths vary


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What is known of a workload once it is built."""

    parameters: int
    trainable_parameters: int
    seq_len: int | None = None
    passes: int = 1
    samples_per_step: int | None = None
    longest_example: int | None = None
    epoch_samples: int | None = None  # in the user's own data
    epoch_tokens: int | None = None
    truncated_examples: int = 0
    varied_shapes: bool = False
    padding_share: float = 0.0  # of the first batches' tokens
    has_backbone: bool = False  # a Hugging Face model that takes an attention mask
    has_layers: bool = False
    layers_differ: bool = False  # too few of them are alike to share compiled graphs
    is_encoder_decoder: bool = False
    has_head: bool = False
    small_head: bool = False  # its logits are a negligible part of the work and the memory
    has_attention: bool = False
    attention_kernels: tuple[str, ...] = ()  # those that the first eager micro-batch ran
    attends_in_fp32: bool = False  # nothing in that micro-batch's autograd graph had 16 bits
    has_param_groups: bool = False
    own_optimizer: str | None = None  # the class that `Workload.optimizer` made
    worker_counts: tuple[int, ...] = ()  # the loader workers that the machine has room for
    workers_held_by: str | None = None  # why other loader workers would give other data
    module_kinds: tuple[str, ...] = ()  # the classes of torch.nn that it is made of, as "Conv2d"
    source_files: dict[str, str] = field(default_factory=dict)  # the user's code, by its hash
    script: ScriptFacts | None = None


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    calls: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class ModuleCost:
    """What one micro-batch costs in a part of the model."""

    name: str  # a list of layers ends in `.*`
    forward_seconds: float
    backward_seconds: float
    weights_bytes: int
    saved_bytes: int  # kept for the backward pass


@dataclass(frozen=True, kw_only=True)
class SlowLine:
    file: str
    line: int
    kind: str
    seconds_per_step: float  # that a step would gain without it
    advice: str


@dataclass(frozen=True, kw_only=True)
class PhaseMemory:
    """Live tensors during one phase of a step."""

    phase: str
    start_bytes: int
    peak_bytes: int
    end_bytes: int


@dataclass(frozen=True, kw_only=True)
class Record:
    trial: Natural
    attempt: Count
    role: Role
    status: Status
    config: dict[str, Any]
    varied: dict[str, str] = field(default_factory=dict)  # spelt as on the command line
    command: str = ""
    ended: str = ""  # the time, in UTC
    wall_seconds: float = 0.0
    script_start: int | None = None  # attempts with one number were measured in one process
    message: str = ""
    phase: str = ""  # where a failure happened
    traceback: str = ""
    bad_input: bool = False
    warnings: dict[str, str] = field(default_factory=dict)  # by the names in docs/statuses.md
    environment: dict[str, Any] = field(default_factory=dict)
    precision: str | None = None  # what precision=auto chose
    facts: Facts | None = None
    memory: Memory | None = None
    blocks: tuple[Block, ...] = ()
    first_step_seconds: float | None = None
    compile_cache: Literal["cold", "warm"] | None = None
    compile_seconds: float | None = None  # a first step from a cold cache
    compile_contended: bool = False
    first_loss: float | None = None
    last_loss: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    phase_seconds: dict[str, float] = field(default_factory=dict)  # for one step
    host_share: float | None = None  # of a micro-batch's time, spent launching its kernels
    evaluation: dict[str, float | None] = field(default_factory=dict)
    evaluation_seconds: float | None = None  # for one batch
    mfu: float | None = None
    watts: float | None = None  # over all ranks
    step_memory: tuple[PhaseMemory, ...] = ()  # a step's first micro-batches, and its update
    kernels: tuple[Kernel, ...] = ()
    kernel_seconds: float | None = None  # of all kernels, of which `kernels` are the longest
    modules: tuple[ModuleCost, ...] = ()
    slow_lines: tuple[SlowLine, ...] = ()  # of the user's own code; the slowest comes first
    study: StudyNote | None = None
    training: TrainingNote | None = None

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def failed_to_compile(self) -> bool:
        return self.status == "error" and self.phase == "compile"

    @property
    def place(self) -> tuple[int, int]:
        """Identifies this attempt within its run."""
        return self.trial, self.attempt

    @property
    def on_gpu(self) -> bool:
        return self.environment.get("device_type") == "cuda"

    @property
    def finished(self) -> bool:
        return self.status != "interrupted"

    @property
    def steps(self) -> int:
        return sum(block.steps for block in self.blocks)

    @property
    def seconds(self) -> float:
        return sum(block.seconds for block in self.blocks)

    def total(self, count: str) -> int | None:
        """The sum of one of `Block`'s counts, for a trial that ended well."""
        values = [getattr(block, count) for block in self.blocks]
        return sum(values) if self.ok and values and None not in values else None

    def per_second(self, count: str) -> float | None:
        total = self.total(count)
        return None if total is None else total / self.seconds

    def per_step(self, count: str) -> float | None:
        total = self.total(count)
        return None if total is None else total / self.steps

    @property
    def unit(self) -> str:
        return "samples" if self.total("tokens") is None else "tokens"

    @property
    def rate(self) -> float:
        """Throughput in `unit` a second; 0 for a failed trial."""
        return self.per_second(self.unit) or 0.0

    def rate_at(self, accumulation: int | None) -> float:
        """Projected to another accumulation: micro-batches take as long, and so does the update."""
        measured = self.config["accumulation"]
        if not (self.ok and accumulation and type(measured) is int and self.phase_seconds):
            return self.rate
        update = self.share_of("optimizer")
        return self.rate / (1 - update + update * measured / accumulation)

    def seconds_at(self, accumulation: int | None) -> float:
        """About how long a step takes at another accumulation."""
        measured, seconds = self.config["accumulation"], self.seconds_per_step or 0.0
        return (
            seconds * accumulation / measured if accumulation and type(measured) is int else seconds
        )

    def share_of(self, phase: str) -> float:
        total = sum(self.phase_seconds.values())
        return self.phase_seconds.get(phase, 0.0) / total if total else 0.0

    @property
    def is_data_bound(self) -> bool:
        return self.share_of("data") > DATA_BOUND

    @property
    def seconds_per_step(self) -> float | None:
        return self.seconds / self.steps if self.ok and self.blocks else None

    @property
    def spread(self) -> float | None:
        """The standard deviation of the blocks' paces, as a share of their mean."""
        if not self.ok or len(self.blocks) < 2:
            return None
        return min(
            statistics.stdev(each) / statistics.fmean(each) for each in paces_of(self.blocks)
        )

    @property
    def peak_bytes(self) -> int | None:
        return self.memory.peak_bytes if self.memory else None
