"""Workers that we keep or add give the data that the script would have read."""

import re
import subprocess
import sys

import pytest
import torch

from sweep.script.loaders.counts import count
from sweep.script.loaders.dataset_changes import Snapshot
from sweep.script.loaders.settings import loader_settings
from sweep.script.loaders.watching import Stream, _next_from_buffer
from tests.command_line import script, sweep


@pytest.mark.parametrize(
    ("habit", "workers"),
    [
        ("init", 3),
        ("attribute", 5),
        ("row", 5),
        ("tensor", 5),
        ("global", 6),
        ("module", 6),
        ("property", 6),
        ("static", 6),
        ("cache", 9),
    ],
)
def test_kept_workers_give_the_very_data_that_new_ones_would(tmp_path, habit, workers):
    untouched = subprocess.check_output(command := script("loaders/epochs", habit), text=True)
    output = sweep("train", "data.persistent_workers=true", "--", *command, cwd=tmp_path)
    assert untouched.strip().replace("from 9", f"from {workers}") in output
    assert ("has no effect" in output) == (habit == "cache")


def test_added_workers_give_the_data_that_the_script_would_have_read(tmp_path):
    untouched = subprocess.check_output(
        command := script("loaders/changing_data"), text=True, cwd=tmp_path
    )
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


def test_a_data_set_at_an_earlier_ones_address_is_examined_anew(monkeypatch):
    class Rows:
        reads, step = 0, 0

        def __getitem__(self, index):
            self.reads += self.step
            return self.reads

    monkeypatch.setattr("sweep.script.loaders.settings.id", lambda _: 1, raising=False)
    settings, held = loader_settings.__wrapped__(), []
    for step in (0, 1):
        (rows := Rows()).step = step
        held.append(bool(settings.examine(rows, list, True).held_by))
        del rows
    assert held == [False, True]
