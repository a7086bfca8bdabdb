"""Tuning the user's own script, and running it with the answer."""

import json
import signal
import subprocess
import sys

import pytest
import torch
import yaml

import sweep as package
from tests.command_line import BRIEF, records, rows, script, start, sweep, wait_for

SHORT = (*BRIEF, "tune.repeats=1", "tune.finalists=1")
EAGER = (*SHORT, "compile=false")
ONLY_THE_BATCH = (*EAGER, "fused_loss=false", "activation_checkpointing=false")
FLAGS = ("--bs", "{batch_size}", "--accum", "{accumulation}")


def contents(folder):
    paths = (path for path in folder.rglob("*") if "run" not in path.relative_to(folder).parts)
    return {path: path.is_file() and path.read_bytes() for path in paths}


def test_a_study_leaves_the_user_s_files_alone_and_a_batch_norm_batch_whole(tmp_path):
    (tmp_path / "out/deep").mkdir(parents=True)
    for name in ("out/last.pt", "out/deep/notes.txt", "train.log"):
        (tmp_path / name).write_text("from an earlier run")
    before = contents(tmp_path)
    words = ("tune", *EAGER, "global_batch_size=16", "tune.max_trials=2", "out=run")
    output = sweep(*words, "--", *script("images", *FLAGS), cwd=tmp_path)
    assert contents(tmp_path) == before
    assert "the model has BatchNorm" in output
    assert set(rows(tmp_path / "run").batch_size) == {16}

    count = len(records(tmp_path / "run"))
    sweep(*words, "--", *script("images", *FLAGS), cwd=tmp_path)
    assert len(records(tmp_path / "run")) == count


def test_a_tuned_trainer_ends_at_the_weights_of_the_untouched_one(tmp_path):
    load_file = pytest.importorskip("safetensors.torch").load_file
    command = script("with_trainer", "--steps", 30)
    words = ("tune", *EAGER, "batch_size=8", "fused_loss=true", "activation_checkpointing=0.5")
    output = sweep(*words, "out=run", "--", *command, cwd=tmp_path)
    assert not (tmp_path / "out").exists()
    best = json.loads((tmp_path / "run/best.json").read_text())
    assert (best["batch_size"], best["accumulation"], best["precision"]) == (8, 1, "script")
    maths = next(r["study"]["maths"] for r in records(tmp_path / "run") if r["role"] == "confirm")
    assert 0 < maths["gradients"] < 1e-5
    assert "Proof: the same over" in output and best["proof"]["weight_difference"] < 1e-3

    assert "against the promised" in sweep("train", "run/best.yaml", cwd=tmp_path)
    subprocess.run([*command, "--out", "plain"], cwd=tmp_path, check=True, capture_output=True)
    tuned, plain = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "plain"))
    torch.testing.assert_close(tuned, plain, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*FLAGS, "--accum", "1"), "A step has 2 samples here, and 8 at the start"),
        ((*FLAGS, "--scale-lr"), "learning rate differs"),
    ],
)
def test_a_candidate_that_trains_otherwise_is_out(shared_launcher, tmp_path, arguments, cause):
    command = script("language", *arguments)
    options = {"batch_size": [2, 8], "global_batch_size": 8, "out": tmp_path, "quiet": True}
    result = package.tune(*ONLY_THE_BATCH, command=command, **options)
    assert result.best["batch_size"] == 8
    (other,) = (record for record in records(tmp_path) if record["config"]["batch_size"] == 2)
    assert cause in other["warnings"]["other_training"]


def test_a_winner_that_changes_the_gradients_is_out(shared_launcher, tmp_path):
    # A layer that counts its calls gives other gradients once checkpointing calls it twice.
    code = """
import torch
class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.calls = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), 0
    def forward(self, x):
        self.calls += 1
        return self.b((self.a(x) * (2 - self.calls % 2)).tanh())
model = torch.nn.Sequential(Layer(), Layer())
optimizer = torch.optim.Adagrad(model.parameters())
while True:
    model(torch.randn(3, 4)).square().mean().backward()
    optimizer.step()
"""
    overrides = (*EAGER, "activation_checkpointing=true", f"out={tmp_path}")
    assert package.tune(*overrides, command=[sys.executable, "-c", code], quiet=True).best is None
    assert "more than rounding" in (tmp_path / "report.md").read_text()


def test_a_study_without_a_way_to_the_batch_searches_the_rest(shared_launcher, tmp_path, capsys):
    command = script("language", "--steps", "{steps}")
    overrides = (*EAGER, "+steps=900,901", "tune.max_trials=3", f"out={tmp_path}")
    result = package.tune(*overrides, command=command)
    assert "--batch-size {batch_size}" in capsys.readouterr().err
    assert set(result.table.batch_size) == {"script"}
    assert {r["config"]["script"]["values"]["steps"] for r in records(tmp_path)} == {"900", "901"}
    best = yaml.safe_load((tmp_path / "best.yaml").read_text())
    assert best["script"]["values"]["steps"] in ("900", "901")
    assert (best["batch_size"], best["precision"]) == ("script", "script")


def test_a_pickled_model_loads_without_stepsweep(tmp_path):
    settings = ("fused_loss=true", "activation_checkpointing=true", "compile=blocks")
    command = script("language", "--steps", 5, "--save", "model.pt")
    output = sweep("train", *settings, "--", *command, cwd=tmp_path)
    assert "trained\n" in output
    assert "Trained: 5 steps" in output
    saved = (tmp_path / "model.pt").read_bytes()
    assert b"lm_head" in saved
    assert not any(word in saved for word in (b"sweep", b"fused_calls"))


def test_train_passes_on_the_exit_status_and_signals(tmp_path):
    sweep("train", "--", sys.executable, "-c", "raise SystemExit(7)", cwd=tmp_path, status=7)
    code = (
        "import pathlib, signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (print('saved'), sys.exit(5)))\n"
        "pathlib.Path('ready').touch(); time.sleep(99)"
    )
    process = start("train", "--", sys.executable, "-c", code, cwd=tmp_path)
    wait_for((tmp_path / "ready").exists)
    process.send_signal(signal.SIGTERM)
    assert process.communicate()[0].startswith("saved\n")
    assert process.returncode == 5


def test_a_shell_scripts_python_is_measured(shared_launcher, tmp_path):
    (tmp_path / "go.sh").write_text(f'echo starting\n{" ".join(script("language"))} "$@"\n')
    command = ["bash", tmp_path / "go.sh", "--bs", "{batch_size}"]
    table = package.run(*BRIEF, batch_size=3, command=command, out=tmp_path / "run").table
    assert list(table.global_batch_size) == [6]
