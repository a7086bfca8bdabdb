"""Print the seconds that `sweep report` takes for 500, 1,000 and 2,000 made-up trials.

The target is under 15 s for 2,000, in time that grows linearly. Start-up is included.
"""

import itertools
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sweep.base.sizes import GIB
from sweep.config.request import Request
from sweep.records.folder import attempt_path
from sweep.records.format import dump_record
from sweep.records.record import Block, Facts, Memory, Record

COUNTS = (500, 1000, 2000)
CAP_BYTES = 16 * GIB


def write_trials(folder: Path, count: int) -> None:
    request = Request(["model=gpt2-124m", "memory_cap=16GiB"])
    base, noise = request.trial(request.first).config, random.Random(0)
    points = itertools.product(range(count), (False, True), (256, 512, 1024), range(1, 41))
    (folder / "trials").mkdir()
    for trial, (seed, fused, seq_len, size) in enumerate(itertools.islice(points, count)):
        settings = {"seed": seed, "fused_loss": fused, "seq_len": seq_len, "batch_size": size}
        varied = {key: str(value).lower() for key, value in settings.items()}
        tokens = size * seq_len
        seconds = (0.01 + tokens / (5e5 if fused else 4e5)) * noise.uniform(0.98, 1.02)
        peak_bytes = 2 * GIB + tokens * (300_000 if fused else 700_000)
        fits = peak_bytes <= CAP_BYTES
        blocks = tuple(
            Block(steps=1, seconds=seconds * noise.uniform(0.99, 1.01), samples=size, tokens=tokens)
            for _ in range(5 * fits)
        )
        record = Record(
            trial=trial,
            attempt=1,
            role="grid",
            status="ok" if fits else "oom",
            message="" if fits else "Out of memory in the forward pass.",
            config=base | settings | {"global_batch_size": size},
            varied=varied,
            command=" ".join(["python -m sweep", *map("=".join, varied.items())]),
            environment={"device": "Made-up GPU", "device_type": "cuda"},
            precision="bf16",
            facts=Facts(parameters=10**8, trainable_parameters=10**8),
            memory=Memory(
                kind="process", cap_bytes=CAP_BYTES, device_bytes=80 * GIB, peak_bytes=peak_bytes
            ),
            blocks=blocks,
            phase_seconds={"forward": seconds / 3, "backward": seconds * 2 / 3} if fits else {},
        )
        attempt_path(folder, trial, 1, ".json").write_text(dump_record(record))


def report_seconds(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_trials(Path(folder), count)
        start = time.perf_counter()
        command = [sys.executable, "-m", "sweep", "report", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def main() -> None:
    for count in COUNTS:
        print(f"{count:>5,} trials: {report_seconds(count):5.1f} s", flush=True)
