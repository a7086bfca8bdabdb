"""Results that would look right and be wrong, work that would be lost, and raw tracebacks."""

import json
import os
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F

import sweep as package
from sweep.base.errors import Unsupported
from sweep.launch.progress import Progress
from sweep.loop.measuring.flops import utilization
from sweep.loop.runner import Runner
from sweep.runs.coordinator import Coordinator
from sweep.search.checking.proof import tolerance
from sweep.search.checking.same_maths import differences
from tests.command_line import LLAMA, QUICK, ROOT, SENTENCES, start, sweep, workload
from tests.conftest import trial_of
from tests.speed.test_maths import assert_same, gradients

SHAPE = "num_hidden_layers:2,hidden_size:32,num_attention_heads:2,num_key_value_heads:2"
MIXTRAL = (
    "model=hf",
    f"model.config={{model_type:mixtral,{SHAPE},intermediate_size:64,vocab_size:256,"
    "num_local_experts:4,output_router_logits:true,router_aux_loss_coef:1.0}",
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_checkpointing_updates_running_statistics_once(build):
    model = workload("flawed", flaw="none")
    plain, recomputed = build(*model), build(*model, "activation_checkpointing=true")
    assert_same(gradients(recomputed, steps=2), gradients(plain, steps=2))
    torch.testing.assert_close(recomputed.caller.state_dict(), plain.caller.state_dict())


def test_a_routers_loss_leaves_padding_out(build):
    data = (*MIXTRAL, *SENTENCES, "seq_len=256")
    tight, wide = (gradients(build(*data, f"data.pad_multiple={n}")) for n in (1, 256))
    assert_same(wide, tight)
    with pytest.raises(Unsupported, match="router's loss"):
        build(*data, "data.batching=pack")


def test_a_model_that_does_not_shift_its_labels_still_predicts_the_next_token(build):
    shape = "d_model:16,decoder_layers:1,decoder_attention_heads:2,decoder_ffn_dim:16,dropout:0.0"
    config = f"model.config={{model_type:bart,{shape},vocab_size:64}}"
    training = build("model=hf", "model.task=causal-lm", config, "seq_len=8")
    ids = next(training.feed.steps()).batch.data["input_ids"]
    logits = training.caller.model(input_ids=ids).logits
    expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    assert gradients(training)[0] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_the_check_of_the_maths_measures_what_rounding_alone_does(launcher, tmp_path, device):
    run = Coordinator(tmp_path, launcher, {}, Progress(quiet=True))
    trial = trial_of(f"device={device}")
    plain, again, noisy = (run.ask(trial, "", kind=k) for k in ("gradients", "gradients", "noise"))
    moved = differences(noisy, plain)["gradients"]
    assert 10 * differences(again, plain)["gradients"] < moved < tolerance(plain)


def test_an_adapters_measured_rounding_is_about_its_distance_from_fp32(launcher, tmp_path):
    run = Coordinator(tmp_path, launcher, {}, Progress(quiet=True))
    adapter = (*LLAMA, "model.lora.r=4", "model.lora.target_modules=all-linear")
    half, exact = (trial_of(*adapter, f"precision={name}") for name in ("bf16", "fp32"))
    rounded = run.ask(half, "", kind="gradients")
    noise = differences(run.ask(half, "", kind="noise"), rounded)["gradients"]
    error = differences(run.ask(exact, "", kind="gradients"), rounded)["gradients"]
    assert error / 3 < noise < error * 3


@pytest.mark.gpu
def test_the_untouched_models_sums_in_16_bits_are_not_held_against_a_winner(launcher, tmp_path):
    run = Coordinator(tmp_path, launcher, {}, Progress(quiet=True))
    shape = ("model.vocab_size=51865", "model.width=768", "seq_len=128", "batch_size=8")
    plain, fused = (
        trial_of(*shape, "device=cuda", "precision=bf16", f"fused_loss={value}")
        for value in ("false", "true")
    )
    untouched, ours = (run.ask(each, "", kind="gradients") for each in (plain, fused))
    noise = differences(run.ask(plain, "", kind="noise"), untouched)["gradients"]
    assert differences(ours, untouched)["gradients"] < tolerance(untouched, noise)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_loses_its_causal_mask_gets_eager_attention(build, monkeypatch, device):
    attend = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *qkv, **_: attend(*qkv))
    training = build(*MIXTRAL, "seq_len=8", f"device={device}")
    assert "so it uses eager attention" in training.built.warnings["sees_ahead"]
    first, other = training.caller.model(torch.tensor([[5, 6], [5, 7]], device=device)).logits[:, 0]
    torch.testing.assert_close(first, other)


def test_an_encoder_that_is_trained_as_a_decoder_gets_a_warning(build):
    shape = "hidden_size:16,num_hidden_layers:1,num_attention_heads:2,initializer_range:0.2"
    bert = ("model=hf", "model.task=causal-lm", f"model.config={{model_type:bert,{shape}}}")
    assert "would learn to copy" in build(*bert, "seq_len=8").built.warnings["sees_ahead"]
    assert not build(*bert, "seq_len=8", "model.config.is_decoder=true").built.warnings


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("experts", [1, 4])
def test_mfu_counts_the_experts_that_a_token_visits(measure, device, experts):
    settings = (f"model.config.num_experts_per_tok={experts}", "seq_len=32", "peak_tflops=1")
    record = measure(*MIXTRAL, *settings, f"device={device}", "precision=bf16", "measure.steps=1")
    weights = 2 * (4 * 32 * 32 + 4 * 32 + experts * 3 * 32 * 64) + 32 * 256
    flops = 6 * weights + 12 * 2 * 32 * 32
    assert record.mfu * 1e12 / record.rate == pytest.approx(flops, rel=0.01)


def test_counting_flops_keeps_no_activations(build):
    shape = (
        "{model_type:bert,num_hidden_layers:8,hidden_size:96,intermediate_size:96,vocab_size:64}"
    )
    assembly = build("model=hf", f"model.config={shape}", "seq_len=128", "peak_tflops=1")
    meter, runner = assembly.meter, Runner(assembly)
    blocks, found = [runner.block(assembly.feed.steps(), 1).block], []
    step = meter.watch(lambda: runner.block(assembly.feed.steps(), 1))
    counting = meter.watch(lambda: found.append(utilization(assembly, blocks)))
    assert found[0] > 0
    assert counting < step / 2


def test_an_operation_of_unknown_work_gives_no_mfu(measure):
    record = measure(*workload("flawed", flaw="lstm"), "peak_tflops=1")
    assert (record.status, record.mfu) == ("ok", None)


def test_a_loss_that_reaches_no_parameter_is_an_error(measure):
    assert "No parameter gets a gradient" in measure(*workload("flawed", flaw="detached")).message


def test_a_dataset_that_runs_out_is_an_error(measure, tmp_path):
    settings = (*workload("running_out"), "batch_size=8", "train.steps=200")
    record = measure(*settings, role="train", folder=tmp_path / "a")
    assert (record.status, record.phase) == ("error", "data")
    assert record.message.startswith("At step 51: RuntimeError: The dataset ran out")


def test_a_crash_in_evaluation_keeps_the_steps_before_it(measure, tmp_path):
    model = workload("flawed", flaw="evaluation")
    record = measure(*model, "train.steps=3", role="train", folder=tmp_path / "a")
    assert (record.status, record.phase, record.training.steps) == ("error", "evaluation", 3)
    assert (tmp_path / "a/checkpoints/step-00000003").is_dir()


def test_each_unused_setting_is_named(measure):
    warning = measure(*workload("linear"), "seq_len=8", "data.workers=1").warnings["unused_setting"]
    assert "seq_len=8" in warning
    assert "data.workers" in warning


def test_a_damaged_record_is_warned_of_and_costs_no_answer(command, tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "run")
    best = {path: path.read_bytes() for path in folder.glob("best.*")}
    for path in folder.glob("trials/*.json"):
        if json.loads(path.read_text())["role"] == "confirm":
            path.write_text("{")
    assert "A damaged record leaves the study without a winner" in command("report", folder)
    assert {path: path.read_bytes() for path in folder.glob("best.*")} == best
    with pytest.warns(UserWarning, match="is damaged"):
        package.load(folder)


def test_a_short_measurement_and_an_ambiguous_threshold_are_said(command, tmp_path):
    output = command(*QUICK, *workload("linear"), "measure.steps=4", f"out={tmp_path}")
    assert "timed for at most 4 steps" in output
    assert "0.5 is read as 50%" in command("compare", tmp_path, tmp_path, "--threshold", "0.5")


@pytest.mark.parametrize(
    ("name", "text", "words", "message"),
    [
        ("a.yaml", "report:\n  target_tokens: &a [1, *a]", "{}", "refers to itself"),
        ("a.yaml", "a: " + "[" * 2000 + "]" * 2000, "{}", "nested too deeply"),
        (
            "a.json",
            '{"model_type":"llama","hidden_size":32.0}',
            "model=hf model.name={}",
            "hidden_size",
        ),
    ],
    ids=["circle", "deep", "type"],
)
def test_a_bad_file_gets_one_line(command, tmp_path, name, text, words, message):
    (tmp_path / name).write_text(text)
    output = command(*words.format(tmp_path / name).split(), f"out={tmp_path}/run", status=2)
    assert message in output.splitlines()[-1]


def test_a_closed_pipe_a_full_disk_and_an_ascii_terminal_give_no_traceback(tmp_path):
    words = ("-m", *QUICK, *workload("linear"), "batch_size=1,2", f"out={tmp_path}")
    with start(*words, stderr=subprocess.STDOUT) as run:
        run.stdout.close()
    assert list(package.load(tmp_path).status) == ["ok", "ok"]
    with open("/dev/full", "w") as full:
        errors = start("--cfg", "job", stdout=full).communicate()[1]
    assert errors.startswith("Error: Cannot write the output")
    assert "Fastest" in sweep("report", tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
