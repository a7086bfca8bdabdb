"""What a study says about its winner, from made-up trials."""

import dataclasses

import pytest

from sweep.analysis.findings.contributions import contributions
from sweep.analysis.findings.headline import headline_of
from sweep.job.space import Point, Seen, Space
from sweep.launch.progress import describe_attempt
from sweep.records.record import Facts
from sweep.search.choosing.cost_model import CostModel
from sweep.search.choosing.larger_cap import larger_cap
from tests.landscapes import recorded, typed
from tests.runs import attempt, loaded, studied

FAST = "compile=blocks fused_loss=true"
LEAK, CREEP = {"held_bytes": (100, 200, 300)}, {"held_bytes": (2**30, 2**30 + 9, 2**30 + 2**20)}


def screened(settings, outcome):
    if outcome == "retried":
        return studied("screen", settings, [490_000], memory={"allocator_retries": 2})
    if outcome in ("oom", "error"):
        return studied("screen", settings, [1], status=outcome)
    return studied("screen", settings, [outcome * 1000])


def effects(folder, *others):
    trials = [
        studied("baseline", "batch_size=4", [100_000]),
        *others,
        *(screened(f"batch_size={n} {FAST}", r) for n, r in {4: 125, 16: 480, 32: 500}.items()),
        studied("confirm", f"batch_size=32 {FAST}", [500_000] * 3),
    ]
    return dict(text.split(": ", 1) for text in contributions(loaded(folder, trials)))


@pytest.mark.parametrize(
    ("without", "expected"),
    [
        ({32: 400}, "1.25x"),
        ({16: 320}, "1.50x, measured with batch_size=16"),  # 32 might have fitted too
        ({8: 320}, None),
        ({16: 250, 32: "oom"}, "2.00x, as batch_size can grow from 16 to 32 with it"),
        ({16: 250, 32: "retried"}, "2.00x, as batch_size can grow from 16 to 32 with it"),
        ({4: 125, 32: "oom"}, "1.00x, measured with batch_size=4"),  # so might 8 and 16
        ({2: "error", 4: 125}, "1.00x, measured with batch_size=4"),
        ({4: 125, 8: "error"}, "1.00x, measured with batch_size=4"),
        ({16: "oom"}, "needed, since false does not fit, measured with batch_size=16"),
        ({32: "error"}, "needed, since false fails"),
        ({64: "oom"}, None),
    ],
)
def test_a_setting_gets_credit_for_a_size_only_if_it_is_what_lets_that_fit(
    tmp_path, without, expected
):
    unfused = [screened(f"batch_size={n} compile=blocks", rate) for n, rate in without.items()]
    found = effects(tmp_path, *unfused)
    assert (found["batch_size=32"], found.get("fused_loss=true")) == ("4.00x", expected)


def test_a_factor_from_other_settings_than_the_winners_names_them(tmp_path):
    found = effects(tmp_path, screened("batch_size=4 fused_loss=true", 110))
    assert found["fused_loss=true"] == "1.10x, measured with batch_size=4 compile=false"


def test_accumulation_is_a_change_where_the_global_batch_was_open(tmp_path):
    options = {"note": {"prefer_small_batch": True}, "fixed": ""}
    trials = [
        studied("baseline", "batch_size=8 accumulation=1", [100_000], **options),
        studied("confirm", "batch_size=8 accumulation=5", [120_000] * 3, **options),
    ]
    # The update takes a twentieth of the step, and would be made five times as often.
    assert contributions(loaded(tmp_path, trials)) == ["accumulation=5: 1.20x, projected"]


def test_a_single_change_gave_the_whole_gain(tmp_path):
    trials = [
        studied("baseline", "batch_size=8", [100_000]),
        studied("screen", "batch_size=16", [180_000]),
        studied("confirm", "batch_size=16", [200_000] * 3),
    ]
    assert contributions(loaded(tmp_path, trials)) == ["batch_size=16: 2.00x"]


def headline(folder, start_memory, winner_memory, size=32):
    trials = [
        studied("baseline", "batch_size=8", [100_000] * 3, memory=start_memory),
        studied("confirm", f"batch_size={size}", [97_000 * size / 8] * 3, memory=winner_memory),
    ]
    return headline_of(loaded(folder, trials))


def test_a_leak_is_not_excused_by_being_slower_at_a_larger_batch(tmp_path):
    said = headline(tmp_path, LEAK, CREEP)
    assert said.title == "No recommendation"
    assert "memory grows from step to step" in said.sentences[0]


def test_a_slight_but_steady_rise_in_memory_is_warned_of(tmp_path):
    said = headline(tmp_path, None, CREEP)
    assert said.title == "Recommended"
    assert "rose at every reading, by 1.0 MiB" in said.warnings[0]


def test_when_the_start_wins_no_gain_is_claimed(tmp_path):
    said = headline(tmp_path, None, None, size=8)
    assert "Gain over the start" not in [name for name, *_ in said.figures]
    assert "The starting settings are the best that it found." in said.sentences


@pytest.mark.parametrize(
    ("at_32", "needs"),
    [
        (Seen(status="error"), None),
        (Seen(status="oom", peak_bytes=40, cap_bytes=20), 40.4),
        (Seen(status="oom", peak_bytes=22, fixed_bytes=1, cap_bytes=20), 22.22),
    ],
)
def test_a_larger_cap_agrees_with_what_the_larger_size_did(at_32, needs):
    sizes = {"fixed_bytes": 1, "cap_bytes": 20}
    history = {Point(n, ()): Seen(status="ok", rate=n**0.5, peak_bytes=n, **sizes) for n in (8, 16)}
    history[Point(32, ())] = at_32
    space = Space(sizes=(8, 16, 32), choices={}, start=Point(8, ()), on_gpu=False)
    found = larger_cap(space, history, CostModel(space, history), Point(16, ()))
    assert found.get("bytes") == (needs and pytest.approx(needs))


def guess_under_a_cap(landscape, point):
    """What is said of the next size, had the cap ruled it out."""
    cap = landscape.truth[point].peak_bytes * 1.03
    history = {
        each: dataclasses.replace(seen, cap_bytes=cap)
        for each, seen in landscape.truth.items()
        if seen.ok and each.variant == point.variant and each.size <= point.size
    }
    own = typed({key: [label] for key, label in point.variant})
    space = dataclasses.replace(landscape.space, choices=own)
    return larger_cap(space, history, CostModel(space, history), point)


def test_a_larger_cap_holds_on_the_recorded_grids():
    caps = []
    for landscape in map(recorded, "ABC"):
        truth = {point: seen for point, seen in landscape.truth.items() if seen.ok}
        for point, seen in truth.items():
            larger = truth.get(point.but(point.size * 2))
            if larger and (said := guess_under_a_cap(landscape, point)):
                assert said["gain"] <= larger.rate / seen.rate <= said["gain_high"] + 0.01
                caps.append(said["bytes"] / larger.peak_bytes)
    assert len(caps) > 25
    assert 0.9 < min(caps) <= max(caps) < 1.31
    assert sum(cap >= 1 for cap in caps) >= 0.9 * len(caps)


def test_no_gain_is_promised_where_the_host_hides_the_devices_limit():
    rates = {
        2: 76.5,
        4: 145.4,
        8: 296.7,
    }  # gpt2-124m, eager, on an H100; 16 adds a tenth
    sizes = {"fixed_bytes": 2.6, "cap_bytes": 16, "host_share": 1.0}
    history = {
        Point(n, ()): Seen(status="ok", rate=rate, peak_bytes=2.6 + 1.15 * n, **sizes)
        for n, rate in rates.items()
    }
    space = Space(sizes=(2, 4, 8, 16), choices={}, start=Point(8, ()), on_gpu=True)
    said = larger_cap(space, history, CostModel(space, history), Point(8, ()))
    assert said["gain"] <= 1.1 <= said["gain_high"]


def test_a_slow_first_attempt_of_the_start_inflates_no_contribution(tmp_path):
    larger = {"size": 32, "bytes": 54.26 * 2**30, "gain": 0.999, "gain_high": 1.2}
    trials = [
        studied("baseline", "batch_size=8", [100, 1000, 1000]),
        studied("screen", "batch_size=16", [2000]),
        studied("confirm", "batch_size=16", [2000] * 3, note={"larger_cap": larger}),
    ]
    answer = headline_of(loaded(tmp_path, trials))
    said = " ".join([*answer.sentences, *answer.changes])
    assert "first attempt made only 100 tokens/s, and is not counted" in said
    assert answer.figure_lines[-1].startswith("Gain over the start: 2.00x")
    assert answer.figure_lines[-1].endswith("from 1,000 tokens/s)")
    assert "batch_size=16: 2.00x" in said
    assert "about 55 GiB would fit the winner at batch_size=32, for +0% to +20%" in said


@pytest.mark.parametrize(("gib", "kind"), [(55, "cap"), (98, "device")])
def test_no_cap_is_suggested_that_is_larger_than_the_device(tmp_path, gib, kind):
    larger = {"size": 32, "bytes": gib * 2**30, "gain": 1.0, "gain_high": 1.2}
    trials = [studied("confirm", "batch_size=16", [2000] * 3, note={"larger_cap": larger})]
    said = " ".join(headline_of(loaded(tmp_path, trials)).sentences)
    assert f"A {kind} of about {gib} GiB would fit" in said


def test_a_start_that_is_larger_than_the_data_set_is_said_to_be_out(tmp_path):
    facts = Facts(parameters=1, trainable_parameters=1, epoch_samples=5)
    options = {"note": {"prefer_small_batch": True}, "fixed": "", "facts": facts}
    trials = [
        studied("baseline", "batch_size=8 accumulation=1", [2000], **options),
        studied("confirm", "batch_size=4 accumulation=1", [1000] * 3, **options),
    ]
    said = " ".join(headline_of(loaded(tmp_path, trials)).sentences)
    assert "a step is larger than the data set of 5" in said


def test_a_slow_trial_is_not_shown_as_zero():
    assert describe_attempt(attempt(rate=0.0542)) == "ok, 0.0542 tokens/s, 4.00 GiB"
