"""One trial on several ranks."""

import math
import subprocess
import sys

import pytest
import torch

from sweep.commands.grid import run_grid
from sweep.config.request import Request
from sweep.launch.devices import Device, claim
from sweep.launch.progress import Progress
from tests.command_line import LLAMA, QUICK, is_alive, rows, workload


@pytest.mark.parametrize("batching", ["batch_size=3", "token_budget=20"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_ranks_give_one_processs_step(measure, tmp_path, kind, batching):
    def step(name, *overrides):
        spy = workload("spying", path=tmp_path / name)
        record = measure(*spy, "global_batch_size=12", "grad_clip=null", *overrides)
        assert record.status == "ok", record.message
        return record, torch.load(tmp_path / name)

    alone, expected = step("alone", "batch_size=12")
    shared, actual = step("shared", batching, f"parallel={kind}", "parallel.world_size=2")
    assert shared.first_loss == pytest.approx(alone.first_loss, rel=1e-5)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    assert shared.per_step("samples") == 12
    assert shared.per_step("tokens") == pytest.approx(alone.per_step("tokens"), rel=0.05)


@pytest.mark.parametrize("options", [(), ("parallel.reshard=false", "parallel.reduce_each=false")])
def test_sharded_gradients_in_bf16_match_one_processs(measure, tmp_path, options):
    def gradients(name, *overrides):
        batch = ("global_batch_size=12", "batch_size=3", "grad_clip=null", "precision=bf16")
        record = measure(*workload("spying", path=tmp_path / name), *batch, *overrides)
        assert record.ok, record.message
        return torch.cat([each.flatten() for each in torch.load(tmp_path / name)])

    expected, actual = gradients("alone"), gradients("shared", "parallel=fsdp", *options)
    assert actual.dtype == torch.float32
    assert (actual - expected).norm() < 2 * torch.finfo(torch.bfloat16).eps * expected.norm()


def test_an_adapter_trains_under_fsdp_as_in_one_process(measure):
    base = (*LLAMA, "model.lora.r=4", "precision=bf16", "optimizer.lr=0.02", "measure.steps=6")
    batch = ("batch_size=2", "global_batch_size=8")
    alone, fsdp = (measure(*base, *batch, f"parallel={kind}") for kind in ("none", "fsdp"))
    assert fsdp.last_loss == pytest.approx(alone.last_loss, rel=2e-3), fsdp.message
    assert alone.last_loss < 0.99 * alone.first_loss
    assert fsdp.memory.weights_bytes == pytest.approx(alone.memory.weights_bytes / 2, rel=0.02)


@pytest.mark.slow
def test_a_large_model_gets_all_its_weights_layer_by_layer(measure):
    wide = ("model.config.vocab_size=66000", "model.config.hidden_size=512", "seq_len=4")
    lean = ("optimizer=sgd", "batch_size=1", "measure.steps=1", "measure.warmup_steps=0")
    record = measure(*LLAMA, *wide, *lean, "parallel=fsdp")
    assert record.facts.parameters > 2**26, record.message
    assert record.first_loss == pytest.approx(math.log(66000), rel=0.03), record.message


def test_adafactor_cannot_be_sharded(measure):
    record = measure(*workload("linear"), "parallel=fsdp", "optimizer=adafactor")
    assert (record.status, "parallel=ddp" in record.message) == ("unsupported", True)


@pytest.mark.parametrize("model", [("seq_len=16",), LLAMA], ids=["gpt", "llama"])
def test_fsdp_halves_each_ranks_state(measure, model):
    base = (*model, "batch_size=2", "global_batch_size=8", "fused_loss=true", "measure.steps=3")
    alone, ddp, fsdp = (measure(*base, f"parallel={kind}") for kind in ("none", "ddp", "fsdp"))
    for record in (ddp, fsdp):
        assert record.first_loss == pytest.approx(alone.first_loss, rel=1e-5), record.message
        assert record.last_loss == pytest.approx(alone.last_loss, rel=1e-4)
    assert ddp.memory.optimizer_bytes == alone.memory.optimizer_bytes
    assert fsdp.memory.optimizer_bytes == pytest.approx(alone.memory.optimizer_bytes / 2, rel=0.01)


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("oom", "oom", "Rank 1: Out of memory in forward"),
        ("segfault", "error", "Rank 1: The worker crashed with SIGSEGV"),
        ("hang", "timeout", "Not done after"),
    ],
)
def test_one_failing_rank_ends_all_and_gives_its_cause(measure, tmp_path, fault, status, words):
    faulty = workload("faulty", fault=fault, rank=1, pids=tmp_path / "pids")
    record = measure(*faulty, "parallel=ddp", *["timeout=8"] * (fault == "hang"))
    assert record.status == status
    assert words in record.message
    assert measure(*workload("linear")).ok
    assert not any(is_alive(int(pid)) for pid in (tmp_path / "pids").read_text().split())


def test_ranks_only_share_cards_of_one_kind():
    cards = ["H100", "A100", "H100", "A100"]
    devices = [Device(f"cuda:{index}", str(index), card) for index, card in enumerate(cards)]
    assert claim(devices, set(), 2) == [devices[0], devices[2]]
    assert claim(devices, {devices[0]}, 2) == [devices[1], devices[3]]
    assert claim(devices, set(), 3) is None


@pytest.mark.slow
def test_torchrun_starts_the_ranks_of_a_scaling_sweep(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    grid = ["--multirun", "parallel=ddp", "parallel.world_size=1,2,4", f"out={tmp_path}"]
    subprocess.run([*torchrun, *local, "-m", "sweep", *QUICK, "seq_len=16", *grid], check=True)
    table = rows(tmp_path)
    assert list(table.status) == ["ok", "ok", "unsupported"]
    assert list(table.tokens_per_step[:2]) == [128, 256]
    assert "Efficiency" in (tmp_path / "report.md").read_text()
    assert (tmp_path / "plots/scaling.png").exists()


def test_each_device_runs_one_trial_at_a_time_beside_the_others(
    shared_launcher, launcher, tmp_path, monkeypatch
):
    two = [Device(f"cpu:{index}", str(index), "card") for index in range(2)]
    monkeypatch.setattr(launcher, "devices_for", lambda spec: two)
    monkeypatch.setattr(launcher, "slots", 1)  # put back afterwards
    paths = [tmp_path / name for name in "abc"]
    timed = workload("timestamped", path=",".join(map(str, paths)))
    run_grid(Request([*QUICK, *timed, "measure.steps=60", f"out={tmp_path}/run"]), Progress())
    assert set(rows(tmp_path / "run").status) == {"ok"}
    a, b, c = ([float(time) for time in path.read_text().split()] for path in paths)
    assert max(a[0], b[0]) < min(a[-1], b[-1]) < c[0]
