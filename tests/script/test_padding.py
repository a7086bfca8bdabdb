"""Scripts that fine-tune on padded batches end at the same weights without the padding."""

import json
import subprocess
import sys

import pytest
import torch
import yaml

from tests.command_line import BRIEF, records, script, sweep

pytest.importorskip("trl")


def trained(folder, words, *settings):
    folder.mkdir()
    if settings:
        output = sweep("train", *settings, "--", *words, cwd=folder)
        assert "is now off" not in output
    else:
        subprocess.run(words, cwd=folder, check=True, capture_output=True)
    return {path.stem: torch.load(path) for path in folder.glob("*.pt")}


def test_every_kind_of_fine_tuning_ends_at_the_untouched_weights(tmp_path):
    """`train` refuses a setting that does nothing to one of the script's models."""
    expected = trained(tmp_path / "plain", script("chats", "."))
    assert len(expected) == 8
    for way in ("none", "sorted"):
        found = trained(tmp_path / way, script("chats", "."), f"padding={way}")
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-6)


def test_two_ranks_may_call_the_model_unequally_often(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    words = [*launcher, *script("chats", ".", "loop")[1:]]
    found = trained(tmp_path / "sorted", words, "padding=sorted")
    assert found
    torch.testing.assert_close(found, trained(tmp_path / "plain", words), rtol=1e-4, atol=2e-6)


def test_a_study_finds_it_unasked_and_train_keeps_to_the_tokens_that_it_saw(tmp_path):
    held = ("compile=false", "batch_size=8", "activation_checkpointing=false", "data.workers=0")
    brief = (*BRIEF, "tune.repeats=1", "tune.finalists=1", "tune.max_trials=3", "out=run")
    command = script("with_trainer", "--uneven", "--steps", 60)
    sweep("tune", *brief, *held, "fused_loss=true", "memory_cap=1GiB", "--", *command, cwd=tmp_path)
    measured = {each["config"]["padding"]: each for each in records(tmp_path / "run")}
    assert measured["none"]["status"] == "ok"
    assert measured["none"]["memory"]["peak_bytes"] < measured["script"]["memory"]["peak_bytes"]
    best = json.loads((tmp_path / "run/best.json").read_text())
    checked = yaml.safe_load((tmp_path / "run/best.yaml").read_text())["script"]["checked"]
    limits = {way: each["facts"]["script"]["token_limit"] for way, each in measured.items()}
    assert checked["token_limit"] == limits[best["config"]["padding"]]
    assert 2 * 300 < limits["none"] < 8 * 300


@pytest.mark.slow
def test_a_winner_far_ahead_is_confirmed_on_more_steps_than_the_baseline(command, tmp_path):
    (tmp_path / "train.py").write_text("""
import time, torch
from torch.utils.data import DataLoader
optimizer = torch.optim.SGD((model := torch.nn.Embedding(9, 4)).parameters())
for ids in DataLoader([torch.ones(2 + row % 7, dtype=torch.long) for row in range(9000)]):
    time.sleep(0.2 if optimizer.param_groups[0]["fused"] else 0.6)
    model(ids).sum().backward()
    optimizer.step()
""")
    held = ("compile=false", "data.workers=0", "tune.repeats=1", "tune.offers=false", "device=cpu")
    command("tune", *held, f"out={tmp_path}/run", "--", sys.executable, tmp_path / "train.py")
    found = records(tmp_path / "run")
    steps = {each["role"]: sum(block["steps"] for block in each["blocks"]) for each in found}
    assert steps["baseline"] == steps["screen"] < steps["confirm"] / 2
