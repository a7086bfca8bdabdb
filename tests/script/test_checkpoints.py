"""What a script saves under stepsweep goes on without it, and the other way round."""

import copy
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

from sweep.base.undo import Undo
from sweep.script.saving import _unchanged, noting_changes
from sweep.speed.structure import wrap_forward
from sweep.speed.update.fused import fuse
from tests.command_line import ROOT, script, sweep


@pytest.mark.parametrize(
    ("kind", "python", "checkpoint"),
    [
        ("lightning", sys.executable, "step=5.ckpt"),
        ("transformers", f"{ROOT}/.venv-oldest/bin/python", "checkpoint-5"),
    ],
)
def test_a_trainer_resumes_within_an_epoch_at_another_size(tmp_path, kind, python, checkpoint):
    if not (ROOT / python).exists():
        pytest.skip("needs .ci/install-oldest")
    words = [python, *script("resuming", kind)[1:]]
    resized = ("train", "batch_size=8", "accumulation=1", "--", *words)
    rest = f"saw {dict.fromkeys(range(5, 24), 8)}"
    sweep(*resized, "first", cwd=tmp_path)
    assert rest in sweep(*resized, "second", f"first/{checkpoint}", cwd=tmp_path)
    plain = [*words, "third", f"first/{checkpoint}"]
    assert rest in subprocess.check_output(plain, text=True, cwd=tmp_path)


def two_layers(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
    return model, kind(model.parameters(), 0.01, **options)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(4.0)).square().backward()
    optimizer.step()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_fused_optimizer_saves_the_scripts_flags_and_follows_a_moved_weight(kind):
    ends = []
    for is_fused in (True, False):
        model, optimizer = two_layers(kind)
        if is_fused:
            fuse(optimizer, True, Undo())
        step(model, optimizer)
        model[0].weight.data = model[0].weight.data.T.contiguous().T
        step(model, optimizer)
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer.load_state_dict(saved)
        assert bool(optimizer.param_groups[0]["fused"]) == is_fused
        ends.append((model.state_dict(), saved))
    assert ends[0][1].pop("param_groups") == ends[1][1].pop("param_groups")
    torch.testing.assert_close(*ends)


def test_a_fused_optimizer_is_freed_when_it_is_dropped():
    fuse(optimizer := torch.optim.Adam(torch.nn.Linear(2, 2).parameters()), True, Undo())
    alive = weakref.ref(optimizer)
    del optimizer
    assert alive() is None


def test_a_copy_has_the_forward_that_the_script_left():
    normed, unwrapped = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.Linear(2, 2)
    unwrapped.forward = torch.relu
    with noting_changes([normed, unwrapped], Undo()):
        for each in (normed, unwrapped):
            wrap_forward(each, lambda forward: forward)
    unwrapped.forward = torch.tanh  # as Accelerate takes its autocast off
    with _unchanged([copied := copy.deepcopy(normed), unwrapped]):
        assert "forward" not in vars(copied)
        assert unwrapped.forward is torch.tanh
