"""What each setting buys and costs, one change at a time."""

from benchmarks.harness import FAST, Bench, gib, print_row, rate

_BASE = "model=llama-50m batch_size=64 accumulation=2"
_CHANGES = [
    "compile=false fused_loss=false",
    "compile=false",
    "fused_loss=false",
    "",
    "compile=blocks-lean",
    "compile=blocks-reduce-overhead",
    "attention=cudnn",
    "attention=flash",
    "attention=math",
    "activation_checkpointing=0.5",
    "activation_checkpointing=true",
    "allocator=expandable",
    "precision=bf16-true",
    "precision=fp16",
    "optimizer=muon",
    "optimizer=adafactor",
    "optimizer=adamw-8bit",
    "model=gpt2-124m",  # `efficient` cannot take Llama's grouped queries
    "model=gpt2-124m attention=efficient",
]
TRIALS = [f"{_BASE} {FAST} {change}" for change in _CHANGES]


def run(bench: Bench) -> None:
    print_row(f"Change to {_BASE} {FAST}", "Thousand tokens/s", "GiB", "Optimizer GiB")
    for change, trial in zip(_CHANGES, TRIALS, strict=True):
        record = bench.trial(trial)
        state = (record.memory and record.memory.optimizer_bytes) or 0
        print_row(change or "none", rate(record), gib(record), f"{state / 2**30:.2f}")
