"""Many trials in one start of a script, and when it is started anew."""

import itertools
import json
import sys

import pytest

from sweep.config.request import Request
from sweep.launch.progress import Progress
from sweep.runs.coordinator import Attempt, Coordinator
from tests.command_line import BRIEF, ROOT, records, script

VARIED = """
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
def collate(rows):
    return {"input_ids": (ids := pad_sequence(rows, True)), "attention_mask": ids > 0}
data = [torch.randint(1, 50, (3 + number * 7 % 40,)) for number in range(44)]
loader = DataLoader(data, 4, shuffle=True, collate_fn=collate)
model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
while True:
    for number, batch in enumerate(loader, start=1):
        model(batch["input_ids"]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert number == len(loader)
"""


@pytest.fixture
def in_turn(launcher, tmp_path, monkeypatch):
    """Measure each of some settings, in one start as far as that goes. Gives the records."""
    monkeypatch.setattr(launcher, "shares_processes", True)
    monkeypatch.setattr(launcher, "_failures_in_shared", 0)
    run, numbers = Coordinator(tmp_path, launcher, {}, Progress(quiet=True)), itertools.count()

    def in_turn(command, *settings, both=()):
        found = []
        for each in settings:
            request = Request([*BRIEF, *both, *each.split()], script_command=command)
            trial, process = request.trial(request.first), "any" if found else "new"
            found += run.measure(
                [Attempt(number=next(numbers), trial=trial, role="screen", process=process)]
            )
        return found

    return in_turn


def outcomes(found):
    return [(each.status, each.script_start) for each in found]


def with_edits(name, folder, *edits):
    source = (ROOT / f"tests/scripts/{name}.py").read_text()
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    (folder / "train.py").write_text(source)
    return [sys.executable, str(folder / "train.py")]


def test_a_setting_after_others_weighs_as_in_a_new_start(in_turn):
    settings = ("fused_loss=true", "channels_last=true", "activation_checkpointing=true", "")
    found = in_turn(script("language", "--bs", 64), "", *settings)
    assert outcomes(found) == [("ok", 1)] * 2 + [("unsupported", 1)] + [("ok", 1)] * 2
    (alone,) = in_turn(script("language", "--bs", 64), settings[2])
    assert found[3].peak_bytes == pytest.approx(alone.peak_bytes, rel=0.03)
    assert found[4].peak_bytes == pytest.approx(found[0].peak_bytes, rel=0.03)
    assert alone.peak_bytes < 0.95 * found[0].peak_bytes
    assert found[4].facts.script.own == found[0].facts.script.own


def test_a_plain_loop_gets_other_workers_the_same_batches_and_whole_epochs(in_turn):
    settings = ("", "data.workers=1", "", "data.workers=2")
    found = in_turn([sys.executable, "-c", VARIED], *settings, both=["measure.steps=8"])
    assert outcomes(found) == [("ok", 1)] * 4
    assert len({each.total("tokens") for each in found}) == 1
    assert found[2].facts.script.own["data.workers"] == "0"


@pytest.mark.parametrize(("name", "total"), [("with_trainer", 8), ("with_lightning", 12)])
def test_a_trainer_gets_other_batch_sizes_and_outlives_running_out_of_memory(
    in_turn, tmp_path, name, total
):
    guard = (
        "def refuse(module, inputs):\n"
        "    trains = module.training and torch.is_grad_enabled()\n"
        f"    if trains and inputs and inputs[0].ndim == 2 and len(inputs[0]) == {total}:\n"
        "        raise torch.OutOfMemoryError('CUDA out of memory.')\n"
        "torch.nn.modules.module.register_module_forward_pre_hook(refuse)\n"
    )
    command = with_edits(name, tmp_path, ("parser = ", guard + "parser = "))
    sizes = [f"batch_size={size} global_batch_size={total}" for size in (total // 2, total)]
    found = in_turn(command, "", *sizes, "")
    assert outcomes(found) == [("ok", 1), ("ok", 1), ("oom", 1), ("ok", 1)]
    first, halved, _, last = found
    assert (halved.per_step("samples"), halved.per_step("micro_batches")) == (total, 2)
    assert last.per_step("micro_batches") == first.per_step("micro_batches") > 2
    assert last.peak_bytes == pytest.approx(first.peak_bytes, rel=0.03)


def test_a_trainer_that_ends_early_begins_again(in_turn):
    found = in_turn(script("with_trainer", "--steps", 5), "", "fused_loss=true")
    assert outcomes(found) == [("ok", 1)] * 2
    assert all("short_script" in each.warnings for each in found)


@pytest.mark.parametrize(
    ("fault", "status", "start"), [("os.abort()", "error", 3), ("time.sleep(99)", "timeout", 2)]
)
def test_a_crash_or_a_hang_costs_one_trial(in_turn, tmp_path, fault, status, start):
    fails = f"    if optimizer.param_groups[0]['fused']:\n        import os, time; {fault}\n"
    command = with_edits(
        "language",
        tmp_path,
        ("    optimizer.step()\n", f"{fails}    optimizer.step()\n"),
        ("Clipped(model", "torch.optim.AdamW(model"),
    )
    limit = " timeout=3" * (status == "timeout")
    found = in_turn(command, "", "optimizer.fused=true" + limit, "fused_loss=true")
    assert outcomes(found) == [("ok", 1), (status, start - 1), ("ok", start)]


def test_a_script_that_fails_only_after_a_switch_is_no_longer_switched(in_turn, launcher, tmp_path):
    reads = "    optimizer.step()\n    optimizer.state[model.embed.weight]['step']\n"
    command = with_edits(
        "language",
        tmp_path,
        ("    optimizer.step()\n", reads),
        ("Clipped(model", "torch.optim.AdamW(model"),
    )
    found = in_turn(command, "", "", "", "")
    assert outcomes(found) == [("ok", start) for start in (1, 2, 3, 4)]
    assert not launcher.shares_processes


def test_a_script_is_restarted_on_request_and_for_another_placeholder(in_turn):
    command = script("language", "--bs", "{size}")
    found = in_turn(command, "+size=2", "+size=3", "+size=3", "+size=3 script.restart=true")
    assert outcomes(found) == [("ok", start) for start in (1, 2, 2, 3)]


def test_the_built_in_loop_shares_a_worker_but_not_with_the_users_code(in_turn):
    found = in_turn(
        (), "", "fused_loss=true batch_size=2", "channels_last=true", "", both=["precision=fp32"]
    )
    assert outcomes(found) == [("ok", 1), ("ok", 1), ("unsupported", 1), ("ok", 1)]
    assert found[3].first_loss == found[0].first_loss
    assert found[3].peak_bytes == pytest.approx(found[0].peak_bytes, rel=0.03)
    own = ("model=custom", f"model.factory={ROOT}/tests/workloads.py:linear", "precision=fp32")
    assert outcomes(in_turn((), "", "", both=own)) == [("ok", 2), ("ok", 3)]


@pytest.mark.parametrize(
    ("name", "total", "pauses_ms"),
    [("with_trainer", 8, [1]), ("with_lightning", 12, [1, 1.3, 1.4, 2.4])],
)
def test_a_study_starts_a_trainer_at_most_four_times(command, tmp_path, name, total, pauses_ms):
    """Also on a host that gets slower with each start, where every rival looks better."""
    (counts := tmp_path / "counts").mkdir()
    counting = (
        f"import time; print(file=open('{counts}/starts', 'a'), flush=True)\n"
        f"pause = {pauses_ms}[:len(open('{counts}/starts').read())][-1] / 1000\n"
        "torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: time.sleep(pause))\n"
    )
    words = with_edits(name, tmp_path, ("parser = ", counting + "parser = "))
    limits = ("compile=false", "data.workers=0", f"script.allow=[{counts}]", f"out={tmp_path}/run")
    command("tune", *BRIEF, *limits, "--", *words)
    assert len((counts / "starts").read_text()) <= 4
    best = json.loads((tmp_path / "run/best.json").read_text())
    assert best["batch_size"] == total
    found = records(tmp_path / "run")
    confirmations = [each for each in found if each["role"] == "confirm"]
    assert sorted(each["script_start"] for each in confirmations) == [2, 3, 4]
    winners = [each for each in confirmations if each["trial"] == best["trial"]]
    assert len(winners) >= len(confirmations) - 1  # a rival may have had one
    assert {each["script_start"] for each in found if each["role"] == "screen"} == {1}
    assert all(each["study"]["maths"]["gradients"] < 1e-4 for each in winners)


def test_a_trainer_whose_loss_follows_the_batch_is_held_without_more_starts(command, tmp_path):
    coupled = """class Coupled(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        time.sleep(0.02)
        return model(**inputs).logits.mean(0).square().mean()
trainer = Coupled("""
    edits = ("trainer = transformers.Trainer(", coupled), ("import torch", "import time, torch")
    limits = (
        "compile=false",
        "data.workers=0",
        "fused_loss=false",
        "activation_checkpointing=false",
        "padding=script",
    )
    words = with_edits("with_trainer", tmp_path, *edits, ("eval_dataset=examples[:40],", ""))
    assert "held at 2" in command("tune", *BRIEF, *limits, f"out={tmp_path}/run", "--", *words)
    assert max(each["script_start"] for each in records(tmp_path / "run")) <= 4


@pytest.mark.gpu
def test_on_a_gpu_a_setting_after_others_weighs_as_in_a_new_start(in_turn, tmp_path):
    wide = (
        "LENGTH, WORDS = 16, 512",
        "LENGTH, WORDS = 512, 32768\ntorch.set_default_device('cuda')",
    )
    command, both = [*with_edits("language", tmp_path, wide), "--bs", "32"], ["device=cuda"]
    found = in_turn(command, "", "allocator=expandable", "fused_loss=true", "", both=both)
    assert outcomes(found) == [("ok", 1)] * 4
    (alone,) = in_turn(command, "fused_loss=true", both=both)
    assert found[2].peak_bytes == pytest.approx(alone.peak_bytes, rel=0.03)
    assert found[3].peak_bytes == pytest.approx(found[0].peak_bytes, rel=0.03)
    assert found[0].facts.attends_in_fp32


@pytest.mark.gpu
def test_on_a_gpu_a_trial_after_a_replayed_one_weighs_as_before_it(in_turn, tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
torch.set_default_device("cuda")
model = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.Tanh(), torch.nn.Linear(4096, 1))
optimizer, rows = torch.optim.SGD(model.parameters()), torch.ones(16_384, 64)
while True:
    (loss := model(rows).square().mean()).backward()
    optimizer.step(), optimizer.zero_grad()
""")
    command, graphs = [sys.executable, f"{tmp_path}/train.py"], "cuda_graph=true"
    found = in_turn(command, "", graphs, graphs, "", both=["device=cuda"])
    assert outcomes(found) == [("ok", 1)] * 4
    assert found[2].peak_bytes == pytest.approx(found[1].peak_bytes, rel=0.03)
    assert found[3].peak_bytes == pytest.approx(found[0].peak_bytes, rel=0.03)


def test_a_trainer_that_shuffles_otherwise_each_time_is_checked_in_new_starts(command, tmp_path):
    """Other batches in the running script must not pass for rounding."""
    shuffling = "order = torch.Generator().manual_seed(0)\ndef sampled():\n"
    shuffling += "    yield from torch.randperm(len(data), generator=order).tolist()\n"
    shuffling += (
        "Sampler = type('S', (), {'__iter__': lambda _: sampled(), '__len__': lambda _: 24_000})\n"
    )
    words = with_edits(
        "with_lightning",
        tmp_path,
        ("trainer = lightning", shuffling + "trainer = lightning"),
        ("shuffle=True", "sampler=Sampler()"),
        ("batch[1])", "batch[1], reduction='sum') + (__import__('time').sleep(0.01) or 0)"),
    )
    limits = ("compile=false", "data.workers=0", "optimizer.fused=false", "tune.repeats=1")
    limits += ("padding=script",)
    output = command("tune", *BRIEF, *limits, f"out={tmp_path}/run", "--", *words)
    assert "held at 4, because another would change the training: its gradients" in output


def test_a_schedule_that_has_moved_on_rules_no_trial_out(command, tmp_path):
    warm_up = "schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=999)\n"
    words = with_edits(
        "language",
        tmp_path,
        ("call = ", warm_up + "call = "),
        ("    optimizer.zero_grad()\n", "    optimizer.zero_grad(), schedule.step()\n"),
    )
    lists = ("fused_loss=false,true", "tune.repeats=1", "tune.max_trials=2", "compile=false")
    command("tune", *BRIEF, *lists, f"out={tmp_path}/run", "--", *words)
    screened = [each for each in records(tmp_path / "run") if each["role"] == "screen"]
    assert {(each["script_start"], "other_training" in each["warnings"]) for each in screened} == {
        (1, False)
    }


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("with_trainer", ("model=transformers", "model_init=lambda: transformers")),
        (
            "with_lightning",
            (
                "return torch.optim.AdamW(self.parameters())",
                "self.kept = torch.optim.RMSprop(self.parameters()); return self.kept",
            ),
        ),
    ],
)
def test_what_a_trainer_makes_anew_is_weighed_once(in_turn, tmp_path, name, edit):
    first, second = in_turn(with_edits(name, tmp_path, edit), "", "")
    assert second.script_start == 1
    assert second.memory.optimizer_bytes == first.memory.optimizer_bytes
    assert second.memory.after_init_bytes == pytest.approx(first.memory.after_init_bytes, rel=0.03)
    if name == "with_trainer":  # its examples take 500 kB
        assert first.memory.after_init_bytes < 500_000 + 1.5 * first.memory.weights_bytes
