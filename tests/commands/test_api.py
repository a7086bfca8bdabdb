"""`sweep.run`, `sweep.tune` and `sweep.load`, called as scripts and notebooks call them."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sweep
from tests.command_line import QUICK, rows, workload
from tests.runs import attempt, grid, write_run


def test_a_grid_runs_under_a_running_event_loop(tmp_path, capfd):
    out = tmp_path / "a name, with 'marks'"

    async def cell():
        handler = signal.getsignal(signal.SIGINT)
        sizes = np.array([2, 4])
        result = sweep.run(*QUICK, *workload("linear"), batch_size=sizes, out=out, quiet=True)
        assert signal.getsignal(signal.SIGINT) == handler
        return result

    result = asyncio.run(cell())
    assert (result.folder, result.best) == (out, None)
    assert list(result.table.batch_size) == [2, 4]
    assert list(result.table.status) == ["ok", "ok"]
    assert list(result.table.samples_per_second) == pytest.approx(
        list(rows(out).samples_per_second)
    )
    assert result.report.is_file()
    assert capfd.readouterr().out == ""


@pytest.mark.slow
def test_a_study_runs_from_a_thread(tmp_path):
    settings = {"batch_size": [2, 8], "global_batch_size": 8, "compile": False, "repeats": 1}
    with ThreadPoolExecutor() as pool:
        words = (*QUICK, *workload("paced", overhead=0.03))
        result = pool.submit(sweep.tune, *words, out=tmp_path, quiet=True, **settings).result()
    assert (result.best["batch_size"], result.best["accumulation"]) == (8, 1)
    assert result.best == json.loads((tmp_path / "best.json").read_text())
    assert "confirm" in set(result.table.role)


def test_runs_load_as_one_frame(tmp_path):
    first = write_run(tmp_path / "first", grid(batch_size=[4, 64]))
    second = write_run(tmp_path / "second", [attempt("seed=3", 50_000, message="=kept")])
    frame = sweep.load(first, str(second))
    assert list(frame.run) == ["first", "first", "second"]
    assert list(frame.status) == ["ok", "oom", "ok"]
    assert list(frame.tokens_per_second.dropna()) == pytest.approx([200_000, 50_000])
    assert frame.message[2] == "=kept"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: sweep.run(batch_sise=4, out=out), "batch_size"),
        (lambda out: sweep.run(batch_size=[4, 0], out=out), "at least 1"),
        (lambda out: sweep.tune(memory_cap="plenty", out=out), "16GiB"),
        (lambda out: sweep.tune(global_batch_size=[64, 8], out=out), r"\[64, ?8\]"),
        (lambda out: sweep.run(["model=tiny"], out=out), "a string of its own"),
        (lambda out: sweep.apply(out.parent, None), "is a folder"),
        (sweep.load, "not a run folder"),
        (lambda _: sweep.load(), "needs a run folder"),
    ],
)
def test_bad_input_raises_before_anything_runs(tmp_path, call, message):
    with pytest.raises(sweep.BadInput, match=message):
        call(tmp_path / "run")
    assert not (tmp_path / "run").exists()
