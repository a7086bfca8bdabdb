"""A run goes wrong, is stopped, or is started again."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest

from sweep.base.errors import BadInput, RunError
from sweep.base.files import write_atomically
from sweep.base.tree import flatten
from sweep.commands.grid import run_grid
from sweep.config.request import Request
from sweep.launch.local import LocalLauncher
from sweep.launch.locks import holding_folder
from sweep.launch.progress import Progress
from tests.command_line import (
    QUICK,
    ROOT,
    is_alive,
    records,
    rows,
    start,
    sweep,
    unwrapped,
    wait_for,
    workload,
)


@pytest.fixture
def grid(shared_launcher, undrawn_plots, tmp_path):
    """Run a grid into one folder, with the workers' server that is up already."""

    def grid(*overrides):
        return run_grid(Request([*QUICK, *overrides, f"out={tmp_path}/run"]), Progress())

    return grid


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_every_worker(tmp_path, number):
    pids = tmp_path / "pids"
    hangs = workload("faulty", fault="hang", size=2, pids=pids)
    run = start("-m", *QUICK, *hangs, "batch_size=1,2,3", f"out={tmp_path}/run")
    wait_for(lambda: pids.exists() and pids.read_text().endswith("\n"))
    family = [child.pid for child in psutil.Process(run.pid).children(recursive=True)]
    run.send_signal(number)
    time.sleep(2)
    assert len(family) == 4  # the server, the worker and its two children
    assert not any(map(is_alive, family))
    output = "".join(run.communicate())
    if number != signal.SIGKILL:
        assert run.returncode == 130
        assert list(rows(tmp_path / "run").status) == ["ok", "interrupted"]
        assert "Traceback" not in output


# Each fork of this process is a coordinator that starts at once, with workers that do too.
KILLER = """
import glob, os, random, signal, sys, time
import sweep.analysis.report, sweep.search.study, sweep.launch.worker, torch._dynamo
from sweep.cli import main
from sweep.launch import fork_client, fork_server

class Forked:
    def __init__(self, command, pass_fds, **_):
        self.pid = os.fork()
        if not self.pid:
            os.setsid()
            os.closerange(3, pass_fds[0]), os.closerange(pass_fds[0] + 1, 999)
            sys.argv = ["", str(pass_fds[0])]
            fork_server.main()
            os._exit(0)
    def send_signal(self, number): os.kill(self.pid, number)
    def wait(self, _): os.waitpid(self.pid, 0)

fork_client.subprocess = type(sys)("subprocess")
fork_client.subprocess.__dict__.update(Popen=Forked, DEVNULL=None, TimeoutExpired=TimeoutError)
out, moments = sys.argv[-1].removeprefix("out="), random.Random(0)
def count(): return len(glob.glob(out + "/trials/*.json"))
for kill in range(21):
    before, pid = count(), os.fork()
    if not pid:
        os._exit(main(sys.argv[1:]))
    if kill < 20:
        deadline = time.time() + 10
        while kill % 2 and count() == before and time.time() < deadline:
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.05 if kill % 2 else 0.8))
        os.kill(pid, signal.SIGKILL)
    status = os.waitpid(pid, 0)[1]
sys.exit(os.waitstatus_to_exitcode(status))
"""


@pytest.mark.parametrize(
    "words",
    [("-m", "batch_size=range(1,15)"), ("tune", "compile=false", "global_batch_size=96")],
    ids=["grid", "study"],
)
@pytest.mark.slow
def test_twenty_kills_leave_one_finished_record_for_each_trial(tmp_path, words):
    paced = workload("paced", overhead=0.002, each=0.0001, cliff=20)
    command = [sys.executable, "-c", KILLER, *words, *QUICK, *paced, f"out={tmp_path}/run"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "damaged" not in result.stderr
    saved = records(tmp_path / "run")
    assert {record["status"] for record in saved} == {"ok"}
    counts = Counter((record["role"], record["config"]["batch_size"]) for record in saved)
    if words[0] == "-m":
        assert counts == {("grid", size): 1 for size in range(1, 15)}
    else:
        assert {n for (role, _), n in counts.items() if role == "screen"} == {1}
        assert {n for (role, _), n in counts.items() if role == "confirm"} == {3}
        assert (tmp_path / "run/best.json").exists()


def test_repeats_are_interleaved_and_a_resume_adds_only_what_is_missing(grid):
    overrides = (*workload("linear"), "batch_size=1,2")
    folder = grid(*overrides, "repeats=2")
    paths = sorted(folder.glob("trials/*.json"), key=lambda path: path.stat().st_mtime_ns)
    assert [path.stem for path in paths] == ["0000-1", "0001-1", "0000-2", "0001-2"]
    before = {path: path.read_bytes() for path in paths}
    grid(*overrides, "repeats=3")
    assert len(rows(folder)) == 6
    assert all(path.read_bytes() == content for path, content in before.items())


def test_changed_settings_code_or_machine_are_never_mixed_in(grid, tmp_path, launcher, monkeypatch):
    (tmp_path / "shape.py").write_text("WIDTH = 8")
    (tmp_path / "own.py").write_text(
        "import shape\nfrom tests.workloads import linear\nbuild = lambda: linear(shape.WIDTH)"
    )
    own = ("model=custom", f"model.factory={tmp_path}/own.py:build")
    folder = grid(*own)
    with pytest.raises(BadInput, match="seed was 0 and is 1"):
        grid(*own, "seed=1")
    with monkeypatch.context() as patch:
        patch.setitem(launcher.machine, "torch", "9.9")
        with pytest.raises(BadInput, match="the machine's torch was"):
            grid(*own)
    (tmp_path / "shape.py").write_text("WIDTH = 16")
    with pytest.raises(BadInput, match=r"shape\.py has changed"):
        grid(*own)
    assert len(records(folder)) == 1


def test_one_error_in_every_trial_stops_the_sweep_and_a_fix_starts_it_again(grid, capsys):
    folder = grid(*workload("faulty", fault="error"), "batch_size=range(1,30)")
    assert list(rows(folder).batch_size) == [1, 2, 3, 29]
    output = capsys.readouterr().err
    assert output.count("went wrong") == 2  # the traceback's source line, and its message
    assert "25 were not run" in output
    grid(*workload("linear"))
    assert list(rows(folder).status) == ["ok"]
    assert len(list(folder.glob("failed-1/*.json"))) == 4


def test_an_error_that_spares_some_trials_does_not_stop_the_sweep(grid):
    folder = grid(*workload("paced", fails_above=4), "batch_size=9,8,7,6,5,4")
    assert list(rows(folder).status) == ["error"] * 5 + ["ok"]


@pytest.mark.parametrize("cap", ["1GiB", "1KiB"])
def test_even_one_trial_gets_its_plots(grid, cap):
    folder = grid(*workload("linear"), f"memory_cap={cap}")
    assert {"throughput.png", "memory.png"} <= {path.name for path in folder.glob("plots/*")}


def test_a_torn_record_is_named_and_measured_again(grid, capsys):
    overrides = (*workload("linear"), "batch_size=1,2", "profile=true")
    folder = grid(*overrides)
    whole = (folder / "trials/0000-1.json").read_text()
    (folder / "trials/0001-1.json").write_text(whole[:200])
    grid(*overrides)
    assert unwrapped(capsys.readouterr().err).count("is damaged") == 1
    assert list(rows(folder).status) == ["ok", "ok"]
    assert (folder / "trials/0000-1.json").read_text() == whole


def test_a_folder_of_the_users_own_files_is_refused(grid, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/report.md").write_text("mine")
    with pytest.raises(BadInput, match="choose another `out`"):
        grid()
    assert (tmp_path / "run/report.md").read_text() == "mine"


def test_a_full_disk_gives_a_message_and_keeps_the_old_file(tmp_path):
    write_atomically(tmp_path / "record.json", "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"Cannot write .*record\.json"):
            write_atomically(tmp_path / "record.json", "new" * 1000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_run_that_cannot_write_says_so(tmp_path):
    assert "Cannot write /proc/run" in sweep("out=/proc/run", status=1)

    def fill_up():  # the manifest fits, and a record does not
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    output = sweep(*QUICK, *workload("linear"), f"out={tmp_path}", status=1, preexec_fn=fill_up)
    assert "Cannot write" in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_two_runs_never_share_a_folder_or_time_at_once(tmp_path):
    with holding_folder(tmp_path / "taken"):
        assert "Another run" in sweep(f"out={tmp_path}/taken", status=1)
    runs = [
        start(
            *QUICK,
            *workload("timestamped", path=tmp_path / n),
            "measure.steps=150",
            f"out={tmp_path}/{n}-run",
        )
        for n in "ab"
    ]
    outputs = ["".join(run.communicate()) for run in runs]
    first, second = sorted([float(t) for t in (tmp_path / n).read_text().split()] for n in "ab")
    assert first[-1] < second[0]
    assert any("Waiting for another" in output for output in outputs)


def test_an_import_that_spoils_forks_is_left_to_the_workers(tmp_path, monkeypatch):
    (tmp_path / "spoiler.py").write_text("import torch; torch.cuda._is_in_bad_fork = lambda: True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    launcher = LocalLauncher(["json", "spoiler"], Progress(quiet=True))
    try:
        assert launcher.probe()["torch"]
        (server,) = (p for p in psutil.Process().children() if "json" in p.cmdline())
        assert "spoiler" not in server.cmdline()
    finally:
        launcher.close()


def test_a_stored_run_of_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "run")
    expected, best = rows(folder), json.loads((folder / "best.json").read_text())
    for name in ("results.csv", "best.json"):
        (folder / name).unlink()
    sweep("report", folder)
    assert rows(folder)[expected.columns].equals(expected)
    rebuilt = json.loads((folder / "best.json").read_text())
    assert best.pop("format_version") < rebuilt["format_version"]
    assert flatten(best.pop("config")).items() <= flatten(rebuilt["config"]).items()
    assert best.items() <= rebuilt.items()
    sweep(folder / "best.yaml", "--cfg", "job")

    record = json.loads((folder / "trials/0000-1.json").read_text())
    record["config"]["optimizer"]["_target_"] = "os.abort"
    record["config"]["out"] = "${oc.env:NO_SUCH_VARIABLE}"
    (folder / "trials/0000-1.json").write_text(json.dumps(record))
    sweep("report", folder)  # nothing in it is run or resolved
    (folder / "trials/0000-1.json").write_text(json.dumps(record | {"format_version": 99}))
    assert "format version 99" in sweep("report", folder, status=2)
