"""Loops that are not one batch after another, and batch sizes that are kept elsewhere."""

import json
import sys

import pytest
import torch

from sweep.catalog.script import Script, templates_in
from sweep.script.loaders.counts import count
from tests.command_line import BRIEF, records, script

SHORT = (*BRIEF, "tune.repeats=1", "tune.finalists=1", "compile=false", "optimizer.fused=false")
MODEL = """
import itertools, json, pathlib, sys, time, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
def update(size, count=1):
    for _ in range(count):
        (model(torch.ones(size, 4)).mean() / count).backward()
    optimizer.step()
    optimizer.zero_grad()
def act():
    for _ in range(10):
        with torch.no_grad():
            model(torch.ones(1, 4))
        time.sleep(0.01)
"""


def loop(code, *arguments):
    return [sys.executable, "-c", MODEL + code, *arguments]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_rollouts_are_timed_with_their_updates(measure_script, mode):
    code = f"while True:\n model.{mode}(); act(); model.train()\n for _ in range(7): update(8)"
    record = measure_script(loop(code))
    for block in record.blocks:
        assert block.steps % 7 == 0
        assert block.samples == 8 * block.steps
        assert block.seconds >= 0.1 * block.steps / 7  # it sleeps that long
    assert record.blocks


def test_a_rollout_that_does_not_come_again_is_said_to_be_left_out(measure_script):
    record = measure_script(loop("act()\nwhile True: update(8)"))
    assert "updates alone" in record.warnings["rollout"]


def test_an_agent_that_acts_with_gradients_is_counted_by_its_batch(measure_script):
    record = measure_script(loop("while True: model(torch.ones(1, 4)); update(8)"))
    assert record.per_step("samples") == 8


def test_no_trial_follows_in_a_script_whose_steps_grow(command, tmp_path):
    words = loop("for step in itertools.count(): update(2, 1 + (step > 4))")
    output = command(
        "tune", *SHORT[:-1], "optimizer.fused=false,true", f"out={tmp_path}", "--", *words
    )
    assert "steps have grown from 1 to 2 micro-batches" in output
    starts = [each["script_start"] for each in records(tmp_path)]
    assert len(set(starts)) == len(starts) > 2
    assert not any("other_training" in each["warnings"] for each in records(tmp_path))


def test_both_texts_of_a_pair_are_counted():
    ids, mask = torch.ones(2, 3, dtype=torch.long), torch.tensor([[1, 1, 1], [1, 0, 0]])
    batch = {"label": torch.ones(2), "a_input_ids": ids, "a_attention_mask": mask}
    counted = count(batch | {"b_input_ids": ids[:, :2]}, None, holds_tokens=False)
    assert (counted.samples, counted.tokens, counted.padded_tokens) == (2, 8, 10)


def test_captions_for_another_model_are_not_the_unit(measure_script):
    code = """data = [{"x": torch.ones(4), "input_ids": torch.arange(5)}] * 100_000
for batch in torch.utils.data.DataLoader(data, 3):
    model(batch["x"]).mean().backward(); optimizer.step()"""
    record = measure_script(loop(code))
    assert (record.unit, record.per_step("samples")) == ("samples", 3)


@pytest.mark.parametrize(("accumulation", "sizes"), [("4 // size", {2, 4}), ("2", {2})])
def test_the_size_alone_is_searched_where_the_script_keeps_its_total(
    command, tmp_path, accumulation, sizes
):
    words = loop(
        f"size = int(sys.argv[1])\nwhile True: update(size, {accumulation})", "{batch_size}"
    )
    output = command("tune", *SHORT, "tune.start.batch_size=2", f"out={tmp_path}", "--", *words)
    measured = records(tmp_path)
    assert sizes <= {each["config"]["batch_size"] for each in measured} <= sizes | {1}
    assert {each["facts"]["samples_per_step"] for each in measured} == {4}
    assert ("is held at 2" in output) == (sizes == {2})


def test_placeholders_stand_in_a_config_file(command, tmp_path):
    text = '{"size": "{batch_size}", "count": {accumulation}, "name": "run-{batch_size}"}'
    (path := tmp_path / "copy.json").write_text(text)
    code = """config = json.loads(pathlib.Path(sys.argv[1].partition("=")[2]).read_text())
assert config["name"] == "run-{" + "batch_size}"
pathlib.Path(sys.argv[1].partition("=")[2]).write_text(json.dumps(config))
for _ in range(2000): update(config["size"], config["count"])"""
    words = loop(code, f"--config={path}")
    sizes = ("batch_size=2,4", "global_batch_size=4")
    command("tune", *SHORT, *sizes, f"out={tmp_path}/run", "--", *words)
    counted = [(each["config"], each["facts"]["script"]) for each in records(tmp_path / "run")]
    assert {(ours["batch_size"], its["batch_size"]) for ours, its in counted} == {(2, 2), (4, 4)}
    output = command("train", tmp_path / "run/best.yaml", f"out={tmp_path}/real")
    assert "Trained: 2,000" in output and "has changed" not in output
    best = json.loads((tmp_path / "run/best.json").read_text())
    assert records(tmp_path / "real")[0]["facts"]["script"]["batch_size"] == best["batch_size"]
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("a: {batch_size}  # note\r\nb: '{batch_size}'", "a: 4  # note\r\nb: 4"),
        ('a: "x=1,y={batch_size},z"\nb: {batch_size}', 'a: "x=1,y={batch_size},z"\nb: 4'),
        ('a = {batch_size}\nb = "{kind}"\nc = "{other}"', 'a = 4\nb = "big"\nc = "{other}"'),
        (
            "a: {batch_size}\nb: ${batch_size}\nc: {batch_size}x",
            "a: 4\nb: ${batch_size}\nc: {batch_size}x",
        ),
    ],
)
def test_only_whole_values_of_a_config_are_placeholders(tmp_path, text, filled):
    (path := tmp_path / "Copy.YAML").write_bytes(text.encode())
    found = Script(command=(), values={"kind": "big"}, templates=templates_in([str(path)]))
    assert found.filled(path.read_bytes(), {"batch_size": 4}).decode() == filled


OWN_LOADER = """
class Own(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(examples, {size}, collate_fn=collate)
trainer = Own("""


@pytest.mark.parametrize("size", ["self.args.train_batch_size", "4"])
def test_a_trainers_own_loader_is_resized_if_it_follows_the_arguments(
    measure_script, tmp_path, size
):
    python, source = script("with_trainer")
    with open(source) as file:
        text = file.read().replace("trainer = transformers.Trainer(", OWN_LOADER.format(size=size))
    (tmp_path / "train.py").write_text(text)
    record = measure_script([python, str(tmp_path / "train.py")], "batch_size=8", "accumulation=1")
    if size == "4":
        assert (record.status, "in a way of its own" in record.message) == ("unsupported", True)
    else:
        assert (record.per_step("samples"), record.per_step("micro_batches")) == (8, 1)
