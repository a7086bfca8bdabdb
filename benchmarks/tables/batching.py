"""Padding, a token budget and packing, on lengths spread evenly from 16 to 1,024."""

from benchmarks.harness import FAST, Bench, gib, print_row, rate
from sweep.analysis.table import padding_share

_WAYS = [
    "batch_size=64 global_batch_size=256",
    "token_budget=32768 global_batch_size=256",
    "data.batching=pack batch_size=64 global_batch_size=128",
]
TRIALS = [f"model=llama-50m data.min_len=16 {FAST} {way}" for way in _WAYS]


def run(bench: Bench) -> None:
    print_row("Batching", "Thousand real tokens/s", "Padding", "Tokens a step", "GiB")
    for way, trial in zip(_WAYS, TRIALS, strict=True):
        record = bench.trial(trial)
        padding = f"{padding_share(record) or 0:.1%}"
        print_row(way, rate(record), padding, record.per_step("tokens"), gib(record))
