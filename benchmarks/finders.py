"""Lightning's and accelerate's batch size finders, beside a study of the batch size alone.

python -m benchmarks.finders A B C

Each is timed as a command, imports included. Its pick is then measured as an eager trial under the
job's cap, at the accumulation that comes nearest to the global batch.
"""

import functools
import subprocess
from pathlib import Path

from benchmarks.harness import (
    JOBS,
    SIZE_ALONE,
    Bench,
    for_each,
    gib,
    open_bench,
    parse_options,
    print_row,
    rate,
    settings_in,
    words_of,
)

_SCRIPT = str(Path(__file__).parent / "rivals/other_finders.py")
_FINDERS = ("lightning-power", "lightning-binsearch", "accelerate")


def run(bench: Bench, job: str) -> None:
    given = settings_in(JOBS[job])
    total, cap = given["global_batch_size"], given.get("memory_cap", "inf").removesuffix("GiB")

    @functools.cache
    def measured(size: int) -> tuple[str, ...]:
        count = round(int(total) / size)
        record = bench.trial(f"{JOBS[job]} batch_size={size} global_batch_size={size * count}")
        return f"{size} x {count}", rate(record), gib(record), *record.warnings

    for finder in _FINDERS:
        try:
            seconds, output = bench.command(_SCRIPT, finder, given["model"], total, cap)
        except subprocess.CalledProcessError:
            print_row(job, finder, "failed")
        else:
            print_row(job, finder, f"{seconds:.0f}", *measured(int(output.split()[-1])))
    seconds, study = bench.tune(f"{job}-size", f"{JOBS[job]} {words_of(SIZE_ALONE)}")
    assert study.best is not None  # or the command would have failed
    size = study.best.record.config["batch_size"]
    print_row(job, "stepsweep, batch size alone", f"{seconds:.0f}", *measured(size))


def main() -> None:
    options = parse_options(__doc__, JOBS)
    with open_bench(options.out) as bench:
        print_row("Job", "Finder", "Seconds", "Pick", "Thousand tokens/s", "GiB")
        for_each(options.names, functools.partial(run, bench))


if __name__ == "__main__":
    main()
