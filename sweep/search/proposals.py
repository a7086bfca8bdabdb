"""Which points are worth measuring next. This follows from the history alone, so it can resume."""

from collections.abc import Collection, Iterator

import numpy as np

from sweep.search.ablation import without_each_change
from sweep.search.cost_model import CostModel
from sweep.search.space import History, Point, Space, next_above

_DRAWS = 256
_WORTH_A_TRIAL = 0.0008  # the expected gain in throughput
_LOST_IN_NOISE = 0.005
_FURTHEST_JUMP = 8  # a far larger size could take minutes for one step
_COMPILED_TOGETHER = 4
_SLOW_ROUND = 3  # trials' worth of expected gain
_LEANEST = {"fused_loss": "true", "activation_checkpointing": "true", "allocator": "expandable"}


def propose(space: Space, history: History, compiled: Collection[Point] = ()) -> list[Point]:
    """The next candidates, best first, or none if the search is over.

    They complement each other, so they can be compiled, or measured, side by side. Those in
    `compiled` are cheap to measure, and so come sooner.
    """
    if not any(seen.ok for seen in history.values()):
        return [point for point in _until_one_runs(space, history) if point not in history][:1]
    model, best = CostModel(space, history), max(history, key=lambda point: history[point].rate)
    return (
        _by_expected_gain(space, history, model, compiled)
        or _just_below(space, history, best)
        or without_each_change(space, history, model)
    )


def _by_expected_gain(
    space: Space, history: History, model: CostModel, compiled: Collection[Point]
) -> list[Point]:
    draws = model.draw(_DRAWS)
    largest = max(point.size for point, seen in history.items() if seen.ok)
    reach = max(largest * _FURTHEST_JUMP, next_above(largest, space.sizes) or 0)
    best = draws[[model.rows[point] for point in history]].max(axis=0)
    compiling = 2.0 if space.on_gpu else 5.0
    costs = np.array(
        [compiling if space.compiles(p) and p not in compiled else 1 for p in model.points]
    )
    # Of two equal hopes, try the one with fewer changes: it is simpler to take home.
    fuss = np.array(
        [1.1 ** len(set(point.variant) - set(space.start.variant)) for point in model.points]
    )
    least = _WORTH_A_TRIAL * (1 if space.on_gpu else costs)

    def choose(allowed: np.ndarray, count: int, entry_fee: float) -> list[Point]:
        chosen: list[Point] = []
        bar = best
        while len(chosen) < count:
            gains = (draws - bar - _LOST_IN_NOISE).clip(0).mean(axis=1)
            gains *= allowed & (gains >= least * (1 if chosen else entry_fee))
            if not gains.any():
                break
            row = int((gains / costs / fuss).argmax())
            chosen.append(model.points[row])
            bar = np.maximum(bar, draws[row])
        return chosen

    # A round of compiling lasts as long as its slowest job, so slow ones wait, and go in pairs.
    slow = np.array([space.compiles_slowly(p) and p not in compiled for p in model.points])
    near = model.sizes <= reach
    return choose(near & ~slow, _COMPILED_TOGETHER, 1) or choose(near & slow, 2, _SLOW_ROUND)


def _just_below(space: Space, history: History, best: Point) -> list[Point]:
    """The model does not expect a cliff until it has seen one, so look below the best size."""
    measured = {point.size for point, seen in history.items() if seen.ok}
    smaller = [size for size in space.sizes if size < best.size]
    below = max((size for size in measured if size < best.size), default=0)
    gap = [size for size in smaller if size > below]
    if not gap or below * 2 >= best.size:
        return []
    goal = (below * best.size) ** 0.5 if below else best.size / 2
    point = best.but(min(gap, key=lambda size: abs(np.log(size / goal))))
    return [point] if point not in history else []


def _until_one_runs(space: Space, history: History) -> Iterator[Point]:
    """From the start: smaller, then leaner, then with each other value of each setting."""
    yield (base := space.start)
    sizes, statuses = space.sizes, {seen.status for seen in history.values()}
    if statuses - {"unsupported"}:
        yield base.but(max((size for size in sizes if size <= base.size / 4), default=sizes[0]))
        yield base.but(sizes[0])
    if "oom" in statuses:
        lean = {
            key: value for key, value in _LEANEST.items() if value in space.choices.get(key, ())
        }
        small, base = base.but(sizes[0]), base.but(sizes[0], **lean)
        yield base
        if base in history and history[base].status != "oom":  # one of them cannot apply
            yield from (small.but(None, **{key: value}) for key, value in lean.items())
    elif "error" in statuses:  # BatchNorm and contrastive losses fail on small batches
        yield base.but(min((size for size in sizes if size >= base.size * 4), default=sizes[-1]))
    for key, values in space.choices.items():
        saves_memory = key in ("precision", "optimizer", "parallel", "compile")
        if "unsupported" in statuses or ("oom" in statuses and saves_memory):
            lighter = (value for value in values if "overhead" not in value)
            yield from (base.but(None, **{key: value}) for value in lighter)
