"""Machines that the tests do not run on. Their parts are faked as their libraries present them."""

import io
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from sweep.base.errors import BadInput
from sweep.base.host import only_gpus
from sweep.base.sizes import GIB
from sweep.base.undo import Undo
from sweep.launch.cluster.torchrun import Member, TorchrunLauncher
from sweep.launch.launcher import Launch
from sweep.loop.measuring.flops import peak_tflops
from sweep.speed import allocator
from sweep.trial import environment
from sweep.trial.channel import Channel
from sweep.trial.memory import meters as memory
from sweep.trial.memory import nvml
from sweep.trial.order import WorkOrder
from tests.command_line import QUICK, ROOT, rows, script, workload
from tests.conftest import trial_of


def machine_with(*cards):
    gpus = [{"name": name, "uuid": str(n), "bytes": 80 * GIB} for n, name in enumerate(cards)]
    return {"cpu": "some CPU", "threads": 1, "torch": "2.11.0", "gpus": gpus}


def test_each_kind_of_card_compiles_once_and_all_cards_share_its_cache(launcher, monkeypatch):
    orders = []

    class Done:
        workers, phase, started, followed = (SimpleNamespace(fields={}),), "", 0, False

        def __init__(self, server, ranks, log, seconds, waiting):
            orders.extend(ranks)

        def is_over(self):
            return True

        def outcomes(self):
            return [{"status": "ok", "rank": 0}]

    monkeypatch.setattr("sweep.launch.local.Supervisor", Done)
    monkeypatch.setattr(launcher, "machine", machine_with("H100", "H100", "A100"))
    monkeypatch.setattr(launcher, "slots", 3)
    spec = trial_of("device=auto", "devices=all", "compile=true").spec

    def launch(kind):
        return Launch(order=WorkOrder(kind=kind), spec=spec, label="", log=None, seconds=1)

    list(launcher.compile_ahead([launch("compile")]))
    list(launcher.run(launch("trial") for _ in range(3)))
    assert [order.visible_gpus for order in orders] == [(0,), (2,), (0,), (1,), (2,)]
    assert {order.device for order in orders} == {"cuda:0"}  # the number is in the cache's key
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-abc,6")
    assert only_gpus([1, 2]) == "GPU-abc,6"


def test_two_ranks_may_not_share_a_gpu():
    leader = TorchrunLauncher.__new__(TorchrunLauncher)
    members = [Member(rank=n, size=2, local_rank=n, local_size=2) for n in (0, 1)]
    spec = trial_of("device=cuda", "parallel=ddp").spec
    leader._machines = dict.fromkeys(members, machine_with("H100", "H100"))
    leader._refuse_a_shared_gpu(spec)
    leader._machines = dict.fromkeys(members, machine_with("H100"))
    with pytest.raises(BadInput, match="Ranks 0 and 1 would share one GPU"):
        leader._refuse_a_shared_gpu(spec)


def test_ranks_meet_where_the_hosts_name_does_not_resolve(tmp_path):
    apart = ["unshare", "--net", "--uts", "sh", "-ec"]
    setup = "hostname nowhere.invalid; ip link set lo up"
    if not shutil.which("unshare") or subprocess.run([*apart, setup]).returncode:
        pytest.skip("needs the right to make namespaces")
    words = (*QUICK, *workload("linear"), "parallel=ddp", f"out={tmp_path}")
    command = [*apart, f'{setup}; exec "$@"', "sh", sys.executable, "-m", "sweep", *words]
    subprocess.run(command, check=True, capture_output=True)
    assert list(rows(tmp_path).world_size) == [2]


def test_an_old_driver_is_named_and_the_cpu_still_works(command, launcher, monkeypatch, tmp_path):
    def too_old(index):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    with monkeypatch.context() as old:
        old.setattr(torch.cuda, "device_count", lambda: 1)
        old.setattr(torch.cuda, "get_device_properties", too_old)
        old.setattr(torch.version, "cuda", "13.0")
        old.setattr(environment, "driver_version", lambda: "550.54.15")
        monkeypatch.setattr(launcher, "machine", environment.describe_machine())
    output = command(*workload("linear"), f"out={tmp_path}/gpu", status=2)
    assert "needs NVIDIA's driver 580 or later, and this machine has 550.54.15" in output
    assert "-m pip install torch==" in output
    assert "Measured" in command(*QUICK, *workload("linear"), f"out={tmp_path}/cpu")


@pytest.mark.parametrize(
    ("card", "tflops"),
    [
        ("NVIDIA B200", 2250),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA H800", 989),
        ("NVIDIA H20", 148),
        ("NVIDIA A10", 125),
        ("NVIDIA A10G", 70),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A40", 150),
        ("NVIDIA RTX A6000", 155),
        ("Tesla V100-PCIE-32GB", 112),
        ("NVIDIA GeForce RTX 3090", 71),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA GeForce RTX 5090", 209.5),
        ("AMD Instinct MI300X", 1307),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_card_gets_its_own_dense_peak_or_none(card, tflops):
    assert peak_tflops(card, torch.bfloat16, True) == (tflops and pytest.approx(tflops, rel=0.005))


def test_a_gpu_that_shares_the_hosts_memory_may_use_the_page_cache(monkeypatch):
    card = SimpleNamespace(uuid="unknown to NVML", is_integrated=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (5 * GIB, 100 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(memory, "host_memory", lambda: (100 * GIB, 90 * GIB))
    meter = memory.GpuMeter(trial_of().spec, torch.device("cuda:0"), Channel(io.StringIO()))
    assert meter.limits.cap_bytes == 88 * GIB


def test_expandable_segments_are_added_to_the_users_own_settings(monkeypatch):
    given = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", given.append)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64, expandable_segments:False")
    with Undo() as undo:
        allocator.apply("expandable", torch.device("cuda"), undo)
    assert given == [f"max_split_size_mb:64,expandable_segments:{each}" for each in (True, False)]


@pytest.mark.parametrize("known", ["Event", "Throttle"])
def test_throttling_is_read_from_new_and_old_drivers(monkeypatch, known):
    def missing(handle):
        assert known == "Throttle", "the deprecated call was made although the new one exists"
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    reasons = pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonSwThermalSlowdown
    monkeypatch.setattr(nvml, "_library", lambda: pynvml)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: "handle")
    for name in ("Event", "Throttle"):
        answer = (lambda handle: reasons) if name == known else missing
        monkeypatch.setattr(pynvml, f"nvmlDeviceGetCurrentClocks{name}Reasons", answer)
    assert nvml.Nvml("0").slowdowns() == {"heat"}


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_other_systems_are_told_what_works(command, monkeypatch, system):
    monkeypatch.setattr("sweep.base.errors.sys", SimpleNamespace(platform=system))
    assert "on Linux only" in command("tune", "--", *script("images"), status=1)


def test_run_makes_a_broken_environment_anew(tmp_path):
    """A stand-in for Python notes how it is called, and copies itself when asked for a venv."""
    for name in ("run", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\n[ "$1" = -m ] && echo "$2" >> {tmp_path}/calls\n'
        'if [ "$2" = venv ]; then rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python"; fi\n'
    )
    python.chmod(0o755)

    def calls():
        (tmp_path / "calls").write_text("")
        subprocess.run([tmp_path / "run", "sweep"], env=os.environ | {"PYTHON": python}, check=True)
        return (tmp_path / "calls").read_text().split()

    assert (calls(), calls()) == (["venv", "pip", "sweep"], ["sweep"])
    (tmp_path / ".venv/bin/python").unlink()
    (tmp_path / ".venv/bin/python").symlink_to("/removed/python")
    assert calls() == ["venv", "pip", "sweep"]
