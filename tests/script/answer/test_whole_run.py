"""What a script does beside its steps: its epochs, its waits, and what it could be offered."""

import ast
import json
import re
import subprocess
import sys
import textwrap
import threading
import types

import pytest
import torch

from sweep.base.undo import Undo
from sweep.config.request import Request
from sweep.launch.progress import Progress
from sweep.runs.coordinator import Coordinator
from sweep.script.loaders.counts import count
from sweep.script.loaders.dataset_changes import Snapshot
from sweep.script.loaders.waits import copy_without_waiting
from sweep.script.loaders.watching import Stream, _next_from_buffer
from sweep.script.replay.cuda import noticing_waits
from sweep.script.seeing.length import Length
from sweep.search.checking.epoch_ends import _got_through
from sweep.speed.channels_last import _let_views_copy
from sweep.speed.fused_loss import fuse_head, fused_calls
from sweep.speed.precision import faster_than_fp32
from sweep.trial.state.references import locals_of
from tests.command_line import BRIEF, ROOT, records, script, sweep


@pytest.mark.parametrize(
    ("habit", "workers"),
    [
        ("init", 3),
        ("attribute", 5),
        ("row", 5),
        ("tensor", 5),
        ("global", 6),
        ("module", 6),
        ("cache", 9),
    ],
)
def test_kept_workers_give_the_very_data_that_new_ones_would(tmp_path, habit, workers):
    untouched = subprocess.check_output(command := script("epochs", habit), text=True)
    output = sweep("train", "data.persistent_workers=true", "--", *command, cwd=tmp_path)
    assert untouched.strip().replace("from 9", f"from {workers}") in output
    assert ("has no effect" in output) == (habit == "cache")


def test_added_workers_give_the_data_that_the_script_would_have_read(tmp_path):
    untouched = subprocess.check_output(command := script("changing_data"), text=True, cwd=tmp_path)
    added = ("data.workers=2", "data.persistent_workers=true")
    output = sweep("train", *added, "--", *command, cwd=tmp_path)
    assert re.findall("saw .*", output) == untouched.splitlines()


def test_a_global_that_has_an_attributes_name_is_no_change():
    exec("def first(rows): return rows.data[shift]", names := {"data": 0, "shift": 0})
    snapshot = Snapshot(names["first"])
    names["data"] = 1
    assert not snapshot.has_changed()
    names["shift"] = 1
    assert snapshot.has_changed()


def test_a_list_that_grows_is_noticed_however_many_there_are():
    rows = [{"labels": []} for _ in range(40)]
    snapshot = Snapshot(rows, lambda row: row["labels"])
    assert not snapshot.has_changed()
    rows[-1]["labels"].append(1)
    assert snapshot.has_changed()


def test_the_built_in_loop_refuses_to_drop_its_workers(command):
    assert "always has it on" in command("data.persistent_workers=false", status=2)


@pytest.mark.parametrize(
    ("loops", "steps"),
    [
        ("for epoch in range(1, args.epochs + 1):\n  for i, x in enumerate(loader):\n   go()", 30),
        ("for step in range(7 * len(loader)):\n  for _ in range(1):\n   go()", 70),
        ("def one():\n for x in loader:\n  go()\nfor _ in range(args.epochs):\n one()", 30),
        ("for x in loader:\n for _ in 'ab':\n  break\n go()", 10),
        ("for x in loader:\n go()\n if args.epochs > 5:\n  break", None),
        ("for phase in ('train', 'val'):\n for x in loader:\n  go()", None),
        ("def fit(n):\n for _ in range(n):\n  go()\nfit(3)\nfit(30)", None),
        ("while args.epochs:\n for x in loader:\n  go()", None),
        ("for _ in range(next(iter([4]))):\n go()", None),
        ("for i in range(8):\n if i % 4 == 3:\n  go()", None),
        ("for i in range(8):\n if (i + 1) % 4:\n  continue\n go()", None),
        ("for x in loader:\n if x is None:\n  continue\n go()", 10),
    ],
)
def test_a_plain_loops_length_is_read_only_where_it_is_sure(tmp_path, loops, steps):
    length = Length()
    code = loops.replace("go()", "length.before_backward(); 1 / 0")
    (path := tmp_path / "train.py").write_text(code)
    names = {"args": types.SimpleNamespace(epochs=3), "length": length}
    names["loader"] = torch.utils.data.DataLoader(range(50), 5)

    def run():  # in a thread, since pytest's own loops would count too
        with pytest.raises(ZeroDivisionError):
            exec(compile(code, str(path), "exec"), names)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert length.steps(batches=1) == steps


def test_passes_that_take_turns_give_no_length(measure_script, tmp_path):
    (tmp_path / "train.py").write_text("""
import sys, torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters())
for number in range(100_000):
    if number & 1 or sys.argv[1:]:
        model(torch.ones(2, 2)).sum().backward()
    else:
        model(torch.ones(2, 2)).mean().backward()
    if number % 2:
        optimizer.step()
""")
    found = [measure_script([sys.executable, f"{tmp_path}/train.py", *x]) for x in ([], ["same"])]
    assert [each.facts.script.planned_steps for each in found] == [None, 50_000]


@pytest.mark.parametrize(("batches", "steps"), [(1, 50_000), (2, None)])
def test_batches_without_a_backward_pass_give_no_length(measure_script, tmp_path, batches, steps):
    (tmp_path / "train.py").write_text(f"""
import torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters())
losses, passes = [], 0
loader = torch.utils.data.DataLoader(torch.ones(200_000, 2), 2)
for x in loader:
    losses.append(model(x).sum())
    if len(losses) == {batches}:
        sum(losses).backward()
        losses, passes = [], passes + {batches}
    if passes == 2:
        passes = optimizer.step() or 0
""")
    record = measure_script([sys.executable, f"{tmp_path}/train.py"])
    assert record.facts.script.planned_steps == steps


def test_a_cache_that_a_trial_fills_does_not_make_workers_seem_keepable(measure_script, tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
class Lazy(torch.utils.data.Dataset):
    file = None
    def __len__(self):
        return 9999
    def __getitem__(self, index):
        self.file = self.file or "opened"
        return torch.ones(2)
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters())
for x in torch.utils.data.DataLoader(Lazy()):
    model(x).sum().backward()
    optimizer.step()
""")
    record = measure_script([sys.executable, f"{tmp_path}/train.py"])
    assert record.ok and not record.facts.script.can_keep_workers


def test_a_study_keeps_workers_counts_epochs_and_only_offers_bf16(command, tmp_path):
    (tmp_path / "train.py").write_text("""
import time, torch
from torch.utils.data import DataLoader
torch.cpu._is_avx512_bf16_supported = lambda: True
class Model(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.005 if torch.is_autocast_enabled("cpu") else 0.02)
        return super().forward(x)
optimizer = torch.optim.SGD((model := Model(4, 4)).parameters())
training, held_out = (DataLoader(torch.randn(n, 4), 2, num_workers=1) for n in (2000, 1000))
for epoch in range(4):
    for x in training:
        time.sleep(0 if optimizer.param_groups[0]["fused"] else 0.02)
        model(x).square().mean().backward()
        optimizer.step()
    for x in held_out:
        time.sleep(0.02)
""")
    settings = (
        "compile=false",
        "tune.repeats=1",
        "tune.offers=true",
        "data.workers=1",
        f"out={tmp_path}/run",
    )
    output = command("tune", *BRIEF, *settings, "--", sys.executable, tmp_path / "train.py")
    assert "data.persistent_workers off → on" in output
    best = json.loads((tmp_path / "run/best.json").read_text())
    (offer,) = best["offers"]
    assert (best["precision"], offer["overrides"]) == ("script", "precision=bf16")
    assert offer["gain"] > 1.05 and 0 < offer["loss_difference"] < 0.05
    assert offer["command"].endswith("run/best.yaml precision=bf16")
    assert offer["command"] in output and "its losses strayed by" in output
    # No step or evaluation takes less than its sleep.
    assert best["run_seconds"]["after"] > 4000 * 0.02 + 4 * 500 * 0.02
    assert best["run_seconds"]["before"] > 4000 * 0.04 + 4 * 500 * 0.02
    assert "projected for its 4,000 steps and its epochs' ends" in output
    assert not any(each["config"]["precision"] != "script" for each in records(tmp_path / "run"))


def test_kept_workers_stop_before_torch_would_wait_for_them_at_exit(tmp_path):
    (tmp_path / "train.py").write_text("""
import atexit, multiprocessing, torch
from torch.utils.data import DataLoader
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2)).parameters())
loader, workers = DataLoader(torch.ones(32, 2), 4, num_workers=2), multiprocessing.active_children
atexit.register(lambda: print(kept, "kept, and", len(workers()), "at exit;", len([*loader])))
for x in [*loader, *loader]:
    model(x).sum().backward()
    optimizer.step()
kept = len(workers())
""")
    words = ("train", "data.persistent_workers=true", "--", sys.executable, "train.py")
    assert "2 kept, and 0 at exit; 8" in sweep(*words, cwd=tmp_path)


def test_a_large_batch_is_counted_in_parts():
    mask = (torch.arange(3000) < torch.arange(70).unsqueeze(1) * 40).long()
    batch = {"input_ids": mask, "attention_mask": mask, "labels": mask * 101 - 100}
    counted = count(batch, None, holds_tokens=False)
    assert (counted.tokens, counted.targets) == (96_600, 96_600 - 69)


def test_tf32_is_offered_only_where_it_is_not_in_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    convolving = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.Linear(16, 2))
    mixed = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.Linear(16, 64))
    assert faster_than_fp32(convolving, gpu := torch.device("cuda")) == ("bf16",)
    assert faster_than_fp32(mixed, gpu) == ("tf32", "bf16")
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert faster_than_fp32(convolving, gpu) == ("tf32", "bf16")


def test_batches_that_a_stream_had_ready_come_in_order_and_at_its_own_pace():
    source, stream = iter(range(8)), Stream(None, None, {}, True, False, to_hold=3)
    drawn = []

    def draw():
        drawn.append(next(source))
        return drawn[-1]

    found = [(_next_from_buffer(stream, draw), len(drawn)) for _ in range(8)]
    assert found == [(number, min(number + 4, 8)) for number in range(8)]
    with pytest.raises(StopIteration):
        _next_from_buffer(stream, draw)


def test_a_trainer_logs_the_same_losses_without_waiting_for_them(tmp_path):
    source = (ROOT / "tests/scripts/with_trainer.py").read_text()
    source = source.replace("save_steps=10,", "logging_steps=2,").replace(
        "trainer.train()",
        """step = trainer.training_step
trainer.training_step = lambda *a: step(*a) / (len(a[1]["labels"][0]) % 3 > 0)
trainer.train()
print("losses", [each.get("loss") for each in trainer.state.log_history])""",
    )
    (tmp_path / "train.py").write_text(source)
    words = (sys.executable, "train.py", "--steps", "6")
    untouched = subprocess.check_output(words, text=True, cwd=tmp_path)
    output = sweep("train", "data.non_blocking=true", "--", *words, cwd=tmp_path)
    ours, theirs = (re.search(r"losses (.*)", each)[1] for each in (output, untouched))
    assert ours == theirs and len(ast.literal_eval(ours)) == 4


def test_copies_that_do_not_wait_leave_subclasses_of_tensor_alone():
    class Mask(torch.Tensor):  # as torchvision's, which know the methods from before our change
        keeping = (torch.Tensor.to, torch.Tensor.view)

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs or {})
            return result.as_subclass(cls) if function in cls.keeping else result

    mask = torch.ones(2).as_subclass(Mask)
    with Undo() as undo:
        copy_without_waiting(torch.device("cuda:0"), undo)
        _let_views_copy(undo)
        assert type(mask.to(torch.float64)) is type(mask.view(1, 2)) is Mask
        assert torch.nn.LazyLinear(3).to(torch.float64).weight.dtype is torch.float64
        fuse_head(head := torch.nn.Linear(4, 9))
        logits = head(torch.ones(1, 2, 4)).to(torch.float32).view(2, 9)
        torch.nn.functional.cross_entropy(logits, torch.tensor([1, 2]))
        assert fused_calls(head) == 1
        compiled = torch.compile(lambda x: x.to(torch.float64), backend="aot_eager", fullgraph=True)
        assert compiled(torch.ones(2)).dtype is torch.float64


@pytest.mark.gpu
def test_a_copy_does_not_wait_and_its_source_may_change_at_once():
    source, busy = torch.ones(1000).pin_memory(), torch.randn(8192, 8192, device="cuda")
    with Undo() as undo:
        copy_without_waiting(torch.device("cuda:0"), undo)
        with noticing_waits("error"):
            busy @ busy
            copies = source.to("cuda"), source.cuda(), source.to(device="cuda", dtype=torch.half)
            copies += (source.to("cuda", non_blocking=False),)  # as Accelerate calls it
            source.zero_()
    assert [each.sum().item() for each in copies] == [1000] * 4


@pytest.mark.gpu
def test_a_copy_has_its_sources_values_in_any_layout():
    whole = torch.randn(4, 3, 6, 6)
    sources = [whole[1:], whole[..., ::2], whole.permute(0, 2, 3, 1), whole[:1].expand(4, 3, 6, 6)]
    sources += [torch.randn(5, dtype=torch.cfloat).conj(), torch.randn(2**23), whole[0, 0, 0, 1]]
    with Undo() as undo:
        copy_without_waiting(torch.device("cuda:0"), undo)
        assert all(torch.equal(each.cuda().cpu(), each) for each in sources)


@pytest.mark.gpu
def test_pinning_leaves_a_loader_of_gpu_tensors_alone(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
from torch.utils.data import DataLoader
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2).cuda()).parameters())
for x in DataLoader(torch.ones(32, 2), 4):
    model(x.cuda()).sum().backward()
    optimizer.step()
print("pinned", x.is_pinned(), "evaluated", len([*DataLoader(torch.ones(8, 2).cuda(), 4)]))
""")
    output = sweep("train", "data.pin_memory=true", "--", sys.executable, "train.py", cwd=tmp_path)
    assert "pinned True evaluated 2" in output


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_epochs_end_is_held_to_the_cap_only_on_a_gpu(launcher, tmp_path, device):
    (tmp_path / "train.py").write_text(f"""
import torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4, device="{device}")).parameters())
while True:
    for x in torch.utils.data.DataLoader(torch.randn(2000, 4), 2):
        model(x.to("{device}")).sum().backward()
        optimizer.step()
    torch.empty(2**29, device="{device}")
""")
    run, statuses = Coordinator(tmp_path, launcher, {}, Progress(quiet=True)), []
    for cap in ("2GiB", "4GiB"):
        words = [*BRIEF, f"device={device}", f"memory_cap={cap}"]
        request = Request(words, script_command=[sys.executable, f"{tmp_path}/train.py"])
        statuses.append(run.ask(request.trial(request.first), "", kind="epochs")["status"])
    assert statuses == ["oom" if device == "cuda" else "ok", "ok"]


_SLOW_AT_A_NEW_SIZE = """
import sys, time, torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4)).parameters())
examples, workers, sizes = int(sys.argv[1]), int(sys.argv[2]), {4}
while True:
    for x in torch.utils.data.DataLoader(torch.randn(examples, 4), 4, num_workers=workers):
        time.sleep(0.002 if len(x) in sizes else 2 * (len(x) == 3))
        sizes.add(len(x))
        model(x).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_an_epochs_first_end_includes_its_short_batch(launcher, tmp_path, workers):
    (tmp_path / "train.py").write_text(_SLOW_AT_A_NEW_SIZE)
    words = [sys.executable, f"{tmp_path}/train.py", "4003", workers]
    request = Request([*BRIEF, "device=cpu"], script_command=words)
    run = Coordinator(tmp_path, launcher, {}, Progress(quiet=True))
    first, second = run.ask(request.trial(request.first), "", kind="epochs")["epoch_ends"]
    assert first[0] > 2 and first[1] == second[1] + 1


@pytest.mark.parametrize(
    "edit",
    [
        ("sizes.add(len(x))", "assert len(x) == 4"),  # as if it skipped its last batch by its place
        ("time.sleep(", "if len(x) < 4: break\n        time.sleep("),
        (", 4, num_workers", ", batch_sampler=Own(), num_workers"),
    ],
)
def test_a_short_batch_that_the_script_never_takes_adds_nothing(launcher, tmp_path, edit):
    own = """
class Own(torch.utils.data.BatchSampler):
    __init__, batch_size = lambda _: None, 4
    __iter__ = lambda _: iter([[0, 1, 2, 3]] * 1000)
while"""
    (tmp_path / "train.py").write_text(_SLOW_AT_A_NEW_SIZE.replace(*edit).replace("\nwhile", own))
    words = [sys.executable, f"{tmp_path}/train.py", "4003", "0"]
    request = Request([*BRIEF, "device=cpu"], script_command=words)
    run = Coordinator(tmp_path, launcher, {}, Progress(quiet=True))
    found = run.ask(request.trial(request.first), "", kind="epochs")
    assert _got_through(found) and [steps for _, steps in found["epoch_ends"]] == [1, 1]


def test_the_first_short_batch_and_saved_pictures_are_not_timed(tmp_path):
    (tmp_path / "train.py").write_text("""
import io, PIL.Image, torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4)).parameters())
for epoch in range(2):
    for number, x in enumerate(torch.utils.data.DataLoader(torch.randn(83, 4), 4)):
        if number in (5, 10):
            PIL.Image.new("L", (2, 2)).save("a.png" if number == 5 else io.BytesIO(), "png")
        model(x).sum().backward()
        optimizer.step()
""")
    output = sweep("train", "out=run", "--", sys.executable, "train.py", cwd=tmp_path)
    assert "steps with saving" in output and "steps with the first short batch" in output
    (record,) = records(tmp_path / "run")
    assert record["blocks"][0]["steps"] == 42 - 3 - 2 - 1  # the first three warm up


def test_a_loop_in_a_function_weighs_as_it_does_outside_one(measure_script, tmp_path):
    loop = """
import torch
print(len(vars(torch)))
optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4096)).parameters())
for step in range(99_999):
    (outputs := model(torch.ones(256, 4))).sum().backward()
    optimizer.step()
"""
    found = []
    for source in (loop, "def main():" + textwrap.indent(loop, "    ") + "main()"):
        (tmp_path / "train.py").write_text(source)
        found.append(measure_script([sys.executable, f"{tmp_path}/train.py"]))
    assert found[1].facts.script.planned_steps == 99_999
    assert found[1].peak_bytes == pytest.approx(found[0].peak_bytes, rel=0.01)


def test_reading_a_functions_variables_leaves_the_locals_that_it_keeps():
    def train(rate):
        config = locals()
        return locals_of(sys._getframe())["rate"], config["rate"]

    assert train(0.1) == (0.1, 0.1)


@pytest.mark.gpu
def test_the_promised_peak_covers_a_plain_loops_evaluation(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 1024, device="cuda")).parameters())
loader = torch.utils.data.DataLoader(torch.randn(400_001, 4), 2)
for epoch in range(9):
    for x in loader:
        model(x.cuda()).sum().backward()
        optimizer.step()
    with torch.no_grad():
        model(torch.ones(2**19, 4, device="cuda"))
""")
    fixed = ("compile=false", "tune.max_trials=1", "tune.repeats=1", "tune.offers=false")
    output = sweep(
        "tune",
        *BRIEF,
        *fixed,
        "device=cuda",
        "out=run",
        "--",
        sys.executable,
        "train.py",
        cwd=tmp_path,
    )
    steps = max(each["memory"]["peak_bytes"] for each in records(tmp_path / "run")) / 2**30
    best = json.loads((tmp_path / "run/best.json").read_text())
    assert best["peak_memory_gib"] == pytest.approx(steps + 2, abs=0.2)
    assert "Not seen: evaluation" not in output
