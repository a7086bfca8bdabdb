"""A trial goes wrong: its row says why, and nothing of it is left."""

import pytest
import torch

from sweep.base.host import host_memory
from sweep.trial.failures import describe
from tests.command_line import is_alive, workload


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("phase", ["build", "forward", "backward", "optimizer", "evaluation"])
def test_out_of_memory_names_its_phase(measure, phase, device):
    record = measure(*workload("faulty", fault="oom", phase=phase), f"device={device}")
    assert (record.status, record.phase) == ("oom", phase)
    assert f"in {phase}" in record.message


def wrapped(error):
    outer = ValueError("the layer failed")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("whatever it says"),
        MemoryError(),
        OSError(12, "Cannot allocate memory"),
        RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be reported later"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        RuntimeError(
            "NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"
        ),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
        RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."),
        wrapped(torch.OutOfMemoryError("CUDA out of memory.")),
        ExceptionGroup("several", [KeyError(), MemoryError()]),
    ],
)
def test_out_of_memory_is_known_in_every_spelling(error):
    assert describe(error, "forward")["status"] == "oom"


@pytest.mark.parametrize(
    "error",
    [
        ValueError("the bloom filter is out of memory slots"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"),
        RuntimeError("out of resource: shared memory, Required: 1, Hardware limit: 0"),
    ],
)
def test_other_errors_stay_errors(error):
    assert describe(error, "forward")["status"] == "error"


def test_a_kernel_that_refuses_its_inputs_is_unsupported():
    text = "call_function <built-in function scaled_dot_product_attention>(*(\n...)): "
    error = RuntimeError(text + "got RuntimeError('Invalid backend')")
    assert describe(error, "forward")["status"] == "unsupported"


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("segfault", "error", "SIGSEGV in forward"),
        ("exit", "error", "exited with code 0 in forward"),
        ("sys_exit", "error", "SystemExit: 3"),
        ("killed", "oom", "SIGKILL"),
        ("hang", "timeout", "after 5 s, in forward"),
        ("none", "ok", ""),
    ],
)
def test_a_worker_that_dies_leaves_a_row_and_no_children(measure, tmp_path, fault, status, words):
    limit = ["timeout=5"] * (fault == "hang")
    record = measure(*workload("faulty", fault=fault, pids=tmp_path / "pids"), *limit)
    assert record.status == status
    assert words in record.message
    assert measure(*workload("linear")).ok
    assert not any(is_alive(int(pid)) for pid in (tmp_path / "pids").read_text().split())


def test_a_flood_of_output_is_cut_in_the_middle(measure, tmp_path):
    assert measure(*workload("faulty", fault="flood")).ok
    log = (tmp_path / "trials/0000-1.log").read_text()
    assert len(log) < 1.1 * 2**20
    assert "bytes left out" in log
    assert "the last line" in log


def test_an_error_shows_only_the_users_frames(measure):
    record = measure(*workload("faulty", fault="error"))
    assert (record.status, record.phase) == ("error", "forward")
    assert "in _misbehave" in record.traceback
    assert "sweep/loop" not in record.traceback
    assert "site-packages" not in record.traceback


def test_a_loss_that_is_not_a_mean_is_named(measure):
    record = measure(*workload("unreduced"))
    assert record.bad_input
    assert "shape [8]" in record.message


@pytest.mark.parametrize(("factor", "after"), [("'nan'", 0), ("'inf'", 5)])
def test_a_loss_that_is_not_finite_diverges(measure, factor, after):
    record = measure(*workload("scaled", factor=factor, after=after), "measure.steps=10")
    assert (record.status, record.rate) == ("diverged", 0)
    assert f"step {after + 1}" in record.message


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp16_that_never_updates_diverges(measure, device):
    fp16 = ("precision=fp16", f"device={device}")
    record = measure(*workload("scaled", factor=1e30), *fp16)
    assert record.status == "diverged"
    assert "fp16" in record.message
    assert measure(*workload("scaled", factor=100), *fp16).ok  # it only has to find its scale


@pytest.mark.parametrize(
    ("how", "status", "words"),
    [
        ("bypassed", "unsupported", "Nothing was compiled"),
        ("backend", "error", "Compiling failed"),
        pytest.param("recompiles", "error", "FailOnRecompileLimitHit", marks=pytest.mark.slow),
    ],
)
def test_a_trial_that_did_not_compile_is_not_ok(measure, how, status, words):
    record = measure(*workload("uncompilable", how=how), "compile=true")
    assert record.status == status
    assert words in record.message


def test_a_trial_is_stopped_before_the_host_runs_out(measure, monkeypatch):
    total, available = host_memory()
    reserve = min(total // 20, 2**32)

    def nearly_full():
        return total, reserve // 4 if host_memory()[1] < available - 2**29 else available

    monkeypatch.setattr("sweep.launch.supervisor.host_memory", nearly_full)
    record = measure(*workload("faulty", fault="hog"), "timeout=60")
    assert record.status == "oom"
    assert "before the machine ran out" in record.message


def test_a_containers_limit_counts_as_the_hosts(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "1000\n",
        "sys/fs/cgroup/job/memory.current": "700\n",
        "sys/fs/cgroup/job/memory.stat": "anon 400\nfile 300\nshmem 100\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == (1000, 500)
