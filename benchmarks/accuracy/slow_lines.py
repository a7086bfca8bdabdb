"""What a planted slow line is said to cost, beside what removing it gains.

python -m benchmarks slow_lines [cuda]
"""

import functools
import sys

from benchmarks.harness import OUT, Bench, open_bench, print_row
from sweep.config.request import Request
from sweep.records.record import Record
from tests.command_line import script

_LARGE = "--width 4096 --rows 1024"
_CASES = {  # the line, the same script without it, its flags, and the overrides
    "cpu": [
        ("host", "none", "", ""),
        ("data", "none", "", ""),
        ("data", "none", "--workers 1", ""),
        ("parameter_loop", "none", "", ""),
        ("graph_break", "none", "", "compile=true"),
    ],
    "cuda": [
        ("wait", "before_wait", _LARGE, ""),
        ("empty_cache", "none", _LARGE, ""),
        ("copy", "none", _LARGE, ""),
        ("host", "none", "", ""),
        ("parameter_loop", "none", "", ""),
    ],
}


@functools.cache
def measure(bench: Bench, words: str, overrides: str) -> Record:
    request = Request(overrides.split(), script_command=script("slow", *words.split()))
    return bench.measure(request.trial(request.first), finds_slow_lines=True)


def main() -> None:
    device = sys.argv[1] if sys.argv[1:] else "cpu"
    print_row("Planted", "Listed first", "Said (ms)", "Gained (ms)", "Advice without it")
    with open_bench(OUT) as bench:
        for kind, without, flags, overrides in _CASES[device]:
            settings = f"device={device} measure.seconds=2 {overrides}"
            slow, clean = (measure(bench, f"{name} {flags}", settings) for name in (kind, without))
            first = next(iter(slow.slow_lines), None)
            said = (first.kind, f"{1000 * first.seconds_per_step:.1f}") if first else ("", "")
            gained = 1000 * ((slow.seconds_per_step or 0) - (clean.seconds_per_step or 0))
            print_row(f"{kind} {flags}", *said, f"{gained:.1f}", len(clean.slow_lines))
