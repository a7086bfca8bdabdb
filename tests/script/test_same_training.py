"""By default, tuning never changes what a script learns."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from sweep.analysis.findings.ranking import ranking_table
from sweep.analysis.load import load_runs
from sweep.config.request import Request
from sweep.job.choose import job_of
from sweep.launch.progress import Progress
from sweep.runs.coordinator import Coordinator
from sweep.search.checking.same_maths import Probes
from tests.command_line import BRIEF, ROOT, records, rows, script, sweep

FLAGS = ("{batch_size}", "{accumulation}")
SHORT = (*BRIEF, "tune.repeats=1", "tune.finalists=1", "compile=false", "optimizer.fused=false")
STUDY = ("tune", *SHORT, "data.workers=0", "tune.start.batch_size=4", "tune.start.accumulation=2")


@pytest.fixture
def why_split_matters(launcher, tmp_path):
    """Compare a script at 4 x 4 with the same script at 16 x 1."""

    def why_split_matters(command, example=None):
        def trial(size):
            settings = [*BRIEF, f"batch_size={size}", f"accumulation={16 // size}"]
            request = Request(settings, script_command=command)
            return request.trial(request.first)

        run = Coordinator(tmp_path, launcher, {}, Progress(quiet=True))
        probes = Probes(run, **job_of(example).probe_order(example) if example else {})
        return probes.why_split_matters(trial(4), trial(16))

    return why_split_matters


@pytest.mark.parametrize(
    ("habits", "reason"),
    [
        ("undivided clipping", "gradients would differ by 75"),
        ("contrastive", "gradients would differ by"),
        ("masked_mean augmentation dropout", "gradients would differ by"),
        ("contrastive random_loss", "would differ on average"),
        ("undivided random_loss", "would differ on average"),
        ("early_zero random_loss", "clears or changes its gradients"),
        ("moving_buffer", "buffers change with each micro-batch"),
        ("schedule", "LambdaLR.last_epoch follows"),
        ("schedule_length", "LambdaLR.lr_lambda"),
        ("own_rate", "learning rate would differ"),
        ("average", "an average of the weights follows"),
        ("counter", "Network.calls follows"),
        ("budget_bar", "progress bar"),
        ("rich_bar", "progress bar"),
    ],
)
def test_a_habit_that_follows_the_micro_batches_is_found(why_split_matters, habits, reason):
    assert reason in why_split_matters(script("habits", *FLAGS, *habits.split()))


@pytest.mark.parametrize(
    "habits",
    ["dropout augmentation bar clipping numpy_generator", "random_loss", "divides_later entropy"],
)
def test_a_sound_script_may_be_merged(why_split_matters, habits):
    assert why_split_matters(script("habits", *FLAGS, *habits.split())) is None


@pytest.mark.parametrize(
    ("habits", "is_sound"), [("", False), ("drop_last", False), ("steps_on_the_rest", True)]
)
def test_the_end_of_a_long_ragged_epoch_is_compared(
    why_split_matters, measure_script, habits, is_sound
):
    command = script("habits", *FLAGS, *habits.split(), "--examples", 16 * 500 + 9)
    example = measure_script(command, "batch_size=4", "accumulation=4")
    reason = why_split_matters(command, example)
    assert reason is None if is_sound else "would end with other steps" in reason


def learnt(output):
    return re.search("learnt: .*", output)[0]


def test_a_study_holds_the_batch_and_tries_no_other_size_unless_they_are_listed(command, tmp_path):
    words = ("--", *script("habits", *FLAGS, "average", "--pause", 0.004))
    output = command(*STUDY, f"out={tmp_path}/held", *words)
    assert "held at 4, because another would change the training: an average" in output
    assert set(rows(tmp_path / "held").batch_size) == {4}
    assert "held at 4" in (tmp_path / "held/report.md").read_text()

    count = len(records(tmp_path / "held"))
    assert "Checking" not in command(*STUDY, f"out={tmp_path}/held", *words)
    assert len(records(tmp_path / "held")) == count

    listed = ("batch_size=4,8", "global_batch_size=8", f"out={tmp_path}/listed")
    assert "held" not in command("tune", *SHORT, "data.workers=0", *listed, *words)
    assert json.loads((tmp_path / "listed/best.json").read_text())["batch_size"] == 8


def test_a_size_that_would_drop_an_epochs_last_step_is_found_before_the_search(command, tmp_path):
    """At 2 and 4, the last 4 examples make a step. At 8 they are dropped."""
    habits = ("drop_last", "steps_on_the_rest", "--examples", 8 * 500 + 4, "--pause", 0.004)
    output = command(*STUDY, f"out={tmp_path}", "--", *script("habits", *FLAGS, *habits))
    assert "would end with other steps" in " ".join(output.split())
    assert set(rows(tmp_path).batch_size) == {4}


def test_a_size_that_fails_only_as_the_winner_is_ruled_out_in_the_table(command, tmp_path):
    source = (ROOT / "tests/scripts/habits.py").read_text()
    (tmp_path / "train.py").write_text(source.replace('has("contrastive")', "size == 8"))
    words = (sys.executable, tmp_path / "train.py", *FLAGS, "--pause", 0.004)
    output = command(*STUDY, f"out={tmp_path}/run", "--", *words)
    assert "Recommended: batch_size=4 accumulation=2" in output
    table = ranking_table(load_runs([tmp_path / "run"])[0])
    winner, *others = ([cell.text for cell in row] for row in table.rows)
    assert winner[:3] == ["1", "confirm", "batch_size=4 accumulation=2"]
    merged = [row for row in others if "batch_size=8" in row[2]]
    assert {(row[0], row[1], row[-1][:9]) for row in merged} == {
        ("", "screen", "ruled out"),
        ("", "confirm", "ruled out"),
    }


def test_train_checks_a_changed_script_first(tmp_path):
    path = shutil.copy(ROOT / "tests/scripts/habits.py", tmp_path / "train.py")
    words = (sys.executable, "train.py", *FLAGS, "--pause", "0.004", "--examples", "480")
    sweep(*STUDY, "out=run", "--", *words, cwd=tmp_path)
    assert yaml.safe_load((tmp_path / "run/best.yaml").read_text())["batch_size"] == 8
    plain = [{"{batch_size}": "4", "{accumulation}": "2"}.get(word, word) for word in words]
    untouched = subprocess.run(plain, cwd=tmp_path, capture_output=True, text=True, check=True)
    output = sweep("train", "run/best.yaml", cwd=tmp_path)
    assert learnt(output) == learnt(untouched.stdout)
    assert "checked against" not in output

    path.write_text(path.read_text() + "# a remark\n")
    output = sweep("train", "run/best.yaml", cwd=tmp_path)
    assert "Since the study, train.py has changed" in output
    assert learnt(output) == learnt(untouched.stdout)

    path.write_text(path.read_text().replace("nn.Dropout(", "nn.BatchNorm1d(24) or nn.Dropout("))
    answer = yaml.safe_load((tmp_path / "run/best.yaml").read_text())
    for has_version in (True, False):  # version 0.2.0 did not note one
        output = sweep("train", "run/best.yaml", cwd=tmp_path, status=2)
        assert "their batch size would change the training" in output
        assert "learnt" not in output
        if has_version:
            del answer["script"]["checked"]
            (tmp_path / "run/best.yaml").write_text(yaml.safe_dump(answer))


def test_train_refuses_another_model_that_no_file_shows(tmp_path):
    answer = {"script": {"command": script("habits", 4, 2), "checked": {"model": "another"}}}
    (tmp_path / "best.yaml").write_text(yaml.safe_dump(answer | {"channels_last": False}))
    output = sweep("train", "best.yaml", cwd=tmp_path, status=2)
    assert "builds another model" in output
    assert "learnt" not in output


@pytest.mark.parametrize("habit", ["numpy_generator", "torch_generator", "global_generator"])
def test_workers_never_repeat_a_data_sets_own_draws(tmp_path, habit):
    command = script("habits", 4, 1, habit, "--examples", 40, "--epochs", 2)
    assert "80 of 80 noises" in sweep("train", "data.workers=2", "--", *command, cwd=tmp_path)


@pytest.mark.parametrize(
    ("habit", "reason"), [("counting", "counts in `reads`"), ("entropy", None)]
)
def test_workers_are_held_for_a_data_set_with_other_state(measure_script, habit, reason):
    held_by = measure_script(script("habits", 4, 1, habit)).facts.workers_held_by
    assert reason in held_by if reason else held_by is None


@pytest.mark.parametrize(
    ("habit", "reason"), [("counting", "`reads`"), ("open_file", "one open file")]
)
def test_workers_are_refused_where_they_would_give_other_data(measure_script, habit, reason):
    record = measure_script(script("habits", 4, 1, habit), "data.workers=2")
    assert record.status == "unsupported"
    assert reason in record.message


def test_a_data_set_that_changes_within_an_epoch_is_read_as_it_is_then(tmp_path):
    command = script("habits", 4, 1, "curriculum", "--examples", 80, "--epochs", 2)
    untouched = subprocess.check_output(command, text=True)
    assert learnt(sweep("train", "data.workers=2", "--", *command, cwd=tmp_path)) == learnt(
        untouched
    )


def test_an_answer_gives_no_stream_more_workers_and_notices_an_edited_config(tmp_path):
    (tmp_path / "conf.json").write_text('{"streams": false}')
    (tmp_path / "train.py").write_text("""
import json, torch
from torch.utils.data import DataLoader, IterableDataset
class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(400, 2))
held_out = sum(map(len, DataLoader(Stream(), 4)))
data, seen = Stream() if json.load(open("conf.json"))["streams"] else torch.ones(400, 2), 0
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters())
for x in DataLoader(data, 2):
    model(x).sum().backward(), optimizer.step()
    seen += len(x)
print("read", held_out, "and", seen)
""")
    words = ("data.workers=2", "tune.max_trials=1", "out=run", "--", sys.executable, "train.py")
    sweep("tune", *SHORT, *words, cwd=tmp_path)
    assert "read 400 and 400" in sweep("train", "run/best.yaml", cwd=tmp_path)
    (tmp_path / "conf.json").write_text('{"streams": true}')
    output = sweep("train", "run/best.yaml", cwd=tmp_path)
    assert "conf.json has changed" in output
    assert "read 400 and 400" in output
