"""What each setting buys and costs, one change at a time."""

from harness import FAST, Bench, gib, print_row, rate

_BASE = "model=llama-50m batch_size=32 accumulation=4"
_CHANGES = [
    "compile=false fused_loss=false",
    "compile=false",
    "fused_loss=false",
    "",
    "compile=blocks-lean",
    "compile=blocks-reduce-overhead",
    "attention=cudnn",
    "attention=flash",
    "activation_checkpointing=0.5",
    "activation_checkpointing=true",
    "allocator=expandable",
    "precision=bf16-true",
    "precision=fp16",
    "optimizer=muon",
    "optimizer=adafactor",
    "optimizer=adamw-8bit",
]
TRIALS = [f"{_BASE} {FAST} {change}" for change in _CHANGES]


def run(bench: Bench) -> None:
    print_row(f"Change to {_BASE} {FAST}", "Thousand tokens/s", "GiB", "Optimizer GiB")
    for change, trial in zip(_CHANGES, TRIALS, strict=True):
        record = bench.trial(trial)
        state = (record.memory and record.memory.optimizer_bytes) or 0
        print_row(change or "none", rate(record), gib(record), f"{state / 2**30:.2f}")
