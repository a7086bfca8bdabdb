"""Three ways to run the product: its command, a real worker, and the step in this process."""

import contextlib
import gc
import importlib.util
import io
import itertools
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from sweep import cli
from sweep.config.request import Request
from sweep.launch.launcher import modules_to_preload
from sweep.launch.local import LocalLauncher
from sweep.launch.progress import Progress
from sweep.loop.assembly import assemble
from sweep.runs.coordinator import Attempt, Coordinator
from sweep.trial.channel import Channel
from sweep.trial.order import WorkOrder
from tests.architectures import reset_torch
from tests.command_line import BRIEF, QUICK, ROOT, unwrapped

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    gc.freeze()  # or each collection would go through all that the test files have imported
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("images") and not importlib.util.find_spec("timm"):
            item.add_marker(pytest.mark.skip(reason="needs timm"))


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No network, and no locks or data caches in common with the user's real runs."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(
        STEPSWEEP_LOCK_DIR=str(home / "locks"), XDG_CACHE_HOME=str(home), HF_HUB_OFFLINE="1"
    )
    # Each process that compiles would first spend seconds on trying the CPU's vector instructions.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    if "PYTEST_XDIST_WORKER" in os.environ:  # thread pools that share cores spin for each other
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    os.chdir(ROOT)


def trial_of(*overrides):
    request = Request([*QUICK, *overrides])
    return request.trial(request.first)


@pytest.fixture(scope="session")
def launcher(_own_environment):
    preload = modules_to_preload([trial_of("model=llama-50m").spec], may_compile=True)
    with contextlib.closing(LocalLauncher(preload, Progress(quiet=True))) as shared:
        shared.probe()
        yield shared


@pytest.fixture
def shared_launcher(launcher, monkeypatch):
    """Whole runs in this process, without waiting for torch to be imported again."""
    monkeypatch.setattr("sweep.runs.coordinator.choose_launcher", lambda *_, **__: launcher)
    monkeypatch.setattr(launcher, "close", lambda: None)
    monkeypatch.setattr(launcher, "hold", lambda devices: None)


@pytest.fixture
def undrawn_plots(monkeypatch):
    """Plots are made but not drawn, which takes two seconds a run. test_report.py draws them."""
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write(b"<svg/>")
    )


@pytest.fixture
def command(undrawn_plots, shared_launcher, capsys, monkeypatch):
    """The command line in this process: check its exit status, and give all that it printed."""
    monkeypatch.setattr(cli, "_treat_signals_as_ctrl_c", lambda: None)

    def command(*words, status=0):
        capsys.readouterr()
        code = cli.main([str(word) for word in words])
        printed = capsys.readouterr()
        assert code == status, printed.err + printed.out
        return unwrapped(printed.err + printed.out, words)

    return command


@pytest.fixture
def measure(launcher, tmp_path):
    """Run one trial in a real worker, and give its record."""
    run = Coordinator(tmp_path, launcher, {}, Progress(quiet=True))
    numbers = itertools.count()

    def measure(*overrides, role="grid", folder: Path | None = None):
        own = Coordinator(folder, launcher, {}, Progress(quiet=True)) if folder else run
        attempt = Attempt(number=next(numbers), trial=trial_of(*overrides), role=role)
        if folder:
            folder.mkdir(exist_ok=True)
        (record,) = own.measure([attempt])
        return record

    return measure


@pytest.fixture
def measure_script(launcher, tmp_path):
    """Run one trial of a command, and give its record. The calls of a test share one run."""
    run = Coordinator(tmp_path / "run", launcher, {}, Progress(quiet=True))
    run.folder.mkdir()
    numbers = itertools.count()

    def measure_script(command, *overrides):
        request = Request([*BRIEF, *overrides], script_command=command)
        attempt = Attempt(number=next(numbers), trial=request.trial(request.first), role="grid")
        (record,) = run.measure([attempt])
        return record

    return measure_script


@pytest.fixture
def build():
    """Assemble the training step in this process, to look at its gradients."""

    def build(*overrides):
        trial = trial_of(*overrides)
        device = "cuda:0" if trial.spec.device == "cuda" else "cpu"
        job = WorkOrder(kind="trial", configs=(trial.config,), device=device)
        return assemble(job, Channel(io.StringIO()))

    yield build
    reset_torch()
