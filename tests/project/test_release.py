"""What the released versions offered, and the folders that they wrote, still work.

Additions are allowed; removals and changed defaults are not. Only public names, the command line
and files are used here. See stored/README.md.
"""

import dataclasses
import inspect
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

import sweep as package
from tests.command_line import ROOT, records, rows, sweep

STORED = ROOT / "tests/stored"
RELEASED = json.loads((ROOT / "tests/released_interface.json").read_text())
GRID, STUDY, MUON = "format-1-grid", "format-1-stopped-study", "format-1-muon"
FSDP = "format-1-fsdp"
FINISHED, SCRIPT, ADAMW = "format-2-study", "format-2-script", "format-2-train"
TUNED_SCRIPT, CHECKED_SCRIPT = "format-2-script-study", "format-3-script-study"


def read(path):
    return json.loads(path.read_text())


def copy_of(name, parent):
    return shutil.copytree(STORED / name, parent / name)


def command_of(name, out):
    """The words of the command that made a stored run, with another `out`."""
    words = shlex.split(read(STORED / name / "run.json")["command"].partition("-m sweep ")[2])
    return [*(word for word in words if not word.startswith("out=")), f"out={out}"]


def record_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("trials/*[0-9].json")}


def losses(path):
    return {line["step"]: line["loss"] for line in map(json.loads, path.read_text().splitlines())}


def dotted(config, prefix=""):
    flat = {}
    for key, value in config.items():
        is_branch = isinstance(value, dict) and value
        flat |= dotted(value, f"{prefix}{key}.") if is_branch else {f"{prefix}{key}": value}
    return flat


def settings(*words):
    return dotted(yaml.safe_load(sweep(*words, "--cfg", "job")))


def flags(command):
    text = sweep(*command.split()[1:], "--help")
    entries = re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE)
    return [flag for entry in entries for flag in re.findall(r"(?<!\S)-[-\w]+", entry)]


def parameters(name):
    """Of a public function, class or method, without annotations."""
    target = package
    for part in name.split("."):
        target = getattr(target, part)
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": each.default})
        for each in inspect.signature(target).parameters.values()
    ]


def as_json(values, keys):
    """As text, in which false is not 0."""
    return {key: json.dumps(values[key]) for key in keys if key in values}


def assert_holds(table, expected):
    pd.testing.assert_frame_equal(table[expected.columns], expected, check_dtype=False, rtol=1e-9)


@pytest.fixture(scope="module")
def todays_grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("today") / "grid"
    sweep(*command_of(GRID, folder))
    return folder


@pytest.fixture(scope="module")
def resume(todays_grid, tmp_path_factory):
    """Run a stored run's own command again, on a copy that claims to be from this machine."""
    machine = read(todays_grid / "run.json")["machine"]

    def resume(name, *overrides):
        folder = copy_of(name, tmp_path_factory.mktemp("resumed"))
        manifest = read(folder / "run.json")
        # Only the keys that it has: a key added since must not keep an old run from going on.
        manifest["machine"] = {key: machine[key] for key in manifest["machine"]}
        (folder / "run.json").write_text(json.dumps(manifest))
        replaced = tuple(override.partition("=")[0] + "=" for override in overrides)
        sweep(*(w for w in command_of(name, folder) if not w.startswith(replaced)), *overrides)
        return folder

    return resume


@pytest.fixture(scope="module")
def resumed_study(resume):
    return resume(STUDY)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags(command):
    assert set(RELEASED["commands"][command]) <= set(flags(command))


def test_every_setting_keeps_its_default():
    released = RELEASED["defaults"]
    assert as_json(settings(), released) == as_json(released, released)


@pytest.mark.parametrize("group", RELEASED["groups"])
def test_a_group_keeps_its_options_and_their_values(group):
    for option, released in RELEASED["groups"][group].items():
        today = settings(f"{group}={option}", "--package", group)
        assert as_json(today, released) == as_json(released, released), option


def test_results_keep_their_columns_in_order(todays_grid):
    released = RELEASED["columns"]
    assert [name for name in rows(todays_grid).columns if name in released] == released


def test_a_winner_keeps_its_keys(resumed_study):
    assert set(RELEASED["best_keys"]) <= set(read(resumed_study / "best.json"))


def test_a_record_of_each_status_still_opens(tmp_path):
    folder = copy_of(GRID, tmp_path)
    record = records(folder)[0]
    for number, status in enumerate(RELEASED["statuses"], start=10):
        changed = record | {"trial": number, "status": status}
        (folder / f"trials/{number:04d}-1.json").write_text(json.dumps(changed))
    assert list(package.load(folder).query("trial >= 10").status) == RELEASED["statuses"]


def test_the_public_names_remain():
    assert set(RELEASED["names"]) <= set(package.__all__)
    assert all(callable(getattr(package, name)) for name in RELEASED["names"])


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_call_written_for_the_release_means_the_same(name):
    released, today = RELEASED["signatures"][name], parameters(name)
    assert [each for each in released if each not in today] == []
    added = [each for each in today if each not in released]
    assert all("default" in each or each["kind"].startswith("VAR_") for each in added)
    by_position = [each for each in released if "POSITIONAL" in each["kind"]]
    assert today[: len(by_position)] == by_position


def test_a_result_keeps_its_attributes():
    today = {*dir(package.Result), *(field.name for field in dataclasses.fields(package.Result))}
    assert set(RELEASED["attributes"]["Result"]) <= today


def test_a_released_config_gives_a_setup_with_all_its_attributes():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    setup = package.apply(STORED / MUON / "config.yaml", model)
    assert isinstance(setup, package.Setup)
    assert set(RELEASED["attributes"]["Setup"]) <= set(dir(setup))


def test_a_released_config_still_gets_muon():
    setup = package.apply(STORED / MUON / "config.yaml", torch.nn.Linear(4, 4))
    assert type(setup.optimizer).__name__ == "MuonWithAdamW"


@pytest.mark.parametrize(
    "name", ["format-1", GRID, STUDY, MUON, FINISHED, SCRIPT, ADAMW, TUNED_SCRIPT, CHECKED_SCRIPT]
)
def test_a_stored_run_opens_whole(name, tmp_path):
    folder, expected = copy_of(name, tmp_path), rows(STORED / name)
    (folder / "results.csv").unlink()
    assert "damaged" not in sweep("report", folder)
    assert (folder / "report.html").is_file()
    assert_holds(rows(folder), expected)

    table = package.load(folder)
    assert list(table.status) == [record["status"] for record in records(STORED / name)]
    figures = expected.select_dtypes("number").dropna(axis="columns", how="all").astype(float)
    assert_holds(table[figures.columns].astype(float), figures)
    assert record_files(folder) == record_files(STORED / name)


def test_a_stored_study_keeps_its_winner(tmp_path):
    folder = copy_of(FINISHED, tmp_path)
    (folder / "best.json").unlink()
    sweep("report", folder)
    stored, rebuilt = (dotted(read(each / "best.json")) for each in (STORED / FINISHED, folder))
    del stored["format_version"]
    assert as_json(rebuilt, stored) == as_json(stored, stored)


def test_a_stored_answer_for_a_script_is_checked_and_then_trains(tmp_path):
    folder, path = copy_of(TUNED_SCRIPT, tmp_path), f"{Path(sys.executable).parent}:{os.defpath}"
    shutil.copy(ROOT / "examples/train.py", tmp_path)
    output = sweep("train", folder / "best.yaml", cwd=tmp_path, env=os.environ | {"PATH": path})
    assert "They train as the untouched script does." in output
    assert "Trained: 6,144 steps" in output


def test_a_stored_grid_measures_only_what_it_lacks(resume):
    folder = resume(GRID)
    before, after = record_files(STORED / GRID), record_files(folder)
    assert before.items() <= after.items()
    assert after.keys() - before.keys() == {"0002-1.json"}
    assert rows(folder)[["batch_size", "fused_loss", "status"]].to_numpy().tolist() == [
        [size, fused, "ok"] for size in (2, 4) for fused in ("false", "true")
    ]


def test_a_stopped_study_reaches_a_winner_without_screening_a_point_again(resumed_study):
    def point(record):
        keys = ("batch_size", "fused_loss", "activation_checkpointing", "attention", "allocator")
        return [record["config"][key] for key in keys]

    before = record_files(STORED / STUDY)
    assert before.items() <= record_files(resumed_study).items()
    finished = [point(record) for record in records(STORED / STUDY) if record["status"] == "ok"]
    paths = [path for path in resumed_study.glob("trials/*[0-9].json") if path.name not in before]
    added = [read(path) for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns)]
    assert [r["varied"] for r in added if r["role"] == "screen" and point(r) in finished] == []
    # The baseline is repeated only beside the finalists, and as the trial that it was.
    assert added[0]["role"] != "baseline"
    assert {record["trial"] for record in added if record["role"] == "baseline"} <= {0}
    best = read(resumed_study / "best.json")
    assert (best["status"], best["global_batch_size"]) == ("ok", 8)
    assert best["confirmations"] >= 2


@pytest.mark.parametrize("name", [MUON, FSDP, ADAMW])
def test_a_checkpoint_goes_on_with_the_losses_of_the_release(resume, name):
    folder = resume(name, "train.steps=10")
    # Starting over would give the same losses, but not the same timings in these lines.
    stored = (STORED / name / "metrics.jsonl").read_text()
    assert (folder / "metrics.jsonl").read_text().startswith(stored)
    # Other CPU kernels move a loss by about 1e-5, and a lost momentum by 4e-3.
    expected = losses(STORED / name / "expected-metrics.jsonl")
    assert losses(folder / "metrics.jsonl") == pytest.approx(expected, abs=5e-4)


def test_compare_pairs_a_stored_grid_with_the_same_grid_today(todays_grid, tmp_path):
    # The machines differ, so no slowdown counts as a regression.
    output = sweep("compare", copy_of(GRID, tmp_path), todays_grid, "--threshold", "1000%")
    assert "Only in OLD" not in output
    assert "Only in NEW, and so not compared: 1 of its 4" in output  # the trial that it lacks


def test_a_run_whose_data_is_now_read_otherwise_reports_and_says_that_it_cannot_go_on(tmp_path):
    folder = copy_of("format-1-lora", tmp_path)
    shutil.copy(folder / "data.jsonl", tmp_path)
    assert "This run cannot go on" in sweep("report", folder)
    assert_holds(rows(folder), rows(STORED / "format-1-lora"))
    before = {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}
    output = sweep(*command_of("format-1-lora", folder), "train.steps=7", cwd=tmp_path, status=2)
    assert "the reading of data has changed" in output
    assert {path: path.read_bytes() for path in before} == before
