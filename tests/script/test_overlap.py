"""A script's figure counts the loading that it does while its device still works."""

import sys

import pytest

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
        self.at = max(host, device)
    def has_passed(self):
        return self.at <= host
    def since(self, earlier):
        wait_until(self.at)
        return self.at - earlier.at
sys.modules["_stepsweep.script.seeing.watcher"].Moment = Moment
trial = sys.modules["_stepsweep.script.steps.trial"]
trial.synchronize = lambda _: wait_until(device)
trial._ScriptTrial._has_a_queue = property(lambda _: True, lambda *_: None)
loading, computing, waits = map(float, sys.argv[1:])
for step in range(200):
    host += loading
    wait_until(device)  # as a blocking copy does
    model(torch.ones(4, 2)).sum().backward()
    device = host + computing
    wait_until(device * waits)
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("loading", "computing", "waits", "seconds"),
    [(0.3, 0.4, 0, 0.4), (0.4, 0.3, 0, 0.4), (0.3, 0.4, 1, 0.7), (0.003, 0.004, 0, 0.004)],
)
def test_loading_counts_only_where_the_device_waits_for_it(
    measure_script, tmp_path, loading, computing, waits, seconds
):
    (tmp_path / "train.py").write_text(SIMULATING)
    command = [sys.executable, *map(str, (tmp_path / "train.py", loading, computing, waits))]
    record = measure_script(command)
    assert len(record.blocks) == 3 and record.last_loss is not None
    assert [each.seconds / each.steps for each in record.blocks] == pytest.approx([seconds] * 3)
