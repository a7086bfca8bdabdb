"""A script's figure counts the loading that it does while its device still works."""

import sys

import pytest
import torch

from sweep.script.seeing.watcher import _kept

# The clocks of a host and of a device with a queue stand in for the real ones.
SIMULATING = """
import sys, torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2)).parameters())
host = device = 0.0
def wait_until(moment):
    global host
    host = max(host, moment)
class Moment:
    def __init__(self, _):
        self.at, self.host_seconds = max(host, device), host
    def has_passed(self):
        return self.at <= host
    def since(self, earlier):
        wait_until(self.at)
        return self.at - earlier.at
sys.modules["_stepsweep.script.seeing.watcher"].Moment = Moment
trial = sys.modules["_stepsweep.script.steps.trial"]
trial.synchronize = lambda _: wait_until(device)
trial._ScriptTrial._has_a_queue = property(lambda _: True, lambda *_: None)
loading, computing, waits, fails_at = map(float, sys.argv[1:])
for step in range(200):
    host += loading
    wait_until(device)  # as a blocking copy does
    (model(torch.ones(4, 2)).sum() * (float("nan") if step >= fails_at else 1)).backward()
    device = host + computing
    wait_until(device * waits)
    optimizer.step()
"""


@pytest.fixture
def simulate(measure_script, tmp_path):
    (path := tmp_path / "train.py").write_text(SIMULATING)
    return lambda *numbers: measure_script([sys.executable, str(path), *map(str, numbers)])


@pytest.mark.parametrize(
    ("loading", "computing", "waits", "seconds"),
    [(0.3, 0.4, 0, 0.4), (0.4, 0.3, 0, 0.4), (0.3, 0.4, 1, 0.7), (0.003, 0.004, 0, 0.004)],
)
def test_loading_counts_only_where_the_device_waits_for_it(
    simulate, loading, computing, waits, seconds
):
    record = simulate(loading, computing, waits, 1000)
    assert len(record.blocks) == 3 and record.last_loss is not None
    assert [each.seconds / each.steps for each in record.blocks] == pytest.approx([seconds] * 3)
    assert len(set(record.memory.held_bytes[1:])) == 1 and not record.memory.growth


def test_a_loss_that_fails_between_two_looks_is_still_found(simulate):
    record = simulate(0.3, 0.4, 0, 6)
    assert record.status == "diverged" and record.message.endswith("or earlier.")


def test_a_steps_loss_is_kept_without_the_memory_of_its_elements():
    loss = torch.nn.functional.mse_loss(torch.ones(1000), torch.zeros(1000))
    assert (_kept(loss).item(), _kept(loss).untyped_storage().nbytes()) == (1, 4)
