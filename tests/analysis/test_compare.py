"""`compare` under the noise of an H100, and as a command.

Three fresh processes ranged over 0.3% where the GPU is the limit and 1.9% where the host is; the
range of three normal samples is 1.69 standard deviations. Runs minutes apart ranged over 2% and
11%, which is simulated as an even spread. It is drawn anew for each configuration, since that
gives many pairs the most chances of a false alarm.
"""

import dataclasses
import functools
import random

import pytest

from sweep.analysis.compare import judge
from sweep.records.verdict import Entry
from tests.command_line import unwrapped
from tests.runs import A100, CPU, H100, attempt, command, repeated, studied, write_run

# A process's standard deviation, the range of runs, and the host's share of the time.
NOISES = {
    "gpu": (0.003 / 1.69, 0.02, 0.3),
    "host": (0.019 / 1.69, 0.11, 1.0),
    "steady cpu": (0.019 / 1.69, 0.02, None),
}


@functools.cache
def _record(host_share):
    record = attempt(host_share=host_share, environment=H100 if host_share else CPU)
    return dataclasses.replace(record, blocks=record.blocks[:1])


def simulated(rng, noise, repeats, speed):
    process, drift, host_share = NOISES[noise]
    record, speed = _record(host_share), speed * (1 + rng.uniform(-drift / 2, drift / 2))
    times = (1 / (speed * rng.gauss(1, process)) for _ in range(repeats))
    blocks = (dataclasses.replace(record.blocks[0], seconds=seconds) for seconds in times)
    return Entry(tuple(dataclasses.replace(record, blocks=(block,)) for block in blocks))


def alarms(noise, repeats, *, pairs=1, slowdown=0.0, runs=400):
    """The shares of runs that exit 3, and that call any pair faster or slower.

    The slowdown strikes one pair of them.
    """
    rng, regressions, claims = random.Random(0), 0, 0
    for _ in range(runs):
        changes = [
            judge(*(simulated(rng, noise, repeats, speed) for speed in (1, new)), 0.03, pairs)[0]
            for new in [1 - slowdown] + [1] * (pairs - 1)
        ]
        regressions += any(change.is_regression for change in changes)
        claims += any(change.word != "not distinguishable" for change in changes)
    return regressions / runs, claims / runs


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("repeats", "pairs"), [(1, 1), (2, 1), (3, 1), (5, 1), (3, 12)])
def test_equal_runs_raise_an_alarm_in_at_most_one_of_twenty(noise, repeats, pairs):
    assert max(alarms(noise, repeats, pairs=pairs, runs=400 if pairs == 1 else 200)) <= 0.05


@pytest.mark.parametrize(
    ("noise", "repeats", "pairs", "least"),
    [("gpu", 1, 1, 0.98), ("gpu", 3, 1, 0.98), ("gpu", 3, 12, 0.95), ("steady cpu", 5, 1, 0.85)],
)
def test_a_slowdown_of_five_percent_is_caught(noise, repeats, pairs, least):
    assert alarms(noise, repeats, pairs=pairs, slowdown=0.05, runs=200)[0] >= least


def test_where_the_host_is_the_limit_only_a_large_slowdown_can_be_told_from_drift():
    assert alarms("host", 10, slowdown=0.05)[0] < 0.2
    assert alarms("host", 3, slowdown=0.2)[0] >= 0.95


@pytest.fixture
def compare(tmp_path, capsys):
    def compare(old, new, *options):
        folders = write_run(tmp_path / "old", old), write_run(tmp_path / "new", new)
        status = command("compare", *folders, *options)
        return status, unwrapped("".join(capsys.readouterr()))

    return compare


def thrice(rate, gib=4.0, settings="batch_size=8", **options):
    return repeated(settings, [rate * 0.999, rate, rate * 1.001], gib, **options)


@pytest.mark.parametrize(
    ("rate", "options", "status", "verdict"),
    [
        (1000, [], 0, "not distinguishable: +0.0%"),
        (1100, [], 0, "faster: +10.0%"),
        (950, [], 3, "slower: -5.0%"),
        (950, ["--threshold", "6%"], 0, "slower: -5.0%"),
        (975, [], 0, "slower: -2.5%"),
        (975, ["--threshold", "2%"], 3, "1 regression beyond 2%"),
        (950, ["--threshold", "much"], 2, "must be a percentage"),
    ],
)
def test_only_a_slowdown_beyond_the_threshold_exits_3(compare, rate, options, status, verdict):
    found, text = compare([thrice(1000)], [thrice(rate)], *options)
    assert (found, verdict in text.replace("-0.0%", "+0.0%")) == (status, True), text


@pytest.mark.parametrize(
    ("gib", "status", "verdict"), [(11, 3, "more: +10.0%"), (10.2, 0, "more"), (9, 0, "less")]
)
def test_more_memory_is_a_regression(compare, gib, status, verdict):
    found, text = compare([thrice(1000, 10)], [thrice(1000, gib)])
    assert (found, verdict in text) == (status, True), text


@pytest.mark.parametrize(("old", "new", "status"), [("ok", "oom", 3), ("oom", "ok", 0)])
def test_no_longer_fitting_is_a_regression(compare, old, new, status):
    found, text = compare([attempt(status=old)], [attempt(status=new)])
    assert (found, f"was {old}, is {new}" in text) == (status, True), text


def test_configurations_pair_by_their_settings_and_not_their_place(compare):
    small, large = thrice(1000), thrice(2000, settings="batch_size=16", environment=A100)
    status, text = compare([small, large], [large, thrice(9, settings="batch_size=4"), small])
    assert status == 0
    assert "Only in NEW, and so not compared: 1 of its 3" in text


def test_a_setting_that_an_older_release_lacked_does_not_part_the_runs(compare):
    old = attempt()
    del old.config["compile"]["memory_budget"]
    assert compare([old], [attempt()])[0] == 0


def test_runs_that_share_nothing_are_bad_input(compare):
    status, text = compare([attempt("batch_size=4")], [attempt("batch_size=8")])
    assert (status, "share no configuration" in text) == (2, True)


def test_a_setting_near_the_hosts_limit_may_drift_like_one_at_it(compare):
    # gpt2-124m, eager at 8 x 64, measured twice on one H100
    old = thrice(311_067, host_share=0.87)
    status, text = compare(old, [attempt(rate=297_496, host_share=0.84)])
    assert status == 0
    assert "near the limit" in text


def test_training_runs_on_a_gpu_may_drift_like_the_host(compare):
    old, new = ([attempt(rate=rate, host_share=None, role="train")] for rate in (1000, 905))
    status, text = compare(old, new)
    assert status == 0
    assert "Between training runs only large changes show" in text


def study(size, rate, screened=500):
    trials = [
        studied("baseline", "batch_size=8", [1000] * 3),
        studied("screen", "batch_size=2", [screened]),
    ]
    return trials + ([studied("confirm", f"batch_size={size}", [rate] * 3, size)] if size else [])


@pytest.mark.parametrize(
    ("new", "status"), [((4, 1500), 3), ((None, None), 3), ((32, 3000), 0), ((16, 2000, 300), 0)]
)
def test_studies_are_judged_by_their_winners_and_not_by_screening(compare, new, status):
    found, text = compare(study(16, 2000), study(*new))
    assert found == status
    assert ("Winner: was batch_size=16" in text) == (new[0] != 16)


def test_it_says_when_the_host_hides_a_slowdown(compare):
    status, text = compare([thrice(1000, host_share=1.0)], [thrice(950, host_share=1.0)])
    assert (status, "changes under about 11% cannot show" in text) == (0, True)
