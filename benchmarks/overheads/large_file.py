"""The most memory that any process takes while data files of two sizes are read.

python -m benchmarks large_file
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

_ROWS_AT_ONCE, _CHARACTERS = 10_000, 2000


def write(path: Path, megabytes: int) -> None:
    def tables() -> Iterator[pa.Table]:
        for _ in range(megabytes * 10**6 // (_ROWS_AT_ONCE * _CHARACTERS)):
            yield pa.table(
                {"text": [os.urandom(_CHARACTERS // 2).hex() for _ in range(_ROWS_AT_ONCE)]}
            )

    if path.suffix == ".json":
        with path.open("w") as file:
            file.write('[{"text": "first"}')
            file.writelines(f",{json.dumps(table.to_pylist())[1:-1]}" for table in tables())
            file.write("]")
        return
    writer = pa.csv.CSVWriter if path.suffix == ".csv" else pa.parquet.ParquetWriter
    with writer(path, pa.schema({"text": pa.string()})) as file:
        for table in tables():
            file.write_table(table)


def peak_megabytes(path: Path) -> float:
    """Pages of mapped files are left out, since the system takes those back at will."""
    words = ["device=cpu", "data=file", f"data.path={path}", f"out={path.parent}/run"]
    run = psutil.Popen(
        [sys.executable, "-m", "sweep", *words],
        env=os.environ | {"XDG_CACHE_HOME": str(path.parent)},
        stdout=subprocess.DEVNULL,
    )
    peak = 0
    while run.poll() is None:
        try:
            sizes = [each.memory_info() for each in (run, *run.children(recursive=True))]
        except psutil.Error:
            continue
        peak = max(peak, *(size.rss - size.shared for size in sizes))
        time.sleep(0.1)
    assert run.returncode == 0
    return peak / 10**6


def main() -> None:
    for suffix in ("parquet", "csv", "json"):
        for megabytes in (200, 2000):
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, f"data.{suffix}"), megabytes)
                print(f"{megabytes} MB of {suffix}: {peak_megabytes(path):.0f} MB", flush=True)
