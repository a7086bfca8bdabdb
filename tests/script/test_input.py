"""How a script's command and settings are read. No script runs here."""

import os
import shlex
import sys

import pytest
import yaml

import sweep
from sweep.config.request import Request
from sweep.job.planning import plan_for
from tests.command_line import script
from tests.runs import command

PLAIN = script("language")
FLAGS = script("language", "--bs", "{batch_size}", "--accum={accumulation}")


def trial_of(words, *overrides, **options):
    request = Request(overrides, script_command=words, **options)
    return request.trial(request.first)


def words_of(trial):
    return trial.spec.script.words(trial.config)[2:]


def test_none_of_our_defaults_is_in_a_script_s_config():
    config = trial_of(PLAIN, "fused_loss=true").config
    assert config["fused_loss"] is True
    for key in ("model", "optimizer", "precision", "compile", "allocator", "batch_size"):
        assert config[key] == "script"
    assert not config.keys() & {"grad_clip", "scheduler", "seed"}


def test_placeholders_take_values_as_typed_and_other_braces_stay():
    words = [*FLAGS, "{compile}", "--lr={lr}", "{model}", '{"a": {b}}', "{seed}"]
    overrides = ["batch_size=4", "global_batch_size=12", "compile=True", "+lr=1e-4", "model=big"]
    trial = trial_of(words, *overrides)
    expected = ["--bs", "4", "--accum=3", "True", "--lr=1e-4", "big", '{"a": {b}}', "{seed}"]
    assert words_of(trial) == expected
    assert trial.config["compile"] == "script"
    assert shlex.split(trial.command)[-len(words) - 1 :] == ["--", *words]
    assert "{seed} stays" in Request(overrides, script_command=words).warnings[0]


def test_a_saved_config_gives_the_same_command_and_yields_to_overrides(tmp_path):
    words = [*FLAGS, "1e-4", "${HOME", "007", "no", "{lr}"]
    first = trial_of(words, "batch_size=4", "accumulation=3", "+lr=1e-4", "optimizer.fused=true")
    path = tmp_path / "best.yaml"
    path.write_text(yaml.safe_dump(first.config))
    assert trial_of([], config_file=str(path)).config == first.config
    assert words_of(trial_of([], "batch_size=6", config_file=str(path)))[:3] == [
        *("--bs", "6", "--accum=2")
    ]
    with pytest.raises(sweep.BadInput, match=r"no \{lr\} to take it"):
        trial_of(FLAGS, config_file=str(path))
    with pytest.raises(sweep.BadInput, match="sweep train"):
        sweep.apply(path, None)


def test_the_ranks_of_a_launcher_count_towards_the_global_batch():
    words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *FLAGS[1:]]
    assert trial_of(words, "batch_size=4", "global_batch_size=16").config["accumulation"] == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--"], "Nothing follows"),
        (["python", "train.py"], "Put `--` before"),
        (["--", "no-such-program"], "was not found"),
        (["--", sys.executable, "missing.py"], "missing.py is not a file"),
        (["--", "A=1", sys.executable, "missing.py"], "missing.py is not a file"),
        (["--", "env", "A=1"], "only sets variables"),
        (["--", sys.executable, "-uI", PLAIN[1]], "keeps stepsweep out"),
        (["--", "bash", "-c", "PYTHONPATH=. python train.py"], "replaces PYTHONPATH"),
        (["model=tiny", "--", *PLAIN], "model is a setting of the built-in loop"),
        (["scheduler=cosine", "--", *PLAIN], "built-in loop"),
        (["optimizer.lr=1", "--", *PLAIN], "{optimizer.lr}"),
        (["train", "train.steps=5", "--", *PLAIN], "built-in loop"),
        (["script.samples_per_batch=4"], "after `--`"),
        (["script.samples_per_batch=many", "--", *PLAIN], "script.samples_per_batch=many"),
        (["--", *FLAGS], "{batch_size} needs a value"),
        (["tune", "--", *FLAGS], "give global_batch_size"),
        (["tune", "--", *FLAGS[:4]], "tune.start.batch_size=32"),
    ],
)
def test_bad_input_is_named_before_anything_runs(words, cause, capsys):
    assert command(*words) == 2
    assert cause in capsys.readouterr().err


def test_the_gpus_that_a_command_names_are_also_ours(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert command("--cfg", "job", "--", "CUDA_VISIBLE_DEVICES=3", *PLAIN) == 0
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"


def test_a_command_from_python_is_a_list():
    with pytest.raises(sweep.BadInput, match="list of words"):
        sweep.run(command="python train.py")


@pytest.mark.parametrize(
    ("words", "overrides", "start"),
    [
        (PLAIN, ["global_batch_size=8"], ("script", "script")),
        (FLAGS, ["global_batch_size=24"], (24, 1)),
        (FLAGS, ["global_batch_size=24", "tune.start.batch_size=4"], (4, 6)),
        (FLAGS, ["tune.start.batch_size=4", "tune.start.accumulation=2"], (4, 2)),
        (FLAGS[:4], ["global_batch_size=[8,64]"], (8, "script")),
    ],
)
def test_where_a_study_starts(words, overrides, start):
    request = Request(overrides, script_command=words)
    config = plan_for(request, request.first, ()).start.config
    assert (config["batch_size"], config["accumulation"]) == start


def test_a_switch_that_the_start_has_on_may_be_left_to_the_script():
    request = Request(["tune.start.fused_loss=true"], script_command=PLAIN)
    space = plan_for(request, request.first, ()).space(None, on_gpu=False)
    assert space.choices["fused_loss"] == {"true": True, "script": False}
