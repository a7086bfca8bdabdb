"""Kill grids, studies, scripts and training runs at random moments, and resume them.

python -m benchmarks kills 200 [KIND ...]

After each kill, every record from before must be there with its figures, and no process may be
left. A run that gets to its end must succeed. It exits with 1 if any of this fails.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.harness import print_row
from sweep.config.stored import read_records

_QUICK = "device=cpu measure.warmup_steps=1 measure.seconds=0.1 measure.block_seconds=0.02"
_SMALL = f"{_QUICK} precision=fp32 model.width=32 model.layers=1 seq_len=32"
_SCRIPT = f"{sys.executable} {Path(__file__).parents[2]}/examples/train.py"
_RUNS = {
    "grid": f"-m {_SMALL} batch_size=1,2,4,8 data.workers=0,1",
    "study": f"tune {_SMALL} compile=false global_batch_size=16",
    "script": f"-m {_QUICK} repeats=2 -- {_SCRIPT}",
    "tuned": f"tune {_QUICK} compile=false tune.max_trials=5 tune.repeats=2 -- {_SCRIPT}",
    "train": f"train {_SMALL} train.steps=600 train.checkpoint_every=5",
}
_SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
_MARK = "STEPSWEEP_KILL_BENCHMARK"  # every process that a run starts inherits this variable
_SECONDS_TO_END = 10


def start(kind: str, folder: Path) -> subprocess.Popen[bytes]:
    own = {_MARK: str(os.getpid()), "STEPSWEEP_LOCK_DIR": str(folder.parent / "locks")}
    command = [sys.executable, "-m", "sweep", f"out={folder}", *_RUNS[kind].split()]
    with folder.with_suffix(".log").open("w") as log:
        return subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log)


def survivors() -> list[psutil.Process]:
    marked = [
        each
        for each in psutil.process_iter(["environ"])
        if (each.info["environ"] or {}).get(_MARK) == str(os.getpid())
    ]
    deadline = time.monotonic() + _SECONDS_TO_END
    while marked and time.monotonic() < deadline:
        time.sleep(0.05)
        marked = [each for each in marked if _is_running(each)]
    return marked


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def kept_in(folder: Path, faults: list[str]) -> tuple[set[object], int]:
    """The finished records, and the step of the latest checkpoint."""
    records = read_records(folder, faults.append)
    steps = [int(path.name[5:]) for path in folder.glob("checkpoints/step-*[0-9]")]
    return {(r.trial, r.attempt, r.blocks) for r in records if r.finished}, max(steps, default=0)


def kill_often(kind: str, kills: int, scratch: Path, rng: random.Random) -> list[str]:
    faults: list[str] = []
    began = time.monotonic()
    start(kind, scratch / kind).wait()
    seconds, counts = time.monotonic() - began, Counter[str]()
    while counts["kills"] < kills:
        folder = scratch / f"{kind}-{counts['runs']}"
        records, step = kept_in(folder, faults)
        run = start(kind, folder)
        try:
            if run.wait(rng.uniform(0, seconds)):
                faults.append(f"it failed: {folder.with_suffix('.log').read_text()[-600:]}")
            counts["runs"] += 1
        except subprocess.TimeoutExpired:
            run.send_signal(rng.choice(_SIGNALS))
            run.wait()
            counts["kills"] += 1
        for process in survivors():
            faults.append(f"a process was left: {process.cmdline()}")
            process.kill()
        now, latest = kept_in(folder, faults)
        counts["records"] += len(records)
        if records - now or latest < step:
            faults.append(f"{folder.name} lost {len(records - now)} records, {step - latest} steps")
    print_row(kind, counts["kills"], counts["runs"], counts["records"], len(faults))
    return faults


def main() -> int:
    rng, each = random.Random(0), int(sys.argv[1]) // len(_RUNS)
    print_row("Kind", "Kills", "Runs that ended", "Records checked", "Faults")
    with tempfile.TemporaryDirectory() as scratch:
        faults = [
            fault
            for kind in sys.argv[2:] or _RUNS
            for fault in kill_often(kind, each, Path(scratch), rng)
        ]
    print(*faults, sep="\n")
    return int(bool(faults))
