"""A study projects the whole run, and offers the precisions that it may not choose."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from sweep.job.script import ScriptJob
from sweep.records.notes import StudyNote
from sweep.records.record import Facts, ScriptFacts
from sweep.speed.precision import faster_than_fp32
from tests.command_line import BRIEF, records


def test_a_study_keeps_workers_counts_epochs_and_only_offers_bf16(command, tmp_path):
    (tmp_path / "train.py").write_text("""
import time, torch
from torch.utils.data import DataLoader
torch.cpu._is_avx512_bf16_supported = lambda: True
class Model(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.005 if torch.is_autocast_enabled("cpu") else 0.02)
        return super().forward(x)
optimizer = torch.optim.SGD((model := Model(4, 4)).parameters())
training, held_out = (DataLoader(torch.randn(n, 4), 2, num_workers=1) for n in (2000, 1000))
for epoch in range(4):
    for x in training:
        time.sleep(0 if optimizer.param_groups[0]["fused"] else 0.02)
        model(x).square().mean().backward()
        optimizer.step()
    for x in held_out:
        time.sleep(0.02)
""")
    settings = (
        "compile=false",
        "tune.repeats=1",
        "tune.offers=true",
        "data.workers=1",
        f"out={tmp_path}/run",
    )
    output = command("tune", *BRIEF, *settings, "--", sys.executable, tmp_path / "train.py")
    assert "data.persistent_workers off → on" in output
    best = json.loads((tmp_path / "run/best.json").read_text())
    (offer,) = best["offers"]
    assert (best["precision"], offer["overrides"]) == ("script", "precision=bf16")
    assert offer["gain"] > 1.05 and 0 < offer["loss_difference"] < 0.05
    assert offer["command"].endswith("run/best.yaml precision=bf16")
    assert offer["command"] in output and "its losses strayed by" in output
    # No step or evaluation takes less than its sleep.
    assert best["run_seconds"]["after"] > 4000 * 0.02 + 4 * 500 * 0.02
    assert best["run_seconds"]["before"] > 4000 * 0.04 + 4 * 500 * 0.02
    assert "projected for its 4,000 steps and its epochs' ends" in output
    assert not any(each["config"]["precision"] != "script" for each in records(tmp_path / "run"))


def test_tf32_is_offered_only_where_it_is_not_in_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    convolving = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.Linear(16, 2))
    mixed = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.Linear(16, 64))
    assert faster_than_fp32(convolving, gpu := torch.device("cuda")) == ("bf16",)
    assert faster_than_fp32(mixed, gpu) == ("tf32", "bf16")
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert faster_than_fp32(convolving, gpu) == ("tf32", "bf16")


@pytest.mark.parametrize(("epochs", "seconds"), [(1, 1), (2, 7), (100, 7 + 98 * 0.5)])
def test_only_the_last_of_the_timed_ends_recurs(epochs, seconds):
    script = ScriptFacts(planned_steps=10 * epochs, examples=40)
    facts = Facts(parameters=1, trainable_parameters=1, samples_per_step=4, script=script)
    attempt = SimpleNamespace(facts=facts, study=StudyNote(point={}, epoch_ends=(1, 6, 0.5)))
    assert ScriptJob.run_seconds(None, [attempt], 1.0) == 10 * epochs + seconds
