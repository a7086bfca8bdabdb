"""How often a true setting fails the proof, over the architectures in tests/architectures.py.

python -m benchmarks proof --seeds 20 --processes 2

Each seed takes the next of the settings, for every architecture, in fp32 and in bf16. It exits with
1 if any fails.
"""

import argparse
import io
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.harness import in_processes, print_row, trial_of
from sweep.base.undo import Undo
from sweep.loop.assembly import assemble
from sweep.loop.measuring.gradients import sketch_gradients
from sweep.search.checking.same_maths import compared
from sweep.trial.channel import Channel
from sweep.trial.failures import describe
from sweep.trial.order import WorkOrder
from tests import architectures

_SETTINGS = [each for each in architectures.EAGER if not each.startswith("data.batching")]
_STEPS, _BATCH = 8, "batch_size=3 global_batch_size=6"


def probe(overrides: str, device: str, **parts: Any) -> dict[str, Any]:
    configs = (trial_of(f"{overrides} device={device.partition(':')[0]}").config,)
    order = WorkOrder(
        **{"kind": "gradients"} | parts, configs=configs, device=device, proof_steps=_STEPS
    )
    with Undo() as undo:
        sketch_gradients(assemble(order, Channel(sent := io.StringIO()), undo), order)
    return {k: v for line in sent.getvalue().splitlines() for k, v in json.loads(line).items()}


def outcome_of(base: str, setting: str, device: str) -> str:
    try:
        ours = probe(f"{base} {setting}", device)
    except Exception as error:
        found = describe(error, "")
        return "unsupported" if found["status"] == "unsupported" else f"error: {found['message']}"
    noisy = (probe(base, device, kind="noise", noise_seed=seed) for seed in range(2))
    found = compared(ours, probe(base, device), noisy)
    return "passes" if found.is_same else f"fails: {found.describe()}"


def check(name: str, seeds: int, device: str) -> Counter[tuple[str, str]]:
    counts: Counter[tuple[str, str]] = Counter()
    has_router = architectures.ARCHITECTURES[name].get("output_router_logits")
    settings = [each for each in _SETTINGS if not (has_router and each == "batch_size=1")]
    with tempfile.TemporaryDirectory() as scratch:
        files = architectures.write_config(name, Path(scratch))
        files += architectures.write_examples(name, Path(scratch))
        for precision in ("fp32", "bf16"):
            for seed in range(seeds):
                base = " ".join([*files, _BATCH, f"precision={precision}", f"seed={seed}"])
                outcome = outcome_of(base, setting := settings[seed % len(settings)], device)
                if ":" in outcome:
                    print_row(name, precision, seed, setting, outcome)
                counts[precision, outcome.partition(":")[0]] += 1
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(architectures.ARCHITECTURES))
    parser.add_argument("--device", choices=["cpu", "cuda:0"], default="cpu")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    calls = [(check, (name, options.seeds, options.device), {}) for name in options.names]
    found = in_processes(calls, options.processes)
    counts = sum((each or Counter([("any", "error")]) for each in found), Counter())
    for (precision, outcome), count in sorted(counts.items()):
        print_row(precision, outcome, count)
    return int(any(outcome in ("fails", "error") for _, outcome in counts))
