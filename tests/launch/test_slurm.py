"""Sweeps, studies and training as cluster jobs. `.ci/with-slurm pytest` provides a Slurm."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.command_line import (
    BRIEF,
    QUICK,
    is_alive,
    records,
    rows,
    script,
    start,
    sweep,
    wait_for,
    workload,
)

pytest.importorskip("hydra_plugins.hydra_submitit_launcher")

GATED = """
import pathlib, time, torch
from tests.workloads import linear

def build():
    base = linear()

    def loss(model, batch):
        here = pathlib.Path(__file__).parent
        while torch.is_grad_enabled() and len(batch[0]) > 1 and not (here / "open").exists():
            (here / "reached").touch()
            time.sleep(0.05)
        return base.loss(model, batch)

    return type(base)(model=base.model, batch=base.batch, loss=loss)
"""


class Slurm:
    """One test's jobs, told from all others by their name."""

    def __init__(self):
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.words = (*QUICK, "hydra/launcher=submitit_slurm", f"hydra.launcher.name={self.name}")

    def jobs(self):
        command = ["squeue", "--noheader", "--format=%i", f"--name={self.name}"]
        return subprocess.check_output(command, text=True).split()

    def cancel(self, *options):
        subprocess.run(["scancel", *options, *self.jobs()], check=True)


@pytest.fixture(scope="session")
def _slurm_answers():
    # Without a config file, sinfo would search the network for a controller.
    configured = Path(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf")).exists()
    if configured and shutil.which("sinfo"):
        with contextlib.suppress(subprocess.SubprocessError):
            subprocess.run(["sinfo"], capture_output=True, timeout=30, check=True)
            return
    pytest.skip("needs Slurm; see .ci/with-slurm")


@pytest.fixture
def slurm(_slurm_answers):
    own = Slurm()
    yield own
    if own.jobs():
        own.cancel()


@pytest.fixture
def gated(tmp_path):
    """A workload that touches `reached` and waits for `open`, unless its batch size is 1."""
    (tmp_path / "gated.py").write_text(GATED)
    yield ("model=custom", f"model.factory={tmp_path}/gated.py:build")
    (tmp_path / "open").touch()


@contextlib.contextmanager
def running(*words):
    with start(*words) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status):
    output = "".join(process.communicate())
    assert process.returncode == status, output
    return output


def submitted(out):
    return sorted(path.name for path in (out / "cluster").iterdir() if path.name.isdigit())


def test_a_grid_gives_six_rows_and_one_report(slurm, tmp_path):
    grid = ("batch_size=4,8,16", "fused_loss=true,false")
    leave_room = "hydra.launcher.array_parallelism=2"  # for tests that run beside this one
    sweep("-m", *grid, *slurm.words, leave_room, "seq_len=16", f"out={tmp_path}")
    table = rows(tmp_path)
    assert list(table.status) == ["ok"] * 6
    assert len(table.groupby(["batch_size", "fused_loss"])) == 6
    assert len(submitted(tmp_path)) == 6
    assert list(tmp_path.rglob("report.html")) == [tmp_path / "report.html"]


@pytest.mark.slow
def test_a_study_is_one_job_and_names_a_winner(slurm, tmp_path):
    fixed = ("compile=false", "global_batch_size=8", "tune.max_trials=3", "tune.finalists=1")
    sweep("tune", *slurm.words, *workload("linear"), *fixed, f"out={tmp_path}")
    assert json.loads((tmp_path / "best.json").read_text())["samples_per_second"] > 0
    assert "confirm" in set(rows(tmp_path).role)
    assert len(submitted(tmp_path)) == 1


@pytest.mark.slow
def test_two_tasks_give_the_first_loss_of_one_process(slurm, measure, tmp_path):
    batch, out = ("seq_len=16", "batch_size=4", "global_batch_size=8"), tmp_path / "run"
    sweep(*slurm.words, *batch, "parallel=ddp", "hydra.launcher.tasks_per_node=2", f"out={out}")
    (row,) = rows(out).itertuples()
    assert row.first_loss == pytest.approx(measure(*batch).first_loss, rel=1e-5)
    assert len(list(out.glob("cluster/*/*_log.out"))) == 2


@pytest.mark.slow
def test_a_cancelled_job_leaves_a_row_and_the_same_command_resumes(slurm, gated, tmp_path):
    out = tmp_path / "run"
    in_turn = "hydra.launcher.array_parallelism=1"
    words = ("-m", "batch_size=1,2", *slurm.words, *gated, in_turn, f"out={out}")
    with running(*words) as process:
        wait_for((tmp_path / "reached").exists)
        slurm.cancel()
        finish(process, 0)
    assert [record["status"] for record in records(out)] == ["ok", "interrupted"]
    assert "cancelled" in rows(out).set_index("status").message["interrupted"]
    (tmp_path / "open").touch()
    sweep(*words)
    assert [record["status"] for record in records(out)] == ["ok", "interrupted", "ok"]


@pytest.mark.slow
def test_ctrl_c_cancels_running_and_waiting_jobs(slurm, gated, tmp_path):
    out = tmp_path / "run"
    one_at_a_time = "+hydra.launcher.additional_parameters.dependency=singleton"
    words = ("-m", "batch_size=2,4", *slurm.words, *gated, one_at_a_time, f"out={out}")
    with running(*words) as process:
        wait_for(lambda: (tmp_path / "reached").exists() and len(slurm.jobs()) == 2)
        process.send_signal(signal.SIGINT)
        finish(process, 130)
    assert slurm.jobs() == []
    assert list(rows(out).status) == ["interrupted"] * 2


@pytest.mark.slow
def test_training_saves_a_checkpoint_when_its_time_is_nearly_up(slurm, tmp_path):
    endless = ("train.steps=100000000", "train.checkpoint_every=100000000")
    metrics = tmp_path / "metrics.jsonl"
    with running("train", *slurm.words, *workload("paced"), *endless, f"out={tmp_path}") as process:
        wait_for(lambda: metrics.exists() and metrics.stat().st_size)
        # Slurm looks at time limits only twice a minute, so send the warning in its place.
        (script,) = tmp_path.glob("cluster/*/*_submission.sh")
        assert "--signal=TERM@120" in script.read_text()
        slurm.cancel("--signal=TERM")
        finish(process, 130)
    assert list(rows(tmp_path).status) == ["interrupted"]
    assert "timeout_min" in rows(tmp_path).message[0]
    assert any((tmp_path / "checkpoints").iterdir())


@pytest.mark.slow
def test_a_job_left_by_a_killed_run_is_adopted_only_for_the_same_settings(gated, tmp_path):
    out = tmp_path / "run"
    words = (*QUICK, "hydra/launcher=submitit_local", *gated, f"out={out}")
    with running(*words, "batch_size=2"):
        wait_for((tmp_path / "reached").exists)
    (left,) = submitted(out)
    (tmp_path / "open").touch()
    wait_for(lambda: not is_alive(int(left)))  # a local job's id is that of its process
    shutil.copytree(out, tmp_path / "as-left")

    sweep(*words, "batch_size=4")
    (record,) = records(out)
    assert (record["status"], record["config"]["batch_size"]) == ("ok", 4)
    assert len(submitted(out)) == 2
    other_loss = rows(out).first_loss[0]

    shutil.rmtree(out)
    (tmp_path / "as-left").rename(out)
    sweep(*words, "batch_size=2")
    assert submitted(out) == [left]
    assert list(rows(out).status) == ["ok"]
    assert rows(out).first_loss[0] != other_loss


def test_a_shell_in_an_allocation_is_no_rank_but_its_own_tasks_are(slurm, tmp_path):
    (tmp_path / "size.py").write_text(
        "from sweep.launch.cluster.torchrun import membership\n"
        "print(getattr(membership(), 'size', 0))"
    )
    size = f"{sys.executable} {tmp_path}/size.py"
    terminal, own = os.openpty()
    typed = f"{size} > {tmp_path}/shell; srun --overlap {size} > {tmp_path}/tasks; exit\n"
    os.write(terminal, typed.encode())
    shell = ["srun", f"--job-name={slurm.name}", "--ntasks=2", "--pty", "sh"]
    subprocess.run(shell, stdin=own, stdout=own, check=True, timeout=200)
    assert [(tmp_path / name).read_text().split() for name in ("shell", "tasks")] == [
        ["0"],
        ["2", "2"],
    ]


TUNE_A_SCRIPT = ("tune", *BRIEF, "compile=false", "tune.max_trials=2", "tune.repeats=1")


def test_a_script_is_tuned_and_trained_through_the_launcher(slurm, tmp_path):
    launcher, command = slurm.words[len(QUICK) :], script("language", "--steps", 300)
    sweep(*TUNE_A_SCRIPT, *launcher, "out=run", "--", *command, cwd=tmp_path)
    output = sweep("train", "run/best.yaml", *launcher, "out=real", cwd=tmp_path)
    assert "Trained: 300 steps" in output
    assert "against the promised" in output
    assert [len(submitted(tmp_path / name)) for name in ("run", "real")] == [1, 1]
    assert "trained" in "".join(each.read_text() for each in tmp_path.glob("real/cluster/*/*.out"))
    several = ("hydra.launcher.tasks_per_node=2", "--", *command)
    assert "one task on one node" in sweep(*launcher, *several, cwd=tmp_path, status=2)


def test_a_script_is_tuned_and_trained_inside_sbatch(slurm, tmp_path):
    ours = [sys.executable, "-m", "sweep"]
    tune = [*ours, *TUNE_A_SCRIPT, "out=run", "--", *script("language", "--steps", 300)]
    lines = f"{shlex.join(tune)} && {shlex.join([*ours, 'train', 'run/best.yaml', 'out=real'])}"
    options = (f"--job-name={slurm.name}", "--output=log", f"--wrap={lines}")
    subprocess.run(["sbatch", *options], cwd=tmp_path, check=True)
    wait_for(lambda: not slurm.jobs(), seconds=400)
    assert "against the promised" in (tmp_path / "log").read_text()
