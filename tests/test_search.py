"""The search, replayed against landscapes whose best point is known."""

import optuna
import pytest

from tests.landscapes import search, synthetic, tpe

optuna.logging.set_verbosity(optuna.logging.ERROR)


def share_of_best(landscape, point):
    return landscape.truth[point].rate / landscape.best if point else 0.0


def test_the_search_lands_near_the_best_in_half_of_tpes_trials():
    ours, theirs = [], []
    for seed in range(100):
        landscape = synthetic(seed)
        winner, screened = search(landscape, seed)
        assert len(set(screened)) == len(screened)
        assert landscape.truth[winner].ok
        ours.append(share_of_best(landscape, winner) >= 0.98)
        if seed < 20:
            theirs.append(share_of_best(landscape, tpe(landscape, seed, 2 * len(screened))) >= 0.98)
    assert sum(ours) >= 95
    assert sum(theirs) < sum(ours[:20])  # even with twice the trials


@pytest.mark.parametrize("status", ["oom", "error", "unsupported"])
def test_a_hopeless_search_ends_soon_and_recommends_nothing(status):
    landscape = synthetic(0)
    for point, seen in landscape.truth.items():
        landscape.truth[point] = type(seen)(status=status, cap_bytes=seen.cap_bytes)
    winner, screened = search(landscape, 0)
    assert winner is None
    assert len(screened) <= 12
