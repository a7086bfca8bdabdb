"""The real run."""

import json
import pickle
import shutil
import signal

import psutil
import pytest
import torch

from tests.command_line import LLAMA, QUICK, SENTENCES, records, start, sweep, wait_for, workload

RANDOM = (*workload("loaded"), "scheduler=cosine", "scheduler.warmup_steps=5", "accumulation=2")


def logged(folder):
    path = folder / "metrics.jsonl"
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def losses(folder):
    return [(line["step"], line["loss"], line["lr"]) for line in logged(folder)]


@pytest.mark.parametrize(
    "settings",
    [
        "seed=1",
        "data.workers=2 precision=fp16",
        "optimizer=muon",
        "parallel=ddp",
        "parallel=fsdp",
    ],
)
def test_a_run_goes_on_from_a_checkpoint_as_if_unbroken(measure, tmp_path, settings):
    overrides = (*RANDOM, *settings.split(), "train.steps=20", "train.checkpoint_every=8")
    overrides += ("train.eval_every=6",)
    record = measure(*overrides, role="train", folder=tmp_path)
    assert record.status == "ok", record.message + record.traceback
    unbroken = losses(tmp_path)
    assert [step for step, _, _ in unbroken] == list(range(1, 21))
    kept = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert kept == ["step-00000016", "step-00000020"]
    shutil.rmtree(tmp_path / "checkpoints" / kept[1])
    resumed = measure(*overrides, role="train", folder=tmp_path)
    assert resumed.status == "ok", resumed.message + resumed.traceback
    assert resumed.first_loss is None  # it did not begin at the beginning
    assert losses(tmp_path) == unbroken


@pytest.mark.slow
def test_kill_and_sigterm_lose_no_step_and_repeat_none(measure, tmp_path):
    overrides = (*RANDOM, "train.steps=400", "train.checkpoint_every=7", "train.eval_every=50")
    measure(*overrides, role="train", folder=tmp_path / "whole")
    out = tmp_path / "broken"
    command = ("train", *QUICK, *overrides, f"out={out}")

    run = start(*command)
    wait_for(lambda: len(logged(out)) > 30)
    (worker,) = psutil.Process(run.pid).children()[0].children()
    while True:  # catch it in the middle of a checkpoint
        worker.suspend()
        wait_for(lambda: worker.status() == psutil.STATUS_STOPPED)
        if (out / "checkpoints/unfinished").exists():
            break
        worker.resume()
    run.kill()
    run.communicate()

    done, run = len(logged(out)), start(*command)
    wait_for(lambda: len(logged(out)) > done + 10)
    run.send_signal(signal.SIGTERM)
    assert "with a checkpoint" in "".join(run.communicate())
    assert run.returncode == 130
    assert (out / f"checkpoints/step-{len(logged(out)):08d}").is_dir()

    assert "Trained: 400 steps" in sweep(*command)
    assert losses(out) == losses(tmp_path / "whole")


@pytest.mark.slow
def test_real_text_lowers_the_validation_loss_and_tensorboard_sees_it(measure, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logs = ("train.tensorboard=true", "train.histogram_every=30", "train.eval_every=20")
    overrides = (*SENTENCES, "optimizer.lr=3e-3", "train.steps=60", *logs)
    assert measure(*overrides, role="train", folder=tmp_path).ok
    lines = logged(tmp_path)
    first, _, last = (line for line in lines if "eval_loss" in line)
    assert last["eval_loss"] < 0.9 * first["eval_loss"]
    assert last["sample"][:2] in ("Th", "A ", "Ea")
    assert last["epoch"] == pytest.approx(60 * 8 / 190)  # ten of the 200 examples are held out
    assert all(0 < line["data_seconds"] < line["step_seconds"] for line in lines)
    board = EventAccumulator(str(tmp_path / "tensorboard"), {"histograms": 0}).Reload()
    assert [e.value for e in board.Scalars("loss")] == pytest.approx([x["loss"] for x in lines])
    assert [event.step for event in board.Histograms("body.norm.weight")] == [30, 60]


def test_a_token_target_ends_the_run_and_the_schedule(measure, tmp_path):
    schedule = ("scheduler=linear", "scheduler.warmup_steps=2", "scheduler.start=0.5")
    measure("seq_len=16", "train.tokens=1250", *schedule, role="train", folder=tmp_path)
    lines = logged(tmp_path)
    assert [line["tokens"] for line in lines[-2:]] == [1152, 1280]
    shares = [0.5, 0.75, *(1 - step / 8 for step in range(8))]
    assert [line["lr"] for line in lines] == pytest.approx([3e-4 * share for share in shares])


def test_a_run_without_a_dataset_warns_and_its_command_trains(tmp_path):
    output = sweep("train", *QUICK, *workload("linear"), "train.steps=6", f"out={tmp_path}")
    assert "repeats those batches" in " ".join(output.split())
    assert records(tmp_path)[0]["command"].startswith("python -m sweep train ")


def test_named_losses_and_metrics_are_logged(measure, tmp_path):
    example = ("model=custom", "model.factory=examples/two_losses.py:build")
    measure(*example, "train.steps=3", role="train", folder=tmp_path)
    names = {"reconstruction", "classification", "accuracy", "eval_accuracy", "eval_seconds"}
    assert names <= logged(tmp_path)[-1].keys()


@pytest.mark.parametrize("kind", ["none", "fsdp"])
def test_a_hugging_face_model_is_saved_for_from_pretrained(measure, tmp_path, kind):
    from transformers import AutoModelForCausalLM

    overrides = (*LLAMA, f"parallel={kind}", "fused_loss=true", "train.steps=2")
    record = measure(*overrides, "train.save_pretrained=true", role="train", folder=tmp_path)
    assert record.status == "ok", record.message + record.traceback
    model, info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "pretrained", output_loading_info=True
    )
    assert not info["missing_keys"]
    assert not torch.equal(model.model.norm.weight, torch.ones(64))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(("kind", "file"), [("none", "rank-0.pt"), ("ddp", "shards/.metadata")])
def test_loading_a_checkpoint_executes_nothing(measure, tmp_path, kind, file):
    overrides = (*workload("linear"), f"parallel={kind}")
    measure(*overrides, "train.steps=2", role="train", folder=tmp_path)
    path, trap = tmp_path / "checkpoints/step-00000002" / file, Trap(tmp_path / "ran")
    torch.save(trap, path) if kind == "none" else path.write_bytes(pickle.dumps(trap))
    record = measure(*overrides, "train.steps=4", role="train", folder=tmp_path)
    assert "more than data" in record.message
    assert not (tmp_path / "ran").exists()
