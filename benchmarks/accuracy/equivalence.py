"""Each speed setting against plain eager training, for each architecture in tests/architectures.py.

python -m benchmarks equivalence --device cuda --processes 8

It exits with 1 unless every pair matches or is unsupported.
"""

import argparse
from collections import Counter

from benchmarks.harness import in_processes, print_row
from tests import architectures

_TOLERANCES = {"fp32": 2e-4, "bf16": 4e-2}
_HALF_ONLY = ("attention=flash", "attention=cudnn")  # on a GPU


def check(name: str, settings: list[str], device: str) -> dict[str, str]:
    """On a GPU, the kernels for 16 bits are checked in those."""
    outcomes = {}
    for setting in settings:
        precisions = ["fp32"]
        if device == "cuda" and setting in (*_HALF_ONLY, "fused_loss=true", "data.batching=pack"):
            precisions = ["bf16"] if setting in _HALF_ONLY else ["fp32", "bf16"]
        for precision in precisions:
            try:
                found = architectures.compare(name, setting, device, precision)
            except Exception as error:
                found = f"failed: {error!r:.200}"
            if not isinstance(found, str):
                found = "matches" if found < _TOLERANCES[precision] else f"differs by {found:.2g}"
            outcomes[f"{setting} precision={precision}"] = found
    others = [f"{setting}: {found}" for setting, found in outcomes.items() if found != "matches"]
    print_row(name, f"{len(outcomes) - len(others)} match", *others)
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(architectures.ARCHITECTURES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--eager", action="store_true", help="leave compiling out")
    options = parser.parse_args()
    settings = [*architectures.EAGER, *(() if options.eager else architectures.COMPILED)]
    if options.device == "cuda":
        settings += architectures.ON_A_GPU
    # Hybrids and experts take longest to compile, so they go first.
    names = sorted(
        options.names, key=lambda name: name not in architectures.HYBRIDS | architectures.EXPERTS
    )
    calls = [(check, (name, settings, options.device), {}) for name in names]
    tallies: dict[str, Counter[str]] = {}
    for outcomes in in_processes(calls, options.processes):
        for setting, outcome in (outcomes or {"any": "crashed"}).items():
            if outcome not in ("matches", "unsupported", "warned"):
                outcome = "wrong"
            tallies.setdefault(setting, Counter())[outcome] += 1
    for setting, tally in tallies.items():
        print_row(setting, ", ".join(f"{count} {outcome}" for outcome, count in tally.items()))
    return int(any(tally["wrong"] for tally in tallies.values()))
