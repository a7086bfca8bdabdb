"""A replayed script goes through its study and its real run."""

import shutil
import subprocess
import sys

import pytest

from tests.command_line import BRIEF, sweep
from tests.script.replay import simulated_graphs

IMAGES = """
import torch
from torch import nn
torch.backends.cudnn.benchmark, device = True, "cuda" if torch.cuda.is_available() else "cpu"
normed = lambda inputs: (nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
model = nn.Sequential(*normed(3), *normed(16), nn.AvgPool2d(8), nn.Flatten(), nn.Linear(16, 10))
optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1, momentum=0.9)
examples = torch.utils.data.TensorDataset(torch.randn(12_800, 3, 8, 8), torch.arange(12_800) % 10)
loader = torch.utils.data.DataLoader(examples, 128, shuffle=True, num_workers=2)
for epoch in range(999):
    for images, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        loss.item()
    with torch.no_grad():
        model.eval()(images.to(device)), model.train()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("settings", ["", "compile=true channels_last=true data.non_blocking=true"])
def test_a_study_replays_a_script_and_proves_it(tmp_path, settings):
    (tmp_path / "train.py").write_text(IMAGES)
    command = [sys.executable, f"{tmp_path}/train.py"]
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
    def replay_models(target, optimizers):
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
