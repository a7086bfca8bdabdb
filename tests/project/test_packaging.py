"""stepsweep as users install it, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.command_line import BRIEF, ROOT, rows, script, sweep

PACKED = ("sweep", "conf", "analysis", "pyproject.toml", "README.md")


@pytest.fixture
def home(tmp_path):
    """The user's folder has modules of the same names as ours."""
    (tmp_path / "home/conf").mkdir(parents=True)
    for name in ("analysis.py", "conf/__init__.py", "conf/config.yaml"):
        (tmp_path / "home" / name).write_text("raise SystemExit('the user\\'s own')")
    return tmp_path / "home"


def installed(source, site):
    """The environment in which Python finds this installation first."""
    offline = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")
    pip = [sys.executable, "-m", "pip", "install", *offline, f"--target={site}", source]
    subprocess.run(pip, check=True)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"sweep", "stepsweep", "bin"}
    return os.environ | {"PYTHONPATH": str(site)}


def wheel_in(folder):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder / "dist"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    return next(folder.glob("dist/*.whl"))


def test_a_grid_runs_from_a_wheel(tmp_path, home):
    environment = installed(wheel_in(tmp_path), tmp_path / "site")
    grid = ("-m", *BRIEF, "batch_size=4,8,16", "optimizer=adamw,sgd")
    output = sweep(*grid, cwd=home, env=environment)
    (folder,) = home.glob("outputs/*")
    table = rows(folder)
    assert list(table.status) == ["ok"] * 6
    assert (list(table.batch_size[:2]), list(table.optimizer[:2])) == ([4, 4], ["adamw", "sgd"])
    assert "x the throughput of the slowest" in output
    assert f"Report: outputs/{folder.name}/report.html" in output
    assert {"throughput", "memory", "heat_map"} <= {path.stem for path in folder.glob("plots/*")}


@pytest.mark.slow
def test_a_script_is_tuned_by_an_installation_from_a_git_url(tmp_path, home):
    """pip builds a wheel of the clone, and installs that."""
    (repository := tmp_path / "repository").mkdir()
    for name in PACKED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, repository / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        subprocess.run(["git", *words], cwd=repository, check=True, capture_output=True)
    environment = installed(f"git+{repository.as_uri()}", tmp_path / "site")
    study = ("tune", *BRIEF, "tune.max_trials=1", "tune.repeats=1", "out=run")
    sweep(*study, "--", *script("language"), cwd=home, env=environment)
    assert json.loads((home / "run/best.json").read_text())["status"] == "ok"
