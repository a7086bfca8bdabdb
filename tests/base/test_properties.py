"""Properties that must hold for any input."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweep.base.errors import BadInput
from sweep.base.sizes import parse_size
from sweep.config.batches import BatchPlan, plan_batch
from sweep.loop.data.packing import pack
from sweep.loop.data.plan import Planner
from sweep.records.format import dump_record, parse_record
from sweep.records.record import Block, Memory, Record

UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "MiB": 2**20, "GiB": 2**30, "tib": 2**40}
small, lengths = st.integers(1, 12), st.lists(st.integers(1, 50), min_size=1, max_size=60)


@given(st.integers(1, 10**6), st.sampled_from(list(UNITS)), st.sampled_from(["", " "]))
def test_a_size_is_its_number_times_its_unit(number, unit, space):
    assert parse_size(f"{number}{space}{unit}", "cap").bytes_of(1) == number * UNITS[unit]


@given(st.text("0123456789.%GiBM -e", max_size=8))
def test_any_text_is_a_positive_size_or_a_message(text):
    try:
        assert parse_size(text, "cap").amount > 0
    except BadInput as error:
        assert str(error).startswith("cap=")


def test_shares_and_fractions_of_memory():
    assert parse_size("80%", "cap").bytes_of(1000) == 800
    assert parse_size("1.5GiB", "cap").bytes_of(0) == 3 * 2**29


@given(small, st.none() | small, st.none() | st.integers(1, 96), st.integers(1, 4))
def test_a_batch_plan_keeps_what_was_given_or_refuses(size, accumulation, total, ranks):
    asked = BatchPlan(batch_size=size, accumulation=accumulation, global_batch_size=total)
    counts = [accumulation] if accumulation else range(1, 97)
    if total and not any(size * count * ranks == total for count in counts):
        with pytest.raises(BadInput):
            plan_batch(asked, token_budget=None, world_size=ranks, size_is_given=True)
        return
    plan = plan_batch(asked, token_budget=None, world_size=ranks, size_is_given=True)
    assert plan.batch_size * plan.accumulation * ranks == plan.global_batch_size
    assert all(vars(plan)[key] == value for key, value in vars(asked).items() if value)


@given(lengths, small, st.integers(1, 3), st.none() | st.integers(50, 200), small)
def test_batching_uses_each_example_once_and_keeps_its_limits(
    lengths, on_rank, ranks, budget, items
):
    sizes = np.array(lengths)
    planner = Planner(
        examples=len(sizes),
        lengths=sizes,
        samples_per_step=on_rank * ranks,
        batch_size=None if budget else on_rank,
        token_budget=budget,
        max_items=items,
        world_size=ranks,
        seed=0,
    )
    steps = [planner.step(number) for number in range(len(sizes))]  # whole epochs
    batches = [batch for step in steps for rank in step for batch in rank]
    used = Counter(index for batch in batches for index in batch)
    assert used == dict.fromkeys(range(len(sizes)), on_rank * ranks)
    assert all(len({len(rank) for rank in step}) == 1 for step in steps)
    if budget:
        assert all(0 < len(b) <= items and len(b) * sizes[b].max() <= budget for b in batches)
    for power in (0, 1, 2):  # items, padded tokens, and attention's square
        made, worst = (
            max(len(batch) * sizes[batch].max() ** power for batch in each)
            for each in (batches, planner.worst())
        )
        assert made <= worst


@given(lengths, st.integers(50, 120))
def test_packing_overfills_no_row(lengths, row_length):
    filled = np.bincount(pack(np.array(lengths), row_length), weights=lengths)
    assert filled.sum() == sum(lengths)
    assert 0 < filled.min() <= filled.max() <= row_length


def test_the_timed_steps_have_the_datas_own_padding():
    sizes = np.random.default_rng(0).lognormal(4, 0.8, 20_000).clip(2, 1024).astype(int)
    options = {"batch_size": 8, "token_budget": None, "max_items": 8, "world_size": 1, "seed": 0}
    planner = Planner(examples=len(sizes), lengths=sizes, samples_per_step=8, **options)

    def efficiency(numbers):
        batches = [sizes[planner.step(number)[0][0]] for number in numbers]
        return sum(b.sum() for b in batches) / sum(8 * b.max() for b in batches)

    assert efficiency(planner.typical(sizes)) == pytest.approx(efficiency(range(2500)), rel=0.03)


finite = st.floats(1e-9, 1e9)
blocks = st.builds(
    Block,
    steps=small,
    seconds=finite,
    samples=small,
    micro_batches=small,
    tokens=st.none() | small,
    padded_tokens=st.none(),
)


@given(
    st.text(),
    st.none() | finite,
    st.lists(blocks, max_size=3).map(tuple),
    st.dictionaries(st.text(), st.text()),
    st.lists(st.integers(0, 2**60), max_size=3).map(tuple),
)
def test_a_record_survives_its_file(message, loss, blocks, texts, held):
    record = Record(
        trial=0,
        attempt=1,
        role="grid",
        status="ok",
        config=texts,
        message=message,
        first_loss=loss,
        blocks=blocks,
        warnings=texts,
        memory=Memory(kind="tensors", cap_bytes=1, device_bytes=2, held_bytes=held),
    )
    assert parse_record(dump_record(record)) == record
