"""Which points are worth measuring next. This follows from the history alone, so it can resume."""

import itertools
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from sweep.base.checking import spell
from sweep.search.ablation import without_each_change
from sweep.search.cost_model import CostModel
from sweep.search.space import History, Point, Space, Variant, next_above

_DRAWS = 256
_WORTH_A_TRIAL = 0.0008  # the least expected gain in throughput
_LOST_IN_NOISE = 0.005  # a smaller gain could not be confirmed
_FURTHEST_JUMP = 8  # a far larger size could take minutes for one step
_FALLBACK_JUMP = 4  # from a start that failed, far enough to make a difference
_GPU_COMPILE_COST, _CPU_COMPILE_COST = 2.0, 5.0  # in eager trials
_COST_OF_A_CHANGE = 1.1  # of two equal hopes, the one with fewer changes is simpler to take home
_COMPILED_TOGETHER = 4
_SLOW_ROUND = 3  # trials' worth of expected gain that justify compiling whole models
# The candidates are found by climbing from the best variants, one change at a time.
_CLIMBERS, _CLIMBS = 4, 3


def propose(space: Space, history: History, compiled: Collection[Point] = ()) -> list[Point]:
    """The next candidates, best first, or none if the search is over.

    They complement each other, so they can be compiled, or measured, side by side. Those in
    `compiled` are cheap to measure, and so come sooner.
    """

    def allowed(points: Iterable[Point]) -> list[Point]:
        return [point for point in points if point not in history and space.allows(point)]

    if not any(seen.ok for seen in history.values()):
        return allowed(_until_one_runs(space, history))[:1]
    model, draws = _climb(space, history)
    best = max(history, key=lambda point: history[point].rate)
    return (
        _by_expected_gain(space, history, model, draws, compiled)
        or allowed(_listed_and_untried(space, history, best))
        or allowed(_just_below(space, history, best))
        or allowed(without_each_change(space, history, model))
    )


def _expected_gains(draws: np.ndarray, bar: np.ndarray) -> np.ndarray:
    return np.asarray((draws - bar - _LOST_IN_NOISE).clip(0).mean(axis=1))


def _climb(space: Space, history: History) -> tuple[CostModel, np.ndarray]:
    """A model of the variants around the good ones, and its draws."""
    ranked = sorted(history, key=lambda point: -history[point].rate)
    promising = list(dict.fromkeys(point.variant for point in ranked if history[point].ok))
    visited: list[Variant] = []
    for _ in range(_CLIMBS):
        visited += [variant for variant in promising if variant not in visited][:_CLIMBERS]
        around = [each for variant in visited for each in space.neighbours(variant)]
        model = CostModel(space, history, around)
        draws, variants = model.draw(_DRAWS), model.points.variants
        gains = _expected_gains(draws, draws[model.points.rows(history)].max(axis=0))
        best_of_each = gains.reshape(len(variants), -1).max(axis=1)
        promising = [variants[place] for place in np.argsort(-best_of_each, kind="stable")]
    return model, draws


def _by_expected_gain(
    space: Space, history: History, model: CostModel, draws: np.ndarray, compiled: Collection[Point]
) -> list[Point]:
    points, start = model.points, space.start
    largest = max(point.size for point, seen in history.items() if seen.ok)
    near = points.sizes <= max(largest * _FURTHEST_JUMP, next_above(largest, space.sizes) or 0)
    uncached = np.ones(len(points), dtype=bool)
    uncached[points.rows(point for point in compiled if point in points)] = False
    compiles = uncached & points.by_variant(lambda each: space.compiles(Point(start.size, each)))
    slow = uncached & points.by_variant(lambda each: space.compiles_slowly(Point(start.size, each)))
    costs = np.where(compiles, _GPU_COMPILE_COST if space.on_gpu else _CPU_COMPILE_COST, 1.0)
    changes = points.by_variant(lambda each: len(set(each) - set(start.variant)))
    # Beside a GPU several compile at once, so there a compile need not promise more than a trial.
    least = _WORTH_A_TRIAL if space.on_gpu else _WORTH_A_TRIAL * costs

    def choose(allowed: np.ndarray, count: int, entry_fee: float) -> list[Point]:
        """Each is judged by what it adds to the trials so far and to those chosen before it."""
        chosen: list[Point] = []
        bar = draws[points.rows(history)].max(axis=0)
        while len(chosen) < count:
            gains = _expected_gains(draws, bar)
            is_worth_it = allowed & (gains >= (least if chosen else least * entry_fee))
            if not is_worth_it.any():
                break
            scores = gains / costs / _COST_OF_A_CHANGE**changes
            row = int(np.where(is_worth_it, scores, 0).argmax())
            chosen.append(points[row])
            bar = np.maximum(bar, draws[row])
        return chosen

    # A round of compiling lasts as long as its slowest member, so slow ones wait, and go in pairs.
    return choose(near & ~slow, _COMPILED_TOGETHER, 1) or choose(near & slow, 2, _SLOW_ROUND)


def _listed_and_untried(space: Space, history: History, best: Point) -> Iterator[Point]:
    """The user expects a figure for each value that they listed, however little it promises."""
    tried = {pair for point in history for pair in point.variant}
    for key in space.listed:
        for label in space.choices[key]:
            if (key, label) not in tried:
                sizes = sorted(space.sizes, key=lambda size: abs(np.log(size / best.size)))
                points = (best.but(size, **{key: label}) for size in sizes)
                yield from itertools.islice(filter(space.allows, points), 1)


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
    base, sizes = space.start, space.sizes
    statuses = {seen.status for seen in history.values()}
    yield base
    if statuses - {"unsupported"}:
        smaller = [size for size in sizes if size <= base.size / _FALLBACK_JUMP]
        yield base.but(max(smaller, default=sizes[0]))
        yield base.but(sizes[0])
    if "oom" in statuses:
        leanest = {key: spell(space.declaration(key).leanest) for key in space.choices}
        lean = {key: label for key, label in leanest.items() if label in space.choices[key]}
        small, base = base.but(sizes[0]), base.but(sizes[0], **lean)
        yield base
        if base in history and history[base].status != "oom":  # one of them cannot apply
            yield from (small.but(None, **{key: label}) for key, label in lean.items())
    elif "error" in statuses:  # BatchNorm and contrastive losses fail on small batches
        larger = [size for size in sizes if size >= base.size * _FALLBACK_JUMP]
        yield base.but(min(larger, default=sizes[-1]))
    for key, values in space.choices.items():
        for label, value in values.items():
            may_fit = space.declaration(key).may_fit(value)
            if "unsupported" in statuses or ("oom" in statuses and may_fit):
                yield base.but(None, **{key: label})
