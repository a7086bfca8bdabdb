"""What watching adds to a script: to its start, and to each step. Run it on an idle machine.

python -m benchmarks watching
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_REPEATS = 5
# Its steps are so short that our share of them can be seen. Each accumulates two batches.
_SCRIPT = """
import sys, time, torch
if "transformers" in sys.argv:
    from transformers import Trainer
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())
steps = []
for number, batch in enumerate(torch.utils.data.DataLoader(torch.ones(8000, 4), 2)):
    model(batch).sum().backward()
    if number % 2:
        optimizer.step()
        steps.append(time.time())
        if len(steps) == 3:
            print("third step at", steps[-1], flush=True)
times = sorted(b - a for a, b in zip(steps, steps[1:]))
print("median step", times[len(times) // 2])
"""


def number_after(label: str, text: str) -> float:
    return float(re.findall(rf"{label} (\S+)", text)[0])


def plain(words: list[str]) -> tuple[float, float]:
    started = time.time()
    output = subprocess.check_output(words, text=True)
    return number_after("third step at", output) - started, number_after("median step", output)


def watched(words: list[str], folder: Path) -> tuple[float, float]:
    """The start counts from the moment at which the trial's log is made."""
    sweep = [sys.executable, "-m", "sweep", "device=cpu", "measure.seconds=99", f"out={folder}"]
    run = subprocess.Popen(
        [*sweep, "--", *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    log = folder / "trials/0000-1.log"
    while not log.exists():
        time.sleep(0.01)
    started = time.time()
    run.wait()
    assert json.loads(log.with_suffix(".json").read_text())["status"] == "ok"
    output = log.read_text()
    return number_after("third step at", output) - started, number_after("median step", output)


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    for imports in ("torch", "transformers"):
        words = [sys.executable, "-c", _SCRIPT, imports]
        pairs = []
        for _ in range(_REPEATS):
            with tempfile.TemporaryDirectory() as folder:
                pairs.append((*plain(words), *watched(words, Path(folder, "run"))))
        start, step, our_start, our_step = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"With {imports}: the third step ends after {start:.2f} s, and {our_start:.2f} s in a "
            f"trial. A step takes {step * 1e6:.0f} us, and {our_step * 1e6:.0f} us when watched."
        )
