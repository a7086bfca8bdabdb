"""What the cost model expects of points that have not been tried."""

import dataclasses

import numpy as np
import pytest

from sweep.job.space import Point, Seen, Space
from sweep.search.choosing.cost_model import CostModel
from sweep.search.choosing.seen import seen_in
from tests.landscapes import (
    ON_GPU,
    recorded,
    synthetic,
    typed,
)


def chances_of(space, history, points):
    """That each runs and fits."""
    model = CostModel(space, history, [point.variant for point in points])
    return np.isfinite(model.draw(256)[model.points.rows(points)]).mean(axis=1)


def test_a_size_that_ran_out_of_memory_is_not_tried_again_with_another_kernel():
    space, cap = synthetic(0).space, 16.0
    lean = space.start.but(32, compile="blocks-lean", fused_loss="true", allocator="expandable")
    space = dataclasses.replace(space, sizes=(8, 16, 32, 64))
    history = {
        lean: Seen(status="ok", rate=1, peak_bytes=9.0, fixed_bytes=2.6, cap_bytes=cap),
        lean.but(64): Seen(status="oom", cap_bytes=cap),
    }
    others = [lean.but(64, attention="cudnn"), lean.but(64, activation_checkpointing="true")]
    chances = chances_of(space, history, others)
    assert chances[0] < 0.2 < 0.9 < chances[1]


def test_a_refusal_is_blamed_on_the_setting_that_it_names(measure):
    varied = {"channels_last": "true", "fused_loss": "true"}
    record = dataclasses.replace(measure("channels_last=true", "fused_loss=true"), varied=varied)
    start = Point(8, tuple(dict.fromkeys(varied, "false").items()))
    choices = typed(dict.fromkeys(varied, ("false", "true")))
    space = Space(sizes=(8,), choices=choices, start=start, on_gpu=False)
    history = {start: Seen(status="ok", rate=1), start.but(**varied): seen_in(record, 1)}
    alone = [start.but(**{key: "true"}) for key in varied]
    refused, other = chances_of(space, history, alone)
    assert refused < 0.1 < 0.9 < other


def test_a_setting_that_has_run_is_still_blamed_for_its_refusals():
    """As with transformers, whose compiled layers can seldom be recorded as a CUDA graph."""
    choices = typed({"compile": ("false", "blocks"), "cuda_graph": ("false", "true")})
    start = Point(2, tuple(dict.fromkeys(choices, "false").items()))
    space = Space(sizes=(1, 2, 4, 8), choices=choices, start=start, **ON_GPU)
    compiled, both = start.but(compile="blocks"), start.but(compile="blocks", cuda_graph="true")
    ok, refused = Seen(status="ok", rate=1), Seen(status="unsupported", refused="cuda_graph")
    history = {start: ok, start.but(cuda_graph="true"): ok, both: refused}
    assert chances_of(space, history, [compiled])[0] == 1
    history[both.but(1)] = ok
    assert chances_of(space, history, [both.but(8)])[0] < 0.1


def test_a_graph_that_failed_to_compile_is_not_tried_with_another_loader():
    choices = dict.fromkeys(("compile", "channels_last", "data.pin_memory"), ("false", "true"))
    start = Point(8, tuple(dict.fromkeys(choices, "false").items()))
    space = Space(sizes=(8,), choices=typed(choices), start=start, **ON_GPU)
    both, ok = start.but(compile="true", channels_last="true"), Seen(status="ok", rate=1)
    history = {start: ok, start.but(channels_last="true"): ok}
    history[both.but(**{"data.pin_memory": "true"})] = Seen(status="error", failed_to_compile=True)
    again, alone = chances_of(space, history, [both, start.but(compile="true")])
    assert again == 0 and alone > 0.2


def test_buffers_of_one_size_are_not_expected_to_grow_with_the_batch():
    landscape = recorded("I")
    small = landscape.space.start.but(4, compile="blocks", fused_loss="true")
    model = CostModel(landscape.space, {small: landscape.truth[small]})
    needed = landscape.truth[small.but(8)].peak_bytes
    assert model.peak_bytes(small.but(8)) == pytest.approx(needed, rel=0.1)
