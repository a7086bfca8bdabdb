"""A winner is compared with the untouched script over steps, and a fault in any of them shows."""

import json
import sys

import pytest
import torch

from sweep.base.undo import Undo
from sweep.config.request import Request
from sweep.launch.progress import Progress
from sweep.runs.coordinator import Coordinator
from sweep.search.checking.proof import proof_of
from sweep.search.checking.same_maths import Probes, Unchecked
from sweep.trial.order import WorkOrder
from sweep.trial.sketch import _jitter, _turn_off_dropout, prepare
from tests.command_line import BRIEF, script
from tests.script.test_starts import with_edits


def trial(fault, *settings):
    request = Request([*BRIEF, *settings], script_command=script("faulty", fault))
    return request.trial(request.first)


@pytest.fixture(scope="module")
def probes(launcher, tmp_path_factory):
    run = Coordinator(tmp_path_factory.mktemp("run"), launcher, {}, Progress(quiet=True))
    return Probes(run, probe_steps=1, proof_steps=20)


@pytest.mark.parametrize(
    "fault",
    [
        *("gradient_error", "gradient_scale", "dropped_example", "leak", "frozen_schedule"),
        *("stale_batch", "frozen_bias", "no_decay", "lost_state", "kept_gradients"),
    ],
)
def test_a_fault_that_the_first_step_does_not_show_fails(probes, fault):
    found = probes.compare(trial("none"), trial(fault))
    assert found.maths["gradients"] == 0
    assert not found.is_same and not found.proof.holds


def test_a_true_setting_passes(probes):
    found = probes.compare(trial("none"), trial("none", "optimizer.fused=true"))
    assert found.is_same and found.proof.steps == found.proof.clear_steps == 20
    assert 0 < found.proof.weight_difference < 1e-4


def test_a_run_that_crashes_during_the_proof_fails(probes, tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2)).parameters())
for step in range(9):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert step < 5 or not optimizer.param_groups[0]["fused"], "too late"
""")
    command, fused = [sys.executable, f"{tmp_path}/train.py"], ["optimizer.fused=true"]
    both = (Request([*BRIEF, *each], script_command=command) for each in ([], fused))
    untouched, changed = (each.trial(each.first) for each in both)
    found = probes.compare(untouched, changed)
    assert not found.is_same and "too late" in found.describe()
    assert probes.compare(changed, changed).is_same


def test_an_optimizers_state_from_an_earlier_probe_does_not_pass_for_rounding(launcher, tmp_path):
    own = "trainer.optimizer = torch.optim.RAdam(trainer.model.parameters())\ntrainer.train()"
    command = with_edits("with_trainer", tmp_path, ("trainer.train()", own))
    both = (Request([*BRIEF, *each], script_command=command) for each in ([], ["fused_loss=true"]))
    run = Coordinator(tmp_path, launcher, {}, Progress(quiet=True))
    with pytest.raises(Unchecked, match="same state"):
        Probes(run, "any", probe_steps=1, proof_steps=4).compare(*(e.trial(e.first) for e in both))


LANGUAGE = """
import torch, torch.nn.functional as F
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lm_head = torch.nn.Embedding(64, 16), torch.nn.Linear(16, 64)
    def forward(self, x):
        return F.cross_entropy(self.lm_head(self.words(x)).float().view(-1, 64), x.view(-1))
optimizer = torch.optim.AdamW((model := Model()).parameters(), fused={fused})
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
for x in torch.randint(64, (999, 2, 4)):
    with torch.autocast("cpu", torch.float16):
        loss = model(x)
    scaler.scale(loss).backward()
    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
"""


@pytest.mark.parametrize("fused", [False, True])
def test_a_true_setting_passes_where_fp16_would_overflow_at_first(probes, tmp_path, fused):
    (tmp_path / "train.py").write_text(LANGUAGE.format(fused=fused))
    command = [sys.executable, f"{tmp_path}/train.py"]
    both = (Request([*BRIEF, *each], script_command=command) for each in ([], ["fused_loss=true"]))
    found = probes.compare(*(each.trial(each.first) for each in both))
    assert found.is_same and found.maths["gradients"] < 0.01


@pytest.mark.parametrize(
    "name", ["dropout", "attn_pdrop", "dropout_prob", "dropout_p", "drop_rate"]
)
def test_a_probe_turns_off_each_rate_of_dropout(name):
    vars(module := torch.nn.Identity()).update({name: 0.1, "dropout_keep_prob": 0.9})
    with Undo() as undo:
        _turn_off_dropout(module, undo)
        assert (getattr(module, name), module.dropout_keep_prob) == (0, 0.9)


@pytest.mark.parametrize("asked", ["script", "true"])
def test_a_probes_convolutions_repeat_and_are_timed_only_for_that_setting(monkeypatch, asked):
    monkeypatch.setattr(cudnn := torch.backends.cudnn, "benchmark", True)
    order = WorkOrder(kind="gradients", configs=(trial("none", f"cudnn_benchmark={asked}").config,))
    with Undo() as undo:
        prepare(torch.nn.Linear(2, 2), order, torch.device("cpu"), [], undo)
        assert (cudnn.deterministic, cudnn.benchmark) == (True, asked == "true")
    assert (cudnn.deterministic, cudnn.benchmark) == (False, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_run_for_rounding_alone_leaves_the_weights_as_they_were(dtype):
    model = torch.nn.Conv2d(8, 8, 3, dtype=dtype).to(memory_format=torch.channels_last)
    before = model.weight.clone()
    with Undo() as undo:
        _jitter(model, torch.finfo(dtype).eps / 2, 0, undo)
        assert not torch.equal(model.weight, before)
    assert torch.equal(model.weight, before)


def trajectory(*differences):
    steps = [{"loss": 1.0, "moved": [1.0, each]} for each in differences]
    return {"trajectory": steps, "rounding": 2**-24}


def test_late_noise_excuses_no_early_difference():
    untouched, noisy = trajectory(0, 0, 0), [trajectory(1e-5, 0.05, 0.9)]
    assert not proof_of(trajectory(0.01, 0.01, 0.01), untouched, noisy).holds
    proof = proof_of(trajectory(1e-3, 0.1, 2), untouched, noisy)
    assert proof.holds and proof.clear_steps == 2


def test_losses_that_agree_by_chance_after_the_weights_diverge_narrow_nothing():
    untouched, ours, noisy = trajectory(0, 0, 0), trajectory(0, 1, 1), trajectory(0, 1, 1)
    ours["trajectory"][1]["loss"] = noisy["trajectory"][2]["loss"] = 1.01
    assert proof_of(ours, untouched, [noisy]).holds
    ours["trajectory"][0]["loss"] = 1.01
    assert not proof_of(ours, untouched, [noisy]).holds


def test_a_study_names_the_setting_at_fault_and_proves_the_next_best(command, tmp_path):
    (tmp_path / "train.py").write_text("""
import time, torch
model = torch.nn.Conv2d(2, 2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(100_000):
    group = optimizer.param_groups[0]
    out = model(x := torch.randn(4, 2, 3, 3))
    is_last = "Clone" in out.grad_fn.name()
    time.sleep(0.003 + 0.01 * (not group["fused"]) + 0.01 * (not is_last))
    group["lr"] = 0.05 if group["fused"] and step > 5 else 0.1
    (out - x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
""")
    settings = ("compile=false", "tune.repeats=1", "tune.proof_steps=9", f"out={tmp_path}/run")
    output = command("tune", *BRIEF, *settings, "--", sys.executable, tmp_path / "train.py")
    assert "optimizer.fused=true is at fault" in output
    assert "Recommended: channels_last=true" in output and "the same over 9 steps" in output
    best = json.loads((tmp_path / "run/best.json").read_text())
    proof, allowed = best["proof"], best["proof"]["allowed"]
    assert (proof["steps"], best["proof_missing"]) == (9, None)
    assert all(proof[name] <= allowed[name] for name in ("loss_difference", "weight_difference"))
    assert "plots/proof.png" in (tmp_path / "run/report.md").read_text()


CRASHING = """
import time, torch
from torch.utils.data import DataLoader
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2)).parameters())
loader = DataLoader(torch.randn(40_000, 2), 4)
while True:
    for x in loader:
        is_fused = optimizer.param_groups[0]["fused"]
        time.sleep(0.003 if is_fused else 0.02)
        model(x).square().mean().backward()
        optimizer.step()
    assert {check}, "an evaluation"
"""
SEES_EVERY_BATCH = "len([time.sleep(0.1 * bool(is_fused)) for _ in DataLoader(range(99))]) == 99"


@pytest.mark.parametrize(
    ("check", "is_out"),
    [
        ("not is_fused", True),
        pytest.param("False", False, marks=pytest.mark.slow),
        pytest.param(SEES_EVERY_BATCH, False, marks=pytest.mark.slow),
    ],
)
def test_a_setting_that_alone_crashes_at_an_epochs_end_is_out(command, tmp_path, check, is_out):
    (tmp_path / "train.py").write_text(CRASHING.format(check=check))
    settings = ("compile=false", "tune.repeats=1", "data.workers=0", f"out={tmp_path}/run")
    output = command("tune", *BRIEF, *settings, "--", sys.executable, tmp_path / "train.py")
    assert ("an evaluation). optimizer.fused=true is at fault" in output) == is_out
    assert ("optimizer.fused off → on" in output) != is_out
