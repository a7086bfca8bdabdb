"""Run benchmarks on one GPU, and print their tables.

python -m benchmarks.run agreement jobs settings batching parallel curves fine_tuning

Everything is compiled first, side by side. Then each trial is timed alone.
"""

import importlib

from benchmarks.harness import in_processes, open_bench, parse_options
from benchmarks.rivals import plain_loop

NAMES = ("agreement", "jobs", "settings", "batching", "parallel", "curves", "fine_tuning")


def main() -> None:
    options = parse_options(__doc__, NAMES)
    benchmarks = [importlib.import_module(f"benchmarks.tables.{name}") for name in options.names]
    with open_bench(options.out) as bench:
        loops = [loop for each in benchmarks for loop in getattr(each, "LOOPS", ())]
        compiled = [loop for loop in loops if loop[3] != "eager"]
        in_processes([(plain_loop.measure, loop, {"compile_only": True}) for loop in compiled], 3)
        bench.compile(trial for each in benchmarks for trial in each.TRIALS)
        for benchmark in benchmarks:
            print(f"\n{benchmark.__doc__}\n", flush=True)
            benchmark.run(bench)


if __name__ == "__main__":
    main()
