"""LoRA and QLoRA: jobs F and G, beside a compiled peft loop and Unsloth.

The rivals need the packages liger-kernel and unsloth.
"""

import json
import tempfile

from benchmarks.harness import FAST, LORA_JOBS, Bench, gib, in_process, print_row, rate
from benchmarks.rivals import peft_loop

_RECOMPUTED = f"{FAST} allocator=expandable activation_checkpointing"
_CASES = [
    ("F", f"{FAST} allocator=expandable batch_size=2"),
    ("F", "compile=blocks-lean fused_loss=true allocator=expandable batch_size=4"),
    ("G", f"{_RECOMPUTED}=true batch_size=2"),
    ("G", f"{_RECOMPUTED}=0.375 batch_size=2 memory_cap=24GiB"),
    ("G", f"{_RECOMPUTED}=true batch_size=2 memory_cap=24GiB model.quantize=null"),
]
_RIVALS = {"F": ("llama-1b", False, 4, 12), "G": ("llama-8b", True, 4, 3)}
TRIALS = [f"{LORA_JOBS[job]} {settings}" for job, settings in _CASES]


def run(bench: Bench) -> None:
    print_row("Job", "Trainer", "Rate", "GiB", "Reserved GiB")
    for (job, settings), trial in zip(_CASES, TRIALS, strict=True):
        record = bench.trial(f"{trial} measure.seconds=3")
        reserved = (record.memory and record.memory.reserved_bytes) or 0
        print_row(job, settings, rate(record), gib(record), f"{reserved / 2**30:.2f}")
    for job, (preset, *case) in _RIVALS.items():
        with tempfile.TemporaryDirectory() as folder:
            in_process(peft_loop.save_random_model, preset, folder)
            for trainer in ("peft", "Unsloth"):
                # Unsloth must be imported before transformers, so it cannot come from a fork.
                _, output = bench.command(peft_loop.__file__, json.dumps([trainer, folder, *case]))
                theirs = json.loads(output.splitlines()[-1])
                speed = f"{theirs['tokens_per_second'] / 1000:.1f}"
                print_row(job, trainer, speed, "", f"{theirs['reserved_gib']:.2f}")
