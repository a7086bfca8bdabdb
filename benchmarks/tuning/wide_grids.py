"""Record a wide grid of each reference job, for the tests to replay the search against.

python -m benchmarks wide_grids A B C

A grid is every combination of its axes, and then some likely rivals of its best point. Each point
is measured as a study would screen it. Sizes above one that ran out of memory are left out.
"""

import csv
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import (
    FAST,
    JOBS,
    PLAIN,
    Bench,
    open_bench,
    parse_options,
    settings_in,
    words_of,
)
from sweep.search.choosing.seen import seen_in

RECORDED = Path(__file__).parents[2] / "tests/grids"


class Grid(NamedTuple):
    sizes: list[int]
    axes: str
    rivals: list[str]  # each is a change to FAST
    samples: int  # in a screening step of at least 0.2 s


_LEAN = "compile=blocks-lean"
GRIDS = {
    "A": Grid(
        [8, 16, 32, 64, 128],
        "compile=false,blocks,blocks-lean fused_loss=false,true "
        "activation_checkpointing=false,true",
        [
            "batch_size=16 compile=blocks-reduce-overhead",
            "batch_size=32 compile=blocks-reduce-overhead",
            "batch_size=32 compile=true",
            "batch_size=32 attention=cudnn",
            "batch_size=32 attention=flash",
            "batch_size=32 allocator=expandable",
            f"batch_size=64 {_LEAN} allocator=expandable",
            "batch_size=64 activation_checkpointing=0.5 allocator=expandable",
        ],
        96,
    ),
    "B": Grid(
        [8, 32, 64, 128],
        "compile=false,blocks,blocks-reduce-overhead fused_loss=false,true attention=auto,flash",
        [
            "batch_size=128 compile=true",
            f"batch_size=128 {_LEAN}",
            "batch_size=128 attention=cudnn",
            "batch_size=128 allocator=expandable",
            "batch_size=128 activation_checkpointing=0.5",
        ],
        128,
    ),
    "C": Grid(
        [2, 4, 8, 16],
        "compile=false,blocks,blocks-lean fused_loss=false,true allocator=default,expandable",
        [
            "batch_size=4 compile=true",
            "batch_size=4 compile=blocks-reduce-overhead",
            f"batch_size=8 {_LEAN} allocator=expandable attention=flash",
            "batch_size=8 activation_checkpointing=0.5",
            "batch_size=16 activation_checkpointing=0.5 allocator=expandable",
        ],
        8,
    ),
    "H": Grid(
        [4, 8, 16],
        "compile=false,blocks,blocks-lean fused_loss=false,true allocator=default,expandable",
        [
            "batch_size=8 compile=true",
            "batch_size=8 attention=flash",
            "batch_size=8 compile=blocks-reduce-overhead",
            "batch_size=32 activation_checkpointing=true",
        ],
        16,
    ),
    "I": Grid(
        [4, 8, 16, 32],
        "compile=false,blocks,blocks-lean fused_loss=false,true allocator=default,expandable",
        [
            "batch_size=16 compile=true",
            "batch_size=16 attention=cudnn",
            "batch_size=16 compile=blocks-reduce-overhead",
            "batch_size=64 activation_checkpointing=true",
        ],
        32,
    ),
    "J": Grid(
        [4, 8, 16],
        "compile=false,blocks,blocks-lean fused_loss=false,true allocator=default,expandable",
        [
            "batch_size=8 compile=true",
            "batch_size=8 attention=flash",
            "batch_size=8 compile=blocks-reduce-overhead",
            "batch_size=16 activation_checkpointing=0.5",
        ],
        16,
    ),
}


def _points(grid: Grid) -> Iterator[tuple[str, dict[str, str]]]:
    axes = {key: values.split(",") for key, values in settings_in(grid.axes).items()}
    for size, *values in itertools.product(grid.sizes, *axes.values()):
        yield "axes", {"batch_size": str(size), **PLAIN, **dict(zip(axes, values, strict=True))}
    for rival in grid.rivals:
        yield "rivals", {"batch_size": "", **PLAIN, **settings_in(f"{FAST} {rival}")}


def _real_accumulation(job: str, point: dict[str, str]) -> int:
    return int(settings_in(JOBS[job])["global_batch_size"]) // int(point["batch_size"])


def _overrides(job: str, point: dict[str, str]) -> str:
    size = int(point["batch_size"])
    count = min(_real_accumulation(job, point), max(2, GRIDS[job].samples // size))
    return f"{JOBS[job]} {words_of(point)} global_batch_size={size * count} measure.seconds=0.6"


def to_compile(job: str) -> list[str]:
    """Whole models first, since they take longest. A layer's graph is the same with any loss."""
    points = [point for _, point in _points(GRIDS[job]) if point["fused_loss"] == "true"]
    points.sort(key=lambda point: point["compile"] != "true")
    return [_overrides(job, point) for point in points]


def record(bench: Bench, job: str, path: Path) -> None:
    too_large: set[tuple[str, ...]] = set()
    with path.open("w", newline="") as file:
        writer = None
        for part, point in _points(GRIDS[job]):
            variant = tuple(point[key] for key in PLAIN)
            if part == "axes" and variant in too_large:
                continue
            trial = bench.trial(_overrides(job, point))
            seen = seen_in(trial, _real_accumulation(job, point))
            if seen.status == "oom":
                too_large.add(variant)
            figures = dataclasses.asdict(seen) | {"seconds": trial.wall_seconds}
            row = {"part": part, **point}
            row |= {k: round(v, 3) if type(v) is float else v for k, v in figures.items()}
            if writer is None:
                writer = csv.DictWriter(file, list(row), lineterminator="\n")
                writer.writeheader()
            writer.writerow(row)
            file.flush()


def best_recorded(job: str, count: int) -> list[str]:
    """The overrides of a recorded grid's fastest points, if the job has such a grid."""
    path = RECORDED / f"{job}.csv"
    if not path.exists():
        return []
    with path.open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: -float(row["rate"]))[:count]
    keys = ("batch_size", *PLAIN)
    return [words_of({key: row[key] for key in keys if row[key] != PLAIN.get(key)}) for row in rows]


def main() -> None:
    options = parse_options(__doc__, GRIDS)
    with open_bench(options.out) as bench:
        bench.compile(trial for job in options.names for trial in to_compile(job))
        for job in options.names:
            record(bench, job, options.out / f"{job}.csv")
    print(f"To replay these, copy {options.out}/*.csv to {RECORDED}.")
