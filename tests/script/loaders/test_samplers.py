"""Workers that we add must not change which examples a script gets, or their order."""

import subprocess
import sys

import pytest

from tests.command_line import sweep

LOOP = """
import random, torch
from torch.utils.data import DataLoader, DistributedSampler
torch.manual_seed(0), random.seed(0)
optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters())
data = torch.arange(24.0).unsqueeze(1)
def learn(*batches):
    model(torch.cat(batches)).sum().backward()
    optimizer.step()
    return torch.cat(batches).flatten().int().tolist()
"""
ORDERS = """
class Buckets:
    epoch = 0
    def __iter__(self):
        self.epoch += 1
        return iter([[self.epoch, index] for index in random.sample(range(24), 6)])
first, second = (DataLoader(data, 4, shuffle=True) for _ in range(2))
bucketed = DataLoader(data, batch_sampler=Buckets())
sharded = DataLoader(data, 4, sampler=DistributedSampler(data, 1, 0))
for epoch in range(3):
    batches = zip(first, second, bucketed, sharded)
    sharded.sampler.set_epoch(epoch)
    print("saw", [learn(*each) for each in batches], [*map(next, [iter(first)])][0].tolist())
    for loader in (first, second, bucketed, sharded):
        print("saw", [learn(each) for each in loader])
"""
STEERED = """
class Hardest:
    latest = 0
    def __iter__(self):
        for _ in range(12):
            yield [self.latest % 24, 0]
loader = DataLoader(data, batch_sampler=(sampler := Hardest()))
for epoch in range({epochs}):
    seen = []
    for number, batch in enumerate(loader):
        seen += learn(batch)
        sampler.latest = epoch + number
    print("saw", seen)
"""


def both_runs(folder, source, *settings):
    (folder / "train.py").write_text(LOOP + source)
    untouched = subprocess.check_output(
        words := [sys.executable, "train.py"], text=True, cwd=folder
    )
    ours = sweep("train", *settings, "--", *words, cwd=folder).splitlines()
    return [line for line in ours if line.startswith("saw")], untouched.splitlines()


@pytest.mark.parametrize("keeps", [False, True])
def test_added_workers_keep_the_order_of_the_examples(tmp_path, keeps):
    settings = "data.workers=2", f"data.persistent_workers={keeps}"
    ours, untouched = both_runs(tmp_path, ORDERS, *settings)
    assert ours == untouched


def test_a_sampler_that_the_script_steers_gets_no_more_workers(tmp_path, measure_script):
    ours, untouched = both_runs(tmp_path, STEERED.format(epochs=3), "data.workers=2")
    assert ours[1:] == untouched[1:] and ours[0][-30:] == untouched[0][-30:]
    (tmp_path / "train.py").write_text(LOOP + STEERED.format(epochs=9999))
    record = measure_script([sys.executable, f"{tmp_path}/train.py"], "data.workers=2")
    assert record.status == "unsupported" and "changes its sampler" in record.message


ELSEWHERE = """
import multiprocessing
def read(_):
    return [learn(each) for each in DataLoader(data, 4, collate_fn=lambda rows: torch.stack(rows))]
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    print("saw", read(None))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print("saw", pool.map(read, [None]))
"""


def test_added_workers_need_no_pickling_and_spare_a_daemon(tmp_path):
    ours, untouched = both_runs(tmp_path, ELSEWHERE, "data.workers=1")
    assert ours == untouched


def test_a_script_that_trains_in_a_daemon_is_measured(tmp_path, measure_script):
    source = f"{LOOP}while [learn(x) for x in DataLoader(data, 4)]: pass"
    (tmp_path / "train.py").write_text(f"""
import multiprocessing
def train(source):
    exec(source, {{}})
multiprocessing.Pool(1).map(train, [{source!r}])
""")
    record = measure_script([sys.executable, f"{tmp_path}/train.py"])
    assert record.ok and "daemon" in record.facts.workers_held_by
