"""A replayed script goes through its study and its real run."""

import shutil
import subprocess
import sys

import pytest

from tests.command_line import BRIEF, ROOT, sweep
from tests.script.replay import simulated_graphs


@pytest.mark.gpu
@pytest.mark.parametrize("settings", ["", "compile=true channels_last=true data.non_blocking=true"])
def test_a_study_replays_a_script_and_proves_it(tmp_path, settings):
    command = [sys.executable, f"{ROOT}/benchmarks/scripts/small_images.py", "--width", "16"]
    command += ["--examples", "12800"]
    fixed = ("compile=false", *settings.split(), "tune.max_trials=1", "tune.repeats=1")
    words = ("tune", "cuda_graph=true", "tune.offers=false", *fixed, f"out={tmp_path}")
    assert "Proof: the same over" in sweep(*words, "--", *command)


SIMULATING = """
import sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
if ours := sys.modules.get("_stepsweep.script.script_model"):
    from simulated_graphs import SimulatedCuda
    def replay_models(target):
        ours.wrap_forward(model, (replayer := ours.Replayer(model, SimulatedCuda())).wrap)
        return [replayer]
    ours.wrap_forward = sys.modules["_stepsweep.speed.structure"].wrap_forward
    ours.replay_models = replay_models
if sys.argv[1:]:
    model[0].register_forward_hook(lambda *_: None)
for step in range(300):
    model[2].p = 0.1 if step < 200 else 0.3
    (loss := model(torch.randn(6, 4)).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save(model, "model.pt")
print(f"learnt {loss.item():.6f}")
"""


def test_a_replayed_script_is_measured_proved_and_trained(tmp_path):
    shutil.copy(simulated_graphs.__file__, tmp_path)
    (tmp_path / "train.py").write_text(SIMULATING)
    command, graphs = (sys.executable, "train.py"), (*BRIEF, "cuda_graph=true")
    study = ("tune", *graphs, "tune.max_trials=1", "tune.repeats=1", "out=run")
    assert "Proof: the same over" in sweep(*study, "--", *command, cwd=tmp_path)
    untouched = subprocess.check_output(command, cwd=tmp_path, text=True)
    output = sweep("train", "run/best.yaml", cwd=tmp_path)
    assert untouched in output and "eagerly" not in output
    assert b"sweep" not in (tmp_path / "model.pt").read_bytes()
    output = sweep(*graphs, "--", *command, "hooked", cwd=tmp_path, status=1)
    assert "cuda_graph cannot replay this model, because the script has hooks" in output
