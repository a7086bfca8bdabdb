"""The import rules that keep input errors quick and trials apart from the coordinator."""

import ast
import re

import pytest

from tests.command_line import ROOT

VOCABULARY = {"base", "records", "catalog", "config", "job"}
WITH_TORCH = (
    "sweep/script/",
    "sweep/loop/",
    "sweep/trial/",
    "sweep/speed/",
    "sweep/commands/apply",
)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def importers(*packages):
    return {
        str(path.relative_to(ROOT))
        for path in (*ROOT.glob("sweep/**/*.py"), *ROOT.glob("analysis/**/*.py"))
        if any(
            f"{name}.".startswith(f"{package}.") for name in imports(path) for package in packages
        )
    }


@pytest.mark.parametrize(
    ("packages", "allowed"),
    [
        (("torch",), WITH_TORCH),
        (("sweep.launch.worker",), ("sweep/launch/fork_server",)),
        (
            ("sweep.loop", "sweep.speed"),
            (*WITH_TORCH, "sweep/launch/worker", "sweep/__init"),
        ),
        (("optuna",), ("sweep/search/",)),
        (
            ("hydra", "omegaconf"),
            (
                "sweep/config/",
                "sweep/records/defaults.py",
                "sweep/speed/update/optimizer.py",
                "sweep/loop/models/custom.py",
                "sweep/api.py",
            ),
        ),
    ],
)
def test_a_library_stays_in_its_folders(packages, allowed):
    assert importers(*packages)
    assert [path for path in importers(*packages) if not path.startswith(allowed)] == []


def test_analysis_knows_only_the_shared_vocabulary():
    paths = ROOT.glob("analysis/**/*.py")
    ours = {name for path in paths for name in imports(path) if name.startswith("sweep.")}
    assert {name.split(".")[1] for name in ours} <= VOCABULARY


def test_only_the_job_asks_whether_it_is_a_script():
    may_ask = ("sweep/job/", "sweep/config/", "sweep/script/")
    asking = re.compile(r"\b(spec|request|facts)\.script\b|\"script\" (not )?in\b")
    paths = (*ROOT.glob("sweep/**/*.py"), *ROOT.glob("analysis/**/*.py"))
    names = (str(path.relative_to(ROOT)) for path in paths if asking.search(path.read_text()))
    assert [name for name in names if not name.startswith(may_ask)] == []
