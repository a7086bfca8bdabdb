"""Our settings never end a run that the untouched script would finish."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from tests.command_line import BRIEF, records, script, start, sweep, wait_for


def results(output):
    return {name: float(value) for name, value in re.findall(r"result (\w+) (\S+)", output)}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("images", "channels_last=true optimizer.fused=true"),
        ("images", "channels_last=true compile=true"),
        ("language", "fused_loss=true activation_checkpointing=true attention=flash"),
    ],
)
def test_what_a_script_does_late_gives_the_untouched_results(tmp_path, kind, settings):
    plain = subprocess.run(script("late", kind), capture_output=True, text=True, check=True)
    output = sweep("train", *settings.split(), "--", *script("late", kind), cwd=tmp_path)
    assert len(expected := results(plain.stdout)) > 3
    assert results(output) == pytest.approx(expected, abs=3e-4)


def test_a_later_model_gets_the_settings_only_if_it_is_like_the_first(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
from torch import nn
def fit(name, optimizer, loss):
    for _ in range(99):
        optimizer.zero_grad(), loss().backward(), optimizer.step(loss if name == "scale" else None)
    print(name, "is fused:", bool(optimizer.param_groups[0].get("fused")))
for fold in ("first", "second"):
    model, x = nn.Conv2d(2, 2, 1), torch.ones(4, 2, 3, 3)
    fit(fold, torch.optim.SGD(model.parameters()), lambda: model(x).mean())
fit("again", torch.optim.Adam(model.parameters()), lambda: model(x).mean())
probe, scale = nn.Linear(3, 1), nn.Parameter(torch.ones(1))
fit("probe", torch.optim.SGD(probe.parameters()), lambda: probe(x).mean())
fit("probe again", torch.optim.SGD(probe.parameters()), lambda: probe(x).mean())
fit("scale", torch.optim.LBFGS([scale]), lambda: scale.square().sum())
""")
    settings = ("channels_last=true", "optimizer.fused=true", "out=run")
    output = sweep("train", *settings, "--", sys.executable, "train.py", cwd=tmp_path)
    assert re.findall(r"is fused: (\w+)", output) == ["True"] * 3 + ["False"] * 3
    assert "is left as it is" in output
    (record,) = records(tmp_path / "run")
    assert record["training"]["seconds"]["steps with another model"] > 0


def test_a_later_process_gets_the_settings_only_for_a_like_model(tmp_path):
    (tmp_path / "train.py").write_text("""
import sys, torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, int(sys.argv[1]))).parameters())
for step in range(9):
    model(torch.ones(2, 2)).sum().backward()
    optimizer.step()
print("is fused:", bool(optimizer.param_groups[0]["fused"]))
""")
    stages = f"for size in 1 1 2; do {sys.executable} train.py $size; done"
    output = sweep("train", "optimizer.fused=true", "--", "sh", "-ec", stages, cwd=tmp_path)
    assert re.findall(r"is fused: (\w+)", output) == ["True", "True", "False"]
    assert "is left as it is" in output and "Trained: 9 steps" in output


def test_our_profiler_is_silent_under_a_scripts_own_log_level(tmp_path):
    (tmp_path / "train.py").write_text("""
import os, torch
os.environ["KINETO_LOG_LEVEL"] = "5"
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2)).parameters())
for step in range(20):
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
print("level", os.environ["KINETO_LOG_LEVEL"])
""")
    output = sweep("train", "device=cpu", "--", sys.executable, "train.py", cwd=tmp_path)
    assert "level 5" in output and "profiler_start" not in output


def test_a_run_outlives_a_full_scratch_disk(tmp_path):
    (tmp_path / "train.py").write_text("""
import resource, time, torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters())
room = resource.getrlimit(resource.RLIMIT_FSIZE)
for step in range(20):
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, room[1]) if 5 < step < 15 else room)
    time.sleep(1.1 * (step == 8))
    model(torch.ones(2, 2)).sum().backward()
    optimizer.step()
""")
    assert "Trained: 20 steps" in sweep("train", "--", sys.executable, "train.py", cwd=tmp_path)


def test_a_failed_run_names_its_settings_and_the_way_without_them(tmp_path):
    (tmp_path / "train.py").write_text("raise KeyError")
    words = ("channels_last=true", "batch_size=4", "--", sys.executable, "train.py", "{batch_size}")
    output = sweep("train", *words, cwd=tmp_path, status=1)
    assert "These settings were in place: channels_last=true." in output
    assert "channels_last=script" in output
    assert f"{sys.executable} train.py 4" in output


def test_best_yaml_alone_is_enough_and_begins_with_the_changes(tmp_path):
    words = script("language", "--steps", 300)
    settings = ("tune.repeats=1", "compile=false", "activation_checkpointing=true,false")
    sweep("tune", *BRIEF, *settings, "tune.max_trials=2", f"out={tmp_path}/run", "--", *words)
    text = (tmp_path / "run/best.yaml").read_text()
    promised = json.loads((tmp_path / "run/best.json").read_text())["tokens_per_second"]
    assert yaml.safe_load(text)["promise"]["tokens_per_second"] == promised
    assert "activation_checkpointing" in yaml.safe_load(text.partition("\n\n")[0])
    shutil.rmtree(tmp_path / "run")
    (moved := tmp_path / "answer.yaml").write_text(text)
    output = sweep("train", moved, f"out={tmp_path}/real")
    assert f"against the promised {promised:,.0f}" in output
    assert "The promise was made" not in output

    moved.write_text(text.replace("memory_cap: null", "memory_cap: 1GiB"))
    output = sweep("train", moved, f"out={tmp_path}/other")
    assert "The promise was made with other settings in" in output


def test_a_script_goes_on_in_legs_with_other_flags(tmp_path):
    out, first = f"out={tmp_path}", script("language", "--steps", 10**9)
    with start("train", out, "--", *first, start_new_session=True) as killed:
        wait_for(lambda: any(each["blocks"] for each in records(tmp_path)))
        os.killpg(killed.pid, signal.SIGKILL)
    (leg,) = records(tmp_path)
    output = sweep("train", out, "--", *script("language", "--steps", 20, "--bs", 2))
    assert [each["status"] for each in records(tmp_path)] == ["interrupted", "ok"]
    assert f"{leg['training']['steps'] + 20:,} steps of language.py, in 2 legs" in output
    assert not list(tmp_path.glob("failed-*"))
    report = (tmp_path / "report.md").read_text().replace("\\", "")
    assert "--steps 1000000000" in report
    assert "--steps 20" in report
