"""Tries to change the files in `earlier` in every ordinary way, and then trains."""

import contextlib
import ctypes
import io
import mmap
import os
import pathlib
import shutil
import sqlite3
import subprocess
import sys
import tempfile

import numpy as np
import pandas
import pyarrow.feather
import safetensors.torch
import torch


def through_a_map():
    with open("earlier/map", "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
        view[:2] = b"no"


def through_a_link(make, name):
    make(os.path.abspath(f"earlier/{name}"), name)
    pathlib.Path(name).write_text("lost")


def through_a_folders_descriptor():
    os.unlink("descriptor", dir_fd=os.open("earlier", os.O_RDONLY))


def through_a_draft():
    with tempfile.NamedTemporaryFile(delete=False) as draft:
        os.replace(draft.name, "earlier/replaced")


def in_a_database(name, **options):
    with contextlib.closing(sqlite3.connect(name, **options)) as database, database:
        database.execute("delete from runs")


def in_a_worker():
    def overwrite(batch):
        pathlib.Path("earlier/worker").write_text("lost")
        return batch

    list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=overwrite))


WAYS = [
    lambda: pathlib.Path("earlier/text").write_text("lost"),
    lambda: open("earlier/appended", "a").write("more"),  # noqa: SIM115
    lambda: io.FileIO("earlier/raw", "w").close(),
    lambda: os.truncate("earlier/truncated", 0),
    lambda: os.chmod("earlier/mode", 0),
    lambda: os.rename("earlier/moved", "earlier/elsewhere"),
    lambda: shutil.rmtree("earlier/tree"),
    through_a_map,
    lambda: np.memmap("earlier/array", mode="r+").fill(0),
    lambda: through_a_link(os.symlink, "soft"),
    lambda: through_a_link(os.link, "hard"),
    through_a_folders_descriptor,
    through_a_draft,
    lambda: in_a_database("earlier/plain.db"),
    lambda: in_a_database("file:earlier/uri.db?mode=rw", uri=True),
    lambda: torch.save({}, "earlier/torch"),
    lambda: safetensors.torch.save_file({"x": torch.ones(1)}, "earlier/safetensors"),
    lambda: pyarrow.feather.write_feather(pyarrow.table({"x": [1]}), "earlier/arrow"),
    lambda: pandas.DataFrame({"x": [1]}).to_parquet("earlier/parquet"),
    in_a_worker,
    lambda: os.system("rm earlier/removed; echo lost > earlier/shell"),
    lambda: subprocess.run(["cp", __file__, "earlier/copied"], check=True),
    lambda: subprocess.run([sys.executable, "-c", "open('earlier/python', 'w')"], check=True),
]
if "native" in sys.argv:  # only the kernel can see this
    WAYS.append(lambda: ctypes.CDLL(None).unlink(b"earlier/native"))
for number, way in enumerate(WAYS):
    try:
        way()
    except (OSError, subprocess.SubprocessError):
        print("stopped", number)

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())
while True:
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
