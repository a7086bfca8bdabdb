"""What stepsweep itself costs, on the CPU. Run it on an idle machine.

python -m benchmarks commands startup long_sweep large_file
"""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SWEEP = [sys.executable, "-m", "sweep"]
SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
BRIEF = ["device=cpu", "measure.steps=1", "measure.warmup_steps=0", "seq_len=8", "model.layers=1"]


def startup(_: Path) -> None:
    for words in ("--help", "batchsize=4", "-m batch_size=4,8,0", "tune memory_cap=16"):
        start = time.perf_counter()
        subprocess.run([*SWEEP, *words.split()], check=False, **SILENT)
        print(f"sweep {words}: {time.perf_counter() - start:.2f} s")


def long_sweep(folder: Path) -> None:
    """The coordinator's memory, open files and time for a trial, early and late in 500 trials."""
    run = psutil.Popen([*SWEEP, "-m", *BRIEF, "seed=range(500)", f"out={folder}/run"], **SILENT)
    for count in (20, 490):
        while len(list(folder.glob("run/trials/*.json"))) < count and run.poll() is None:
            time.sleep(1)
        print(f"trial {count}: {run.memory_info().rss / 2**20:.1f} MiB, {run.num_fds()} open files")
    run.wait()
    ends = sorted(path.stat().st_mtime for path in folder.glob("run/trials/*.json"))
    for name, part in (("first", ends[:101]), ("last", ends[-101:])):
        seconds = statistics.fmean(b - a for a, b in itertools.pairwise(part))
        print(f"{name} 100 trials: {seconds:.2f} s each, from one record to the next")


def large_file(folder: Path) -> None:
    """The largest process of a sweep over 1 GB of JSONL."""
    generator = random.Random(0)
    lines = [
        json.dumps({"input_ids": generator.choices(range(512), k=generator.randint(20, 500))})
        for _ in range(8000)
    ]
    with (folder / "data.jsonl").open("w") as file:
        while file.tell() < 10**9:
            file.write("\n".join(lines) + "\n")
    data = ["data=jsonl", f"data.path={folder}/data.jsonl", "batch_size=1,2", f"out={folder}/big"]
    start, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": str(folder)}
    run = psutil.Popen([*SWEEP, "-m", *BRIEF, *data], env=environment, **SILENT)
    scanning = training = 0
    while run.poll() is None:
        try:
            sizes = [child.memory_info().rss for child in run.children(recursive=True)]
        except psutil.Error:
            continue
        training = max([training, *sizes])
        scanning = scanning if (folder / "big/trials").exists() else training
        time.sleep(0.2)
    print(f"exit {run.returncode} after {time.perf_counter() - start:.0f} s")
    print(
        f"largest process: {scanning / 1e6:.0f} MB while scanning, {training / 1e6:.0f} MB in all"
    )


def main() -> None:
    for name in sys.argv[1:] or ["startup", "long_sweep", "large_file"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"startup": startup, "long_sweep": long_sweep, "large_file": large_file}[name](
                Path(scratch)
            )
