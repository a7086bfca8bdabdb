"""The slowest line of the user's own code is named, with the time that it could give back."""

from pathlib import Path

import pytest

from sweep.config.request import Request
from sweep.launch.progress import Progress
from sweep.runs.coordinator import Attempt, Coordinator
from sweep.script.lines.advice import slow_lines
from sweep.script.lines.sampling import Place, Sampler
from tests.command_line import BRIEF, script

LARGE = ("--width", 4096, "--rows", 1024)  # so that the GPU is the limit


@pytest.fixture
def lines_of(launcher, tmp_path):
    def lines_of(command, *settings):
        request = Request([*BRIEF, "measure.seconds=1", *settings], script_command=command)
        order = {"finds_slow_lines": True}
        attempt = Attempt(number=0, trial=request.trial(request.first), role="grid", order=order)
        (record,) = Coordinator(tmp_path, launcher, {}, Progress(quiet=True)).measure([attempt])
        assert record.ok, record.traceback
        return record.slow_lines

    return lines_of


@pytest.mark.parametrize(
    ("kind", "flags", "settings"),
    [
        ("host", (), ()),
        ("data", (), ()),
        ("data", ("--workers", 1), ()),
        ("parameter_loop", (), ()),
        ("graph_break", ("--width", 64), ("compile=true",)),
        pytest.param("wait", LARGE, ("device=cuda",), marks=pytest.mark.gpu),
        pytest.param("empty_cache", LARGE, ("device=cuda",), marks=pytest.mark.gpu),
    ],
)
def test_a_planted_line_is_named(lines_of, kind, flags, settings):
    found = lines_of(script("slow", kind, *flags), *settings)
    first = next(each for each in found if each.kind == kind) if kind == "wait" else found[0]
    source = Path(first.file).read_text().splitlines()[first.line - 1]
    assert (first.kind, source.rpartition("# ")[2]) == (kind, kind)


@pytest.mark.parametrize(
    ("flags", "device"), [((), "cpu"), pytest.param(LARGE, "cuda", marks=pytest.mark.gpu)]
)
def test_a_clean_script_gets_no_advice(lines_of, flags, device):
    assert lines_of(script("slow", "none", *flags), f"device={device}") == ()


def test_a_line_that_ran_once_is_not_taken_to_run_that_often():
    samples, every, once = Sampler(), Place(("a.py", 1), "other"), Place(("a.py", 2), "other")
    for places in ([every], [every, once], [every]):
        step = Sampler()
        step.seconds = step.idle_seconds = dict.fromkeys(places, 0.1)
        samples.add(step)
    assert [(each.line, round(each.seconds_per_step, 3)) for each in slow_lines(samples, 3)] == [
        (1, 0.1)
    ]


def test_lines_in_workers_share_the_wait_for_the_loader():
    samples = Sampler()
    for place, seconds in (
        (Place(("a.py", 1), "loader"), 0.4),
        (Place(("a.py", 2), "training"), 0.6),
    ):
        samples.seconds[place] = samples.idle_seconds[place] = seconds
    shares = {("data.py", 1): 0.2, ("data.py", 2): 0.3, ("data.py", 3): 0.15}
    found = [(s.line, s.seconds_per_step) for s in slow_lines(samples, 1, in_workers=shares)]
    assert found == [(2, pytest.approx(0.3)), (1, pytest.approx(0.1))]


def test_on_a_gpu_a_line_costs_the_time_that_the_device_stands_idle():
    """In a step of 100 ms, the host waits for 60, and the device then stands idle for 10."""
    wait, hidden, after, model = (("train.py", number) for number in range(1, 5))
    samples = Sampler()
    for line, doing, seconds, idle in (
        (wait, "other", 0.06, 0.06),
        (hidden, "other", 0.02, 0),
        (after, "other", 0.008, 0.008),
        (model, "training", 0.012, 0.002),
    ):
        samples.seconds[Place(line, doing)] = samples.below[line] = seconds
        samples.idle_seconds[Place(line, doing)], samples.steps_with[Place(line, doing)] = idle, 2
    found = [(s.line, s.kind, s.seconds_per_step) for s in slow_lines(samples, 1, waits={wait})]
    assert found == [(1, "wait", pytest.approx(0.01)), (3, "host", pytest.approx(0.008))]


def test_emptying_the_cache_costs_the_freeing_and_the_idle_time_after_it():
    samples, emptying, model = (
        Sampler(),
        Place(("a.py", 1), "empty_cache"),
        Place(("a.py", 2), "training"),
    )
    samples.seconds.update({emptying: 0.7, model: 0.3})
    samples.idle_seconds.update({emptying: 0.2, model: 0.1})
    samples.steps_with.update({emptying: 10, model: 10})
    (found,) = slow_lines(samples, 10)
    assert (found.line, found.seconds_per_step) == (1, pytest.approx(0.03))
