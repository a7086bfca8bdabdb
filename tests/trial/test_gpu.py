"""What only a GPU can show."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch

from sweep.base.host import only_gpus
from sweep.speed.kernels import linear_cross_entropy as kernels
from sweep.trial.memory.nvml import Nvml
from tests.command_line import LLAMA, QUICK, ROOT, SENTENCES, rows, start, sweep, wait_for, workload
from tests.speed.test_maths import assert_same, head_case

pytestmark = pytest.mark.gpu
GPU = ("device=cuda", "precision=auto")
GIB = 2**30


def on_the_card():
    return Nvml(str(torch.cuda.get_device_properties(0).uuid)).process_bytes()


def test_the_cap_covers_the_whole_process(measure):
    hungry = (*GPU, *workload("paced", mib_each=256), "memory_cap=3GiB")
    fits, too_large = measure(*hungry, "batch_size=4"), measure(*hungry, "batch_size=11")
    memory = fits.memory
    assert (fits.status, fits.precision, memory.kind) == ("ok", "bf16", "process"), fits.message
    assert 0.2 * GIB < memory.context_bytes < GIB < memory.allocated_bytes <= memory.reserved_bytes
    assert memory.peak_bytes == memory.reserved_bytes + memory.context_bytes
    assert too_large.status == "oom"  # 2.75 GiB of tensors, and the context


@pytest.mark.parametrize(
    "settings",
    [
        "precision=fp16 fused_loss=true",
        "precision=bf16-true fused_loss=true",
        "precision=tf32 fused_loss=true profile=true",
        "precision=fp8 precision.fp8_width=64 compile=blocks",
        "optimizer=muon allocator=expandable",
        "optimizer=adafactor",
        "optimizer=adamw-8bit",
        "model.lora.r=4",
        "devices=all compile=blocks profile=true",
        "parallel=ddp parallel.world_size=1 compile=blocks-reduce-overhead accumulation=2",
        "parallel=fsdp parallel.world_size=1 compile=true fused_loss=true accumulation=2",
        "parallel=fsdp parallel.world_size=1 compile=blocks activation_checkpointing=true",
    ],
)
def test_a_setting_trains(measure, settings):
    record = measure(*LLAMA, *GPU, "measure.steps=20", *settings.split())
    assert record.status == "ok", record.message + record.traceback
    assert record.last_loss < record.first_loss
    assert record.mfu is None or 0 < record.mfu < 1
    assert not record.warnings.keys() & {"recompiled", "graphs_skipped", "memory_growth"}


@pytest.mark.parametrize(
    "batching",
    ["data.batching=pack", "token_budget=1024", "data.workers=2"],
)
def test_real_data_trains_compiled(measure, batching):
    data = (*SENTENCES, "seq_len=256", "global_batch_size=16", batching)
    record = measure(*LLAMA, *GPU, *data, "compile=blocks", "fused_loss=true")
    assert record.status == "ok", record.message + record.traceback
    assert "recompiled" not in record.warnings


def test_a_slow_loader_starves_the_gpu(measure):
    record = measure(*GPU, *workload("loaded", seconds=0.02))
    assert max(record.phase_seconds, key=record.phase_seconds.get) == "data"


def test_another_process_on_the_gpu_is_reported(measure):
    code = "import torch; x = torch.ones(2**28, device='cuda'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as other:
        other.stdout.readline()
        record = measure(*GPU, *workload("linear"))
        other.kill()
    assert "shared_gpu" in record.warnings
    assert record.peak_bytes < GIB  # its memory is not counted as ours


def test_everything_works_without_nvml(tmp_path):
    (tmp_path / "pynvml.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    sweep(*QUICK, *GPU, f"out={tmp_path}/run", env=os.environ | {"PYTHONPATH": path})
    (row,) = rows(tmp_path / "run").itertuples()
    assert "no_nvml" in row.warnings
    assert row.peak_memory_gib > row.reserved_gib > 0


def test_cuda_visible_devices_is_honoured(tmp_path):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert "sees 0 GPUs" in sweep(*QUICK, *GPU, f"out={tmp_path}", env=hidden, status=2)


def test_a_killed_run_holds_no_gpu_memory(tmp_path):
    pids = tmp_path / "pids"
    run = start(*QUICK, *GPU, *workload("faulty", fault="hang", pids=pids), f"out={tmp_path}/run")
    wait_for(lambda: pids.exists() and pids.read_text().endswith("\n"))
    worker = int(pids.read_text().split()[0])
    assert worker in on_the_card()
    run.send_signal(signal.SIGKILL)
    time.sleep(2)
    assert worker not in on_the_card()


def test_when_nothing_fits_the_study_says_what_is_needed(tmp_path):
    hungry = (*workload("paced", mib_each=2048), "memory_cap=2GiB", "global_batch_size=2")
    fixed = ("compile=false", "allocator=default")
    output = sweep("tune", *QUICK, *GPU, *hungry, *fixed, f"out={tmp_path}", status=1)
    assert float(re.search(r"batch_size=1 .*, needs ([\d.]+) GiB", output)[1]) > 2.2


@pytest.mark.parametrize(
    "settings", ["compile=blocks-reduce-overhead", "parallel=fsdp", "parallel=ddp"]
)
def test_training_resumes(measure, tmp_path, settings):
    def train(folder, steps):
        overrides = (*GPU, settings, "parallel.world_size=1", f"train.steps={steps}")
        data = (*SENTENCES, "seq_len=256", "data.batching=pack", "train.eval_every=5")
        record = measure(*overrides, *data, "fused_loss=true", role="train", folder=folder)
        assert record.status == "ok", record.message + record.traceback
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    train(tmp_path / "broken", 8)
    assert train(tmp_path / "broken", 16) == pytest.approx(train(tmp_path / "whole", 16), rel=2e-3)


@pytest.mark.gpu
def test_a_script_is_held_to_the_cap_and_keeps_its_peak_through_a_reset(measure_script):
    code = (
        "import torch; m = torch.nn.Linear(64, 64).cuda(); o = torch.optim.AdamW(m.parameters())\n"
        "s = torch.amp.GradScaler()\n"
        "while True:\n"
        "  with torch.autocast('cuda'): loss = m(torch.ones(8, 64, device='cuda')).sum()\n"
        "  torch.empty(2**31, dtype=torch.uint8, device='cuda'); torch.cuda.empty_cache()\n"
        "  torch.cuda.reset_peak_memory_stats(); o.zero_grad()\n"
        "  s.scale(loss).backward(); s.step(o); s.update()"
    )
    command = [sys.executable, "-c", code]
    record = measure_script(command, "device=cuda", "optimizer.fused=true")
    assert record.ok, record.message + record.traceback
    assert record.per_step("samples") == 8
    assert 2**31 < record.peak_bytes < 2**32
    assert measure_script(command, "device=cuda", "memory_cap=2GiB").status == "oom"


@pytest.mark.parametrize("settings", ["scheduler=cosine", "optimizer=muon", "precision=fp16"])
def test_a_replayed_step_trains_as_an_eager_one_does(measure, tmp_path, settings):
    def losses(name):
        overrides = (*GPU, settings, "accumulation=2", "train.steps=12", "train.eval_every=5")
        data, folder = ("seq_len=64", "optimizer.lr=0.003"), tmp_path / name
        record = measure(*overrides, *data, f"cuda_graph={name}", role="train", folder=folder)
        assert record.status == "ok", record.message + record.traceback
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    eager = losses("false")
    assert eager[-1] < eager[0]
    assert losses("true") == pytest.approx(eager, rel=1e-3)


def test_a_step_that_waits_for_the_gpu_cannot_be_replayed(measure):
    record = measure(*GPU, *workload("waiting"), "cuda_graph=true")
    assert (record.status, ".item()" in record.message) == ("unsupported", True), record.message


def test_a_model_that_counts_in_python_cannot_be_replayed(measure):
    record = measure(*GPU, *workload("unnamed_parts", stateful=True), "cuda_graph=true")
    assert (record.status, "`calls`" in record.message) == ("unsupported", True), record.message
    assert measure(*GPU, *workload("unnamed_parts"), "cuda_graph=true", "fused_loss=true").ok


def test_a_real_run_may_pass_the_cap_and_use_another_attention_kernel_late(tmp_path):
    code = """
import torch, torch.nn.functional as F
class Attention(torch.nn.Linear):
    def forward(self, x, mask=None):
        return F.scaled_dot_product_attention(*[super().forward(x)] * 3, attn_mask=mask)
model = Attention(64, 64).cuda().bfloat16()
x, optimizer = torch.ones(2, 2, 64, 64).to(model.weight), torch.optim.AdamW(model.parameters())
for step in range(20):
    (loss := model(x).sum()).backward()
    optimizer.step()
    if step == 10:
        with torch.no_grad():
            model(x, torch.ones(64, 64, dtype=torch.bool, device="cuda"))
            torch.empty(2**32, dtype=torch.uint8, device="cuda")
print("ended with", torch.cuda.memory_reserved() // 2**30, "GiB and", loss.grad_fn.next_functions)
"""
    settings = ("memory_cap=2GiB", "attention=flash", "allocator=expandable")
    output = sweep("train", *settings, "--", sys.executable, "-c", code, cwd=tmp_path)
    assert re.search("ended with 0 GiB and .*FlashAttention", output)
    assert "which is over the cap" in output


def test_a_model_that_compiles_again_while_it_is_recorded_says_so(measure):
    """transformers 5.17 makes other masks then."""
    record = measure(*GPU, *LLAMA, "compile=blocks", "cuda_graph=true")
    assert record.ok or "must compile again" in record.message, record.message


@pytest.mark.parametrize("compiled", ["compile=false", "compile=true"])
def test_a_study_replays_a_small_model_and_checks_its_maths(tmp_path, compiled):
    vision = ("model=custom", f"model.factory={ROOT}/examples/vision.py:build")
    fixed = (compiled, "batch_size=8", "accumulation=1", "tune.repeats=1", "data.workers=0")
    output = sweep("tune", *QUICK, *GPU, *vision, *fixed, "cuda_graph=true", f"out={tmp_path}")
    assert "Proof: the same over" in output


def test_memory_over_a_step_and_by_module(measure):
    record = measure(*GPU, *workload("unnamed_parts"), "accumulation=3", "profile=true")
    phases = [each for each in record.step_memory if each.phase != "loss"]
    assert [each.phase for each in phases] == [*["forward", "backward"] * 2, "optimizer"]
    assert max(each.peak_bytes for each in phases) == pytest.approx(
        record.memory.allocated_bytes, rel=0.1
    )
    blocks = next(each for each in record.modules if each.name == "blocks.*")
    assert blocks.saved_bytes == pytest.approx(4 * 2 * 8 * 256 * 512 * 2, rel=0.05)
    assert min(blocks.forward_seconds, blocks.backward_seconds) > 0


def test_the_users_allocator_settings_stay():
    code = (
        "import torch; from sweep.speed import allocator; from sweep.base.undo import Undo\n"
        "allocator.apply('expandable', torch.device('cuda'), Undo())\n"
        "torch.ones(1, device='cuda')\n"
        "s = torch.cuda.memory._snapshot()['allocator_settings']\n"
        "print(s['expandable_segments'], s['garbage_collection_threshold'])"
    )
    own = os.environ | {"PYTORCH_ALLOC_CONF": "garbage_collection_threshold:0.5"}
    own.pop("PYTORCH_CUDA_ALLOC_CONF", None)
    assert subprocess.check_output([sys.executable, "-c", code], env=own).split() == [
        b"True",
        b"0.5",
    ]


def test_two_ranks_on_one_gpu_are_refused_at_once(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = [*torchrun, *local, "-m", "sweep", *QUICK, *GPU, "parallel=ddp", f"out={tmp_path}"]
    one_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": only_gpus([0])}
    done = subprocess.run(words, env=one_gpu, capture_output=True, text=True, timeout=150)
    assert "Ranks 0 and 1 would share one GPU" in done.stderr


@pytest.mark.parametrize("width", [64, 2048], ids=["narrow", "wide"])
def test_the_fused_loss_takes_its_general_path_where_no_kernel_launches(monkeypatch, width):
    from triton.runtime import JITFunction, OutOfResources

    def refuse(*_, **__):
        raise OutOfResources(200_000, 65_536, "shared memory")

    hidden, weight, targets = head_case("plain", 300, width, 9001, "cuda")

    def step():
        loss = kernels.linear_cross_entropy(hidden, weight, None, targets, -100, torch.bfloat16)
        grads = torch.autograd.grad(loss, [hidden, weight])
        return loss.item(), torch.cat([each.flatten() for each in grads])

    expected = step()
    assert not kernels._REFUSED
    monkeypatch.setattr(kernels, "_REFUSED", set())
    monkeypatch.setattr(JITFunction, "run", refuse)
    with pytest.warns(UserWarning, match="general path"):
        assert_same(step(), expected, 1e-2)
