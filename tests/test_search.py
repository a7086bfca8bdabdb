"""The search, replayed against landscapes whose best point is known."""

import dataclasses

import numpy as np
import optuna
import pytest

from sweep.search.cost_model import CostModel
from sweep.search.space import Point, Seen, Space
from tests.landscapes import Landscape, recorded, search, synthetic, tpe

optuna.logging.set_verbosity(optuna.logging.ERROR)


def share_of_best(landscape, point):
    return landscape.truth[point].rate / landscape.best if point else 0.0


@pytest.mark.slow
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
    assert sum(ours) >= 52  # of 200, 94% do; see docs/benchmarks.md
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


def test_a_size_that_ran_out_of_memory_is_not_tried_again_with_another_kernel():
    space, cap = synthetic(0).space, 16.0
    lean = space.start.but(32, compile="blocks-lean", fused_loss="true", allocator="expandable")
    space = dataclasses.replace(space, sizes=(8, 16, 32, 64))
    history = {
        lean: Seen(status="ok", rate=1, peak_bytes=9.0, fixed_bytes=2.6, cap_bytes=cap),
        lean.but(64): Seen(status="oom", cap_bytes=cap),
    }
    others = [lean.but(64, attention="cudnn"), lean.but(64, activation_checkpointing="true")]
    model = CostModel(space, history, [point.variant for point in others])
    chances = np.isfinite(model.draw(256)[model.points.rows(others)]).mean(axis=1)
    assert chances[0] < 0.2 < 0.9 < chances[1]
