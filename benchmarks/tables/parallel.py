"""What DDP and FSDP cost by themselves: one rank over NCCL beside a plain trial."""

from benchmarks.harness import FAST, Bench, gib, print_row, rate

_KINDS = ("none", "ddp", "fsdp")
_BASE = f"model=llama-50m batch_size=128 accumulation=2 {FAST} measure.seconds=2"
TRIALS = [f"{_BASE} parallel={kind} parallel.world_size=1" for kind in _KINDS]


def run(bench: Bench) -> None:
    print_row("parallel", "Thousand tokens/s", "GiB", "First loss")
    for kind, trial in zip(_KINDS, TRIALS, strict=True):
        record = bench.trial(trial)
        print_row(kind, rate(record), gib(record), record.first_loss)
