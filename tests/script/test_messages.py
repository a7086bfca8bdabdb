"""What a user reads about a script says what is known, in the script's own terms."""

import json
import sys

import pytest
import yaml

from sweep.analysis.load import load_runs
from sweep.analysis.pages.train_report import training_headline
from sweep.config.request import Request
from sweep.job.choose import job_of
from tests.command_line import BRIEF, records, script, sweep
from tests.script.test_other_loops import loop


@pytest.mark.parametrize(
    ("words", "title"),
    [
        ([sys.executable, "-u", __file__, "--epochs", "3"], "test_messages.py --epochs 3"),
        ([sys.executable, "-m", "scripts.train", "lr=1"], "scripts.train lr=1"),
        (["/usr/bin/env", "x" * 80], "env ..."),
    ],
)
def test_a_script_goes_by_its_name_and_flags(words, title):
    request = Request([], script_command=words)
    assert job_of(request.trial([]).spec).label() == title


def test_a_study_and_its_real_run_say_what_changes_and_how_long_it_takes(command, tmp_path):
    held = ("compile=false", "fused_loss=false", "padding=script", "data.workers=0")
    given = (
        "batch_size=8",
        "activation_checkpointing=false",
        "tune.repeats=1",
        f"out={tmp_path}/run",
    )
    words = script("with_trainer", "--checkpointing", "--steps", 60, "--out", tmp_path / "saved")
    output = command("tune", *BRIEF, *held, *given, "--", *words)
    changes = "batch_size 2 → 8, accumulation 4 → 1, activation_checkpointing on → off"
    changes += ", data.workers → 0"
    assert f"Changes: {changes}\n" in output
    assert "projected for its 60 steps" in output
    assert f"[{records(tmp_path / 'run')[0]['trial']}] baseline" in output
    report = (tmp_path / "run/report.md").read_text().replace("\\", "")
    assert changes in report
    assert "with_trainer.py --checkpointing --steps 60" in report
    assert "The whole run" in report
    assert "1B" not in report

    answer = yaml.safe_load((tmp_path / "run/best.yaml").read_text())
    for rate in ("tokens_per_second", "samples_per_second"):
        answer["promise"][rate] *= 100
    (tmp_path / "best.yaml").write_text(yaml.safe_dump(answer))
    output = sweep("train", "best.yaml", "out=real", cwd=tmp_path)
    assert f"Changes: {changes}\n" in output
    assert "It missed its promise by 9" in output
    assert "CPUAllocator" not in output

    path = tmp_path / "real/trials/0000-1.json"
    record = json.loads(path.read_text())
    record["training"]["promise"]["samples_per_second"] *= 2
    path.write_text(json.dumps(record))
    (cause,) = (
        s for s in training_headline(*load_runs([tmp_path / "real"])).sentences if "missed" in s
    )
    assert "The likely cause is its data" in cause


def test_a_grid_ends_with_a_command_that_trains_its_fastest(command, tmp_path):
    words = loop("for _ in range(3000): update(2)")
    output = command("-m", *BRIEF, "optimizer.fused=false,true", f"out={tmp_path}", "--", *words)
    verb, config = output.replace("\\", "").split()[-2:]
    assert "Trained: 3,000 steps" in command(verb, config, f"out={tmp_path}/real")

    other = [*words[:2], words[2].replace("3000", "3001")]
    output = command(
        "-m", *BRIEF, "optimizer.fused=false,true", f"out={tmp_path}", "--", *other, status=2
    )
    assert "range(3000)" in output
    assert "range(3001)" in output


def test_a_loss_that_is_not_finite_is_reported_from_its_first_step(measure_script):
    code = """for step in itertools.count(1):
    (model(torch.ones(2, 4)).sum() * (1 if step < 31 else float("nan"))).backward()
    optimizer.step()"""
    record = measure_script(loop(code), "measure.steps=300")
    assert (record.status, record.message) == (
        "diverged",
        "The script's loss has been nan since step 31.",
    )


def test_a_script_that_skips_its_clean_up_is_not_given_a_count(measure_script):
    code = "for _ in range(399): update(2)\nimport os; os._exit(0)"
    assert (
        "os._exit does, after at least" in measure_script(loop(code), "measure.steps=3000").message
    )


def test_batch_norm_on_one_sample_gets_a_sentence(measure_script):
    record = measure_script(
        loop("model = torch.nn.Sequential(model, torch.nn.BatchNorm1d(4)); update(1)")
    )
    assert record.message.startswith("BatchNorm cannot train on a batch of one")
    assert not record.traceback
