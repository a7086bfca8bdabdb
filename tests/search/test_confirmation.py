"""Which finalists get another attempt."""

import dataclasses

import pytest

from sweep.records.verdict import Entry, Standing
from sweep.search.confirm import attempts_for_the_start, is_settled, may_beat
from tests.runs import CPU, repeated


@pytest.mark.parametrize(
    ("rate", "changes", "confirmations", "is_steady", "expected"),
    [
        (100.8, 4, 0, True, True),
        (100.9, 4, 1, True, False),
        (100.9, 4, 1, False, True),
        (101.2, 4, 1, True, True),
        (100.3, 4, 0, True, False),
        (99.3, 2, 1, True, True),
        (98.0, 2, 0, True, False),
    ],
)
def test_a_rival_is_repeated_only_while_it_may_win(
    rate, changes, confirmations, is_steady, expected
):
    leader, rival = Standing(100, changes=3, peak_bytes=1), Standing(rate, changes, peak_bytes=1)
    assert may_beat(rival, leader, confirmations=confirmations, is_steady=is_steady) == expected


@pytest.mark.parametrize(
    ("rates", "options", "expected"),
    [
        ([1000, 1001], {}, True),
        ([1000], {}, False),
        ([1000, 1003], {}, False),
        ([1000, 1001], {"host_share": 0.98}, False),
        ([1000, 1001], {"environment": CPU}, False),
        ([1000, 1001], {"shares": {"data": 0.3, "forward": 0.7}}, False),
        ([1000, 1001], {"memory": {"held_bytes": (2**30, 2**30 + 9, 2**30 + 99)}}, False),
    ],
)
def test_two_attempts_are_enough_only_where_a_gpu_is_the_limit(rates, options, expected):
    assert is_settled(Entry(tuple(repeated("batch_size=8", rates, **options)))) == expected


def test_a_simpler_rival_whose_screening_was_uneven_gets_its_turn():
    leader, rival = Standing(2990, changes=3, peak_bytes=1), Standing(2720, changes=1, peak_bytes=1)
    asked = {"confirmations": 0, "is_steady": False}
    assert not may_beat(rival, leader, **asked)
    assert may_beat(rival._replace(error=0.1), leader, **asked)


@pytest.mark.parametrize(
    ("rates", "seconds", "best", "expected"),
    [
        ([1000], 1, 5000, 2),
        ([1000], 12, 5000, 1),
        ([1000], 12, 1200, 2),
        ([1000, 1100], 1, 1200, 3),
        ([1000, 1100], 1, 5000, 2),
    ],
)
def test_a_start_that_is_slow_and_far_behind_is_not_timed_again(rates, seconds, best, expected):
    def lasting(record):
        tokens = round(record.rate * seconds)
        block = dataclasses.replace(record.blocks[0], seconds=seconds, tokens=tokens)
        return dataclasses.replace(record, blocks=(block,))

    start = Entry(tuple(map(lasting, repeated("batch_size=8", rates))))
    assert attempts_for_the_start(start, best, most=3) == expected
