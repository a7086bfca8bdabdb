"""What a plain loop does between two epochs is timed and weighed apart from its steps."""

import json
import sys

import pytest

from sweep.config.request import Request
from sweep.launch.progress import Progress
from sweep.runs.coordinator import Coordinator
from sweep.search.checking.epoch_ends import _got_through
from tests.command_line import BRIEF, records, sweep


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


@pytest.mark.parametrize(("compiles", "count"), [("False", 2), ("epoch == 2", 3), ("True", 6)])
def test_an_end_that_compiles_does_not_stand_for_the_later_ones(
    launcher, tmp_path, compiles, count
):
    (tmp_path / "train.py").write_text(f"""
import torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4)).parameters())
for epoch in range(99):
    if epoch and {compiles}:
        torch.compile(eval("lambda x: x + 1"), backend="eager")(torch.ones(1))
    for x in torch.utils.data.DataLoader(torch.randn(400, 4), 4):
        model(x).sum().backward()
        optimizer.step()
""")
    words = [sys.executable, f"{tmp_path}/train.py"]
    request = Request([*BRIEF, "device=cpu"], script_command=words)
    run = Coordinator(tmp_path, launcher, {}, Progress(quiet=True))
    assert len(run.ask(request.trial(request.first), "", kind="epochs")["epoch_ends"]) == count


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


@pytest.mark.parametrize(
    ("batches", "pause", "reads_ahead", "left_out"),
    [(30, 0.04, 0, 1), (30, 0.04, 1, 3), (6, 0, 0, 0)],
)
def test_only_a_long_epochs_turn_is_not_timed(tmp_path, batches, pause, reads_ahead, left_out):
    (tmp_path / "train.py").write_text(f"""
import itertools, time, torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4)).parameters())
loader = torch.utils.data.DataLoader(torch.randn({batches}, 4), num_workers=1)
ahead = lambda: (x for x, _ in itertools.pairwise(itertools.chain(loader, [None])))
for epoch in range(2):
    for x in ahead() if {reads_ahead} else loader:
        time.sleep({pause})
        model(x).sum().backward()
        optimizer.step()
""")
    sweep("train", "out=run", "--", sys.executable, "train.py", cwd=tmp_path)
    (record,) = records(tmp_path / "run")
    assert record["blocks"][0]["steps"] == 2 * batches - 3 - left_out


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
