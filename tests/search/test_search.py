"""The search, replayed against landscapes whose best point is known."""

import dataclasses
import itertools

import optuna
import pytest

from sweep.config.request import Request
from sweep.job.planning import plan_for
from sweep.job.space import Point, Seen, Space, leader_of
from sweep.records.record import Facts
from sweep.search.choosing.proposals import propose
from tests.landscapes import (
    Landscape,
    recorded,
    search,
    synthetic,
    tpe,
    typed,
    with_a_loader,
)

optuna.logging.set_verbosity(optuna.logging.ERROR)


def share_of_best(landscape, point):
    return landscape.truth[point].rate / landscape.best if point else 0.0


def test_the_search_lands_near_the_best_in_half_of_tpes_trials():
    ours, theirs = [], []
    for seed in range(60):
        landscape = synthetic(seed)
        winner, screened = search(landscape, seed)
        assert len(set(screened)) == len(screened)
        assert landscape.truth[winner].ok
        ours.append(share_of_best(landscape, winner) >= 0.98)
        if seed < 20:
            theirs.append(share_of_best(landscape, tpe(landscape, seed, 2 * len(screened))) >= 0.98)
    assert sum(ours) >= 57  # see docs/benchmarks.md
    assert sum(theirs) < sum(ours[:20])  # even with twice the trials


@pytest.mark.parametrize("job", ["A", "B", "C"])
def test_on_a_recorded_grid_the_search_is_right_in_half_of_tpes_trials(job):
    landscape, seeds = recorded(job), range(40)

    def is_reliable(winners):
        return sum(share_of_best(landscape, winner) >= 0.98 for winner in winners) >= 38

    winners = [search(landscape, seed)[0] for seed in seeds]
    assert all(landscape.truth[winner].ok for winner in winners)
    assert is_reliable(winners)
    # TPE has no rule for stopping, so both are judged by the trials that 95% of runs need.
    needed = next(n for n in range(1, 60) if is_reliable(search(landscape, s, n)[0] for s in seeds))
    assert not is_reliable(tpe(landscape, seed, 2 * needed) for seed in seeds)


@pytest.mark.parametrize("job", ["H", "I"])
def test_the_search_is_right_on_the_grids_of_other_families(job):
    landscape = recorded(job)
    for seed in range(10):
        winner, screened = search(landscape, seed)
        assert share_of_best(landscape, winner) >= 0.98
        assert len(screened) <= 10


@pytest.mark.parametrize("job", ["A", "B", "C"])
def test_each_change_is_undone_at_the_largest_size_that_fits(job):
    landscape = dataclasses.replace(recorded(job), noise=0.0)
    landscape.space = dataclasses.replace(landscape.space, explains=True)
    winner, screened = search(landscape, 0)
    sizes = [size for size in landscape.space.sizes if size <= winner.size]
    for key, start in set(landscape.space.start.variant) - set(winner.variant):
        fitting = [
            p for p in (winner.but(s, **{key: start}) for s in sizes) if landscape.truth[p].ok
        ]
        # The allocator changes so little that a leader with either may stand for both.
        assert {fitting[-1], fitting[-1].but(allocator="default")} & set(screened), key
    at_start = {point.variant for point in screened if point.size == landscape.space.start.size}
    assert any(point.size == winner.size and point.variant in at_start for point in screened)


def test_loader_workers_are_not_tried_while_no_step_waits_for_data():
    landscape, workers = recorded("C"), {str(count): count for count in (0, 1, 2, 4)}
    space = landscape.space
    choices = space.choices | {"data.workers": workers}
    start = Point(2, (*space.start.variant, ("data.workers", "0")))
    landscape.space = dataclasses.replace(space, choices=choices, start=start)
    landscape.truth = {
        Point(point.size, (*point.variant, ("data.workers", count))): seen
        for point, seen in landscape.truth.items()
        for count in workers
    }
    assert {point.variant[-1] for point in search(landscape, 0)[1]} == {("data.workers", "0")}


@pytest.mark.parametrize(("host_share", "next_sizes"), [(0.5, [4]), (1.0, [])])
def test_a_smaller_size_is_tried_only_where_the_device_is_the_limit(host_share, next_sizes):
    space = Space(sizes=(2, 4, 8), choices={}, start=Point(8, ()), on_gpu=True)
    history = {space.start: Seen(status="ok", rate=100, host_share=host_share)}
    assert [point.size for point in propose(space, history)[:1]] == next_sizes


def test_workers_that_came_with_a_larger_batch_do_not_get_its_credit():
    workers = {"data.workers": {"0": 0, "2": 2}}
    start = Point(8, (("data.workers", "0"),))
    space = Space(sizes=(8, 64), choices=workers, start=start, on_gpu=False)
    rates = {(8, "0"): 5, (8, "2"): 3, (64, "0"): 22, (64, "2"): 11}
    truth = {
        Point(size, (("data.workers", count),)): Seen(status="ok", rate=rate, data_share=0.3)
        for (size, count), rate in rates.items()
    }
    assert search(Landscape(space, truth, 0.0), 0)[0] == start.but(64)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_step_that_waits_for_data_still_gets_the_models_settings(on_gpu):
    landscapes = [with_a_loader(seed, on_gpu) for seed in range(40)]
    shares = [share_of_best(each, search(each, 0)[0]) for each in landscapes]
    assert sum(share >= 0.98 for share in shares) >= 37  # see docs/benchmarks.md


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("crowding", [1.3, 2])
def test_a_switch_is_not_blamed_for_workers_that_backfire(on_gpu, crowding):
    choices = {"data.workers": {"0": 0, "2": 2}, "channels_last": {"false": False, "true": True}}
    truth = {}
    for workers, switch in itertools.product(*choices.values()):
        work = 5 / (1.3 if switch == "true" else 1) * (crowding if workers == "2" else 1)
        step = work + (10 if workers == "2" else 1)
        point = Point(8, (("data.workers", workers), ("channels_last", switch)))
        truth[point] = Seen(status="ok", rate=8 / step, data_share=1 - work / step)
    start = next(iter(truth))
    space = Space(sizes=(8,), choices=choices, start=start, on_gpu=on_gpu)
    assert search(Landscape(space, truth, 0.0), 0)[0] == start.but(channels_last="true")


def test_a_switch_is_also_retried_where_the_start_has_the_workers():
    choices = {"data.workers": {"2": 2, "0": 0}, "channels_last": {"false": False, "true": True}}
    start = Point(8, (("data.workers", "2"), ("channels_last", "false")))
    plain = start.but(None, **{"data.workers": "0"})
    rates = {start: 3, start.but(channels_last="true"): 2, plain: 10}
    history = {point: Seen(status="ok", rate=rate) for point, rate in rates.items()}
    space = Space(sizes=(8,), choices=choices, start=start, on_gpu=False)
    assert propose(space, history) == [plain.but(channels_last="true")]


def test_a_switch_that_came_with_a_larger_batch_is_tried_without():
    """A small network's rates on a noisy CPU, without its waits. The switch cost it a fifth."""
    start = Point(8, (("channels_last", "false"),))
    choices = typed({"channels_last": ("false", "true")})
    space = Space(sizes=(8, 16, 32, 64, 128), choices=choices, start=start, on_gpu=False)
    history = {
        start.but(size, channels_last=label): Seen(status="ok", rate=rate)
        for size, label, rate in ((8, "false", 2872), (64, "true", 8861), (128, "true", 9024))
    }
    assert start.but(128) in propose(space, history)


@pytest.mark.parametrize("script", [(), ("python", "examples/train.py")])
@pytest.mark.parametrize("workers", [0, 2])
def test_workers_that_the_user_holds_still_load_beside_the_step(script, workers):
    request = Request([f"data.workers={workers}"], script_command=script)
    space = plan_for(request, request.first, []).space(None, on_gpu=False)
    assert space.has_workers(space.start.variant) == bool(workers)


def test_whole_models_compile_after_blocks_have_been_tried():
    landscape = synthetic(1)
    modes = [dict(point.variant)["compile"] for point in search(landscape, 0)[1]]
    assert 0 < modes.index("blocks") < modes.index("true")


@pytest.mark.parametrize("status", ["oom", "error", "unsupported"])
def test_a_hopeless_search_ends_soon_and_recommends_nothing(status):
    landscape = synthetic(0)
    for point, seen in landscape.truth.items():
        landscape.truth[point] = type(seen)(status=status, cap_bytes=seen.cap_bytes)
    winner, screened = search(landscape, 0)
    assert winner is None
    assert len(screened) <= 12


def image_model(seen, *overrides, **facts):
    """The space of a network of convolutions on a GPU. `seen` gives a point's result."""
    request = Request(["global_batch_size=1024", *overrides], searches=True)
    facts = Facts(parameters=1, trainable_parameters=1, module_kinds=("Conv2d",), **facts)
    space = plan_for(request, request.first, []).space(facts, on_gpu=True)
    points = itertools.product(space.sizes, *space.choices.values())
    points = [Point(size, tuple(zip(space.choices, rest, strict=True))) for size, *rest in points]
    return Landscape(space, {point: seen(point) for point in points}, 0.002)


def like_resnet(point):
    """Milliseconds and GiB, after ResNet-50 on an H100. cudnn_benchmark gains it nothing."""
    values = dict(point.variant)
    each = 0.17 if values["compile"] != "false" else 0.24
    each = 0.44 if values["compile"] == values["channels_last"] == "false" else each
    replays = values["cuda_graph"] == "true"
    device, host = each * point.size + (2.1 if replays else 3.3), 0.6 if replays else 20
    if (peak := 1.2 + 0.05 * point.size) > 24:
        return Seen(status="oom", cap_bytes=24)
    figures = {"peak_bytes": peak, "fixed_bytes": 1.2, "host_share": min(1, host / device)}
    return Seen(status="ok", rate=point.size / max(device, host), cap_bytes=24, **figures)


@pytest.mark.parametrize("seed", range(3))
def test_an_image_model_is_compiled_at_one_size_and_keeps_no_useless_switch(seed):
    landscape = image_model(like_resnet)
    screened = search(landscape, seed)[1]
    leader = leader_of(landscape.space, {point: landscape.truth[point] for point in screened})
    assert landscape.truth[leader].rate == landscape.best
    assert dict(leader.variant)["cudnn_benchmark"] == "false"
    fitting = [point for point in screened[1:] if landscape.truth[point].ok]
    assert {point.size for point in fitting if landscape.space.compile_scope(point.variant)} == {
        256
    }
    assert min(point.size for point in fitting) > landscape.space.start.size


@pytest.mark.parametrize(("has_both", "scope"), [(False, "blocks"), (True, "model")])
def test_an_encoder_decoder_is_also_compiled_whole(has_both, scope):
    def seen(point):
        values = dict(point.variant)
        each = {"false": 7.4, "true": 4.6, "reduce-overhead": 4.6}.get(values["compile"], 4.8)
        if (peak := 4.6 + 0.7 * point.size) > 24:
            return Seen(status="oom", cap_bytes=24)
        figures = {"peak_bytes": peak, "fixed_bytes": 4.6, "host_share": 0.5, "cap_bytes": 24}
        return Seen(status="ok", rate=point.size / (each * point.size + 4), **figures)

    fixed = ("channels_last=false", "cudnn_benchmark=false", "activation_checkpointing=false")
    landscape = image_model(
        seen, *fixed, has_layers=True, has_head=True, is_encoder_decoder=has_both
    )
    assert landscape.space.compile_scope(search(landscape, 0)[0].variant) == scope


@pytest.mark.parametrize(("kernels", "is_tried"), [((), True), (("cudnn",), False)])
def test_an_attention_kernel_is_not_tried_once_it_proves_to_be_torchs_own(kernels, is_tried):
    landscape = image_model(like_resnet, has_attention=True)
    later = image_model(like_resnet, has_attention=True, attention_kernels=kernels)
    landscape.space = dataclasses.replace(landscape.space, priors=later.space.priors)
    tried = {dict(point.variant)["attention"] for point in search(landscape, 0)[1]}
    assert ("cudnn" in tried) == is_tried


def test_while_steps_wait_for_data_the_models_settings_are_left_alone():
    def starved(point):
        workers = int(dict(point.variant)["data.workers"])
        load = 3 * point.size / max(workers, 0.9)
        figures = {"data_share": 1 - 0.1 * point.size / load, "host_share": 0.5}
        return Seen(status="ok", rate=point.size / load, **figures)

    fixed = ("batch_size=64", "compile=false", "channels_last=true", "cudnn_benchmark=false")
    landscape = image_model(starved, *fixed, has_layers=True, worker_counts=(0, 2, 8, 16))
    winner, screened = search(landscape, 0)
    assert dict(winner.variant)["data.workers"] == "16"
    assert {dict(point.variant)["activation_checkpointing"] for point in screened} == {"false"}


def test_prefetching_is_not_tried_without_workers():
    choices = {"data.workers": {"0": 0, "2": 2}, "data.prefetch": {"2": 2, "4": 4}}
    points = [Point(8, tuple(zip(choices, labels, strict=True))) for labels in ("02", "22", "24")]
    space = Space(sizes=(8,), choices=choices, start=points[0], on_gpu=True)
    history = {
        point: Seen(status="ok", rate=rate, data_share=0.5)
        for point, rate in zip(points, (10, 19, 21), strict=True)
    }
    assert propose(space, history) == []
