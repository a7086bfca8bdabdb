"""The reference jobs: stepsweep's settings beside a plain loop with hand-picked ones."""

import yaml

from benchmarks.harness import FAST, HAND_PICKED, JOBS, Bench, gib, in_process, print_row, rate
from benchmarks.rivals import own_loop, plain_loop

_SECONDS = 3
_LEAN = "compile=blocks-lean fused_loss=true"
_CASES = [  # the job, the hand-picked loop, and stepsweep's settings
    ("A", HAND_PICKED["A"], [f"{FAST} batch_size=32"]),
    ("B", HAND_PICKED["B"], [f"{FAST} batch_size=128"]),
    (
        "C",
        HAND_PICKED["C"],
        [f"{FAST} batch_size=4", f"{_LEAN} batch_size=8 allocator=expandable"],
    ),
    ("C", ("llama-1b", 4, 4, "blocks-fp8"), [f"{FAST} batch_size=8 precision=fp8"]),
    ("D", HAND_PICKED["D"], [f"{FAST} batch_size=128"]),
]
_SMALL_CAP = (
    "model=llama-1b global_batch_size=16 memory_cap=24GiB batch_size=2 "
    f"activation_checkpointing=true {FAST}"
)
LOOPS = [loop for _, loop, _ in _CASES]
TRIALS = [f"{JOBS[job]} {each}" for job, _, ours in _CASES for each in ours] + [_SMALL_CAP]


def run(bench: Bench) -> None:
    print_row("Job", "Settings", "stepsweep", "GiB", "MFU", "Hand-picked", "GiB", "Ratio")
    for job, loop, ours in _CASES:
        plain = in_process(plain_loop.measure, *loop, seconds=_SECONDS)
        theirs = plain or {"tokens_per_second": float("nan"), "gib": float("nan")}
        for settings in ours:
            record = bench.trial(f"{JOBS[job]} {settings} measure.seconds={_SECONDS}")
            print_row(
                job,
                settings,
                rate(record),
                gib(record),
                f"{record.mfu or 0:.1%}",
                f"{theirs['tokens_per_second'] / 1000:.1f}",
                f"{theirs['gib']:.2f}",
                f"{record.rate / theirs['tokens_per_second']:.3f}",
                *record.warnings,
            )
        if job == "B":
            path = bench.folder / "job-b.yaml"
            path.write_text(yaml.safe_dump(record.config))
            own = in_process(
                own_loop.measure, str(path), loop[0], record.config["batch_size"], _SECONDS
            )
            print_row(job, "the same, through sweep.apply", own)
    record = bench.trial(_SMALL_CAP)
    print_row("", _SMALL_CAP, rate(record), gib(record), *record.warnings)
