"""What the guard adds to a script's start, and to a loader that reads one small file a sample.

python -m benchmarks guard            with the best guard that this kernel has
python tests/limited_kernel.py deny root python -m benchmarks guard
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import print_row
from sweep.launch.scratch import scratch_folder
from sweep.script.guard.launch import Guard

# A guarded and an unguarded process take turns on one core, so that both see the same machine.
_FILES, _FILES_IN_A_TURN, _PAIRS = 20_000, 128, 3
_SCRIPT = f"""
import io, os, pathlib, sys, time
if scratch := os.environ.get("GUARDED_IN"):
    from sweep.script.guard.install import install
    install(pathlib.Path(scratch))
import numpy, PIL.Image, torch
print(time.time(), flush=True)
open("train.log", "w").close()  # so that the guard has a change to keep track of
def bare(index):
    with open(f"data/{{index}}.npy", "rb") as file:
        return len(file.read())
def array(index):
    return torch.from_numpy(numpy.load(f"data/{{index}}.npy"))
def image(index):
    return torch.from_numpy(numpy.array(PIL.Image.open(f"data/{{index}}.jpg")))
for line in sys.stdin:
    kind, first = line.split()
    read, start = globals()[kind], time.perf_counter()
    torch.utils.data.default_collate([read(int(first) + n) for n in range({_FILES_IN_A_TURN})])
    print(time.perf_counter() - start, flush=True)
"""
_KINDS = {"image": "A JPEG of 64 x 64", "array": "A NumPy file of 1 KiB", "bare": "Only its bytes"}
Pairs = dict[str, list[list[float]]]  # seconds without the guard, and with it


def _measure(found: Pairs) -> None:
    words = [sys.executable, "-c", _SCRIPT]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with scratch_folder() as scratch, contextlib.ExitStack() as running:
        guard = Guard(scratch, [], os.environ | {"GUARDED_IN": str(scratch)})
        processes, starts = [], []
        for start in (subprocess.Popen, guard.start):
            begun = time.time()
            processes.append(running.enter_context(start(words, **pipes)))
            starts.append(float(processes[-1].stdout.readline()) - begun)
        found["start"].append(starts)
        for kind in _KINDS:
            for turn in range(_FILES // _FILES_IN_A_TURN):
                seconds = [0.0, 0.0]
                for side in (turn % 2, 1 - turn % 2):
                    print(kind, turn * _FILES_IN_A_TURN, file=processes[side].stdin)
                    seconds[side] = float(processes[side].stdout.readline()) / _FILES_IN_A_TURN
                found[kind].append(seconds)


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    found: Pairs = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("data").mkdir()
        image = Image.fromarray(
            np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype="u1")
        )
        for number in range(_FILES):
            np.save(f"data/{number}.npy", np.zeros(256, dtype=np.float32))
            image.save(f"data/{number}.jpg")
        os.sync()
        for _ in range(_PAIRS):
            _measure(found)
    added = statistics.median(guarded - plain for plain, guarded in found["start"])
    print(f"The guard adds {added:.2f} s to a start.")
    print_row("Each sample", "Unguarded", "The guard adds")
    for kind, name in _KINDS.items():
        seconds = statistics.median(plain for plain, _ in found[kind])
        ratio = statistics.median(guarded / plain for plain, guarded in found[kind])
        print_row(name, f"{seconds * 1e6:.0f} µs", f"{ratio - 1:.1%}")
