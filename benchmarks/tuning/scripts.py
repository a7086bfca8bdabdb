"""Tune unchanged scripts from a cold compile cache, and run each with its answer.

python -m benchmarks scripts C E K L L-lora

Job K also runs untouched, for its whole time.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import (
    empty_compile_cache,
    for_each,
    gib,
    parse_options,
    print_row,
    print_study,
)
from sweep.analysis.load import load_runs

_SCRIPTS = Path(__file__).parents[1] / "scripts"
_JOBS = {  # the overrides, and the script
    "C": ("memory_cap=40GiB", "llama_trainer.py"),
    "E": (
        "memory_cap=24GiB global_batch_size=1024 tune.start.batch_size=256",
        "resnet_loop.py --batch-size {batch_size} --accumulation {accumulation}",
    ),
    "K": ("", "small_images.py"),
    "L": ("memory_cap=22GiB", "chats.py"),
    "L-lora": ("memory_cap=22GiB", "chats.py --lora"),
    "rehearsal": ("compile=false", "small_images.py --width 8 --examples 4000"),  # on a CPU
}


def seconds_of(*arguments: object) -> float:
    start = time.monotonic()
    subprocess.run([sys.executable, *map(str, arguments)], check=True)
    return time.monotonic() - start


def run(job: str, out: Path) -> None:
    overrides, (name, *flags) = (each.split() for each in _JOBS[job])
    study, real, script = out / f"{job}-tune", out / f"{job}-train", [_SCRIPTS / name, *flags]
    for folder in (study, real):
        shutil.rmtree(folder, ignore_errors=True)
    with empty_compile_cache():
        words = ("tune", *overrides, f"out={study}", "--", sys.executable, *script)
        winner = print_study(job, seconds_of("-m", "sweep", *words), load_runs([study])[0])
        seconds = seconds_of("-m", "sweep", "train", study / "best.yaml", f"out={real}")
    best, record = json.loads((study / "best.json").read_text()), load_runs([real])[0].records[-1]
    print_row(job, "gain", best["gain"], "offers", *(each["gain"] for each in best["offers"]))
    print_row(job, "real run", f"{record.rate:,.0f}", gib(record), record.rate / winner.rate.value)
    untouched = f"{seconds_of(*script):.1f} s untouched" if name == "small_images.py" else ""
    print_row(job, "whole run", f"{seconds:.1f} s", untouched, best["run_seconds"])


def main() -> None:
    options = parse_options(__doc__, _JOBS)
    for_each(options.names, lambda job: run(job, options.out))
