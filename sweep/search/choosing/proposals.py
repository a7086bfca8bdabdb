"""Which points are worth measuring next. This follows from the history alone, so it can resume.

This is expected improvement per second. The cost model draws posterior samples. In each,
a point is worth its log rate, less a little for each setting that it changes. The next trial is the
one that is expected to add most to the best worth, for each second that it takes. The search ends
when no trial is expected to repay its time.
"""

import itertools
import statistics
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from sweep.base.checking import spell
from sweep.catalog.part_settings import LOADER_SETTINGS
from sweep.job.space import History, Point, Space, Variant, leader_of, next_above
from sweep.records.record import DATA_BOUND
from sweep.records.verdict import TIE
from sweep.search.choosing.ablation import without_each_change
from sweep.search.choosing.cost_model import CostModel

_DRAWS = 256
_LOADER_KEYS = {setting.key for setting in LOADER_SETTINGS}
_COST_OF_A_CHANGE = TIE / 2
# A trial must promise this gain for each second that it takes, and more for each as it gets long.
# One that promises `TIE` is tried whatever it takes, since that repays minutes within a day.
_GAIN_FOR_A_SECOND, _LONG_SECONDS = 0.00004, 30.0
_LOST_IN_NOISE = 0.002  # a smaller gain could not be confirmed, nor half the leader's spread
_FURTHEST_JUMP = 8  # a far larger size could take minutes for one step
_FALLBACK_JUMP = 4  # from a start that failed, far enough to make a difference
_TRIAL_SECONDS = 3.0  # assumed, until one has been measured
_COMPILE_SECONDS = {None: 0.0, "blocks": 15.0, "model": 60.0}  # the same, by the scope
_SHARE_BESIDE = 0.2  # of a compilation's time, what it adds to one that is running anyway
_COMPILED_TOGETHER = 4
# The candidates are found by climbing from the best variants, one change at a time.
_CLIMBERS, _CLIMBS = 4, 3


def propose(space: Space, history: History, compiled: Collection[Point] = ()) -> list[Point]:
    """The next candidates, best first, or none if the search is over.

    They complement each other, so they can be compiled, or measured, side by side. Those in
    `compiled` are cheap to measure, and so come sooner.
    """

    def allowed(points: Iterable[Point]) -> list[Point]:
        return [point for point in points if point not in history and space.allows(point)]

    if (leader := leader_of(space, history)) is None:
        return allowed(_until_one_runs(space, history))[:1]
    model, worths = _climb(space, history, leader)
    return (
        _by_expected_gain(space, history, model, worths, compiled)
        # These are figures that the user has asked for, whatever they promise.
        or allowed(_listed_and_untried(space, history, leader))
        or allowed(without_each_change(space, history, model) if space.explains else ())
    )


def _expected_gains(worths: np.ndarray, bar: np.ndarray) -> np.ndarray:
    return np.asarray((worths - bar).clip(0).mean(axis=1))


def _price(seconds: Any) -> Any:
    return np.minimum(_GAIN_FOR_A_SECOND * seconds * (1 + seconds / _LONG_SECONDS), TIE)


def _climb(space: Space, history: History, leader: Point) -> tuple[CostModel, np.ndarray]:
    """A model of the variants around the good ones, and each point's worth in each sample."""
    ranked = sorted(history, key=lambda point: -history[point].rate)
    promising = list(dict.fromkeys(point.variant for point in ranked if history[point].ok))
    # Once steps no longer wait for the loader, all that is left to ask is whether it was needed.
    settled = {*leader.variant, *space.start.variant}
    keys = () if history[leader].data_share > DATA_BOUND else _LOADER_KEYS

    def is_open(variant: Variant) -> bool:
        return all(pair in settled for pair in variant if pair[0] in keys)

    visited: list[Variant] = []
    for _ in range(_CLIMBS):
        visited += [variant for variant in promising if variant not in visited][:_CLIMBERS]
        around = [each for variant in visited for each in space.neighbours(variant)]
        model = CostModel(space, history, filter(is_open, around))
        points = model.points
        worths = model.draw(_DRAWS) - _COST_OF_A_CHANGE * points.by_variant(space.changes)[:, None]
        is_measured = np.isin(np.arange(len(points)), points.rows(history))
        worths[~is_measured] -= max(_LOST_IN_NOISE, history[leader].spread / 2)
        worths[~(points.by_variant(is_open) | is_measured)] = -np.inf
        gains = _expected_gains(worths, worths[is_measured].max(axis=0))
        best_of_each = gains.reshape(len(points.variants), -1).max(axis=1)
        promising = [points.variants[place] for place in np.argsort(-best_of_each, kind="stable")]
    return model, worths


def _seconds(
    space: Space, history: History, model: CostModel, compiled: Collection[Point]
) -> tuple[np.ndarray, np.ndarray]:
    """For each point, what its trial takes with any new start, and what is left to compile."""
    points, latest = model.points, next(reversed(history))
    trials = [seen.seconds for seen in history.values() if seen.ok and seen.seconds]
    trial = statistics.median_low(
        trials[1:] or [_TRIAL_SECONDS]
    )  # the first also paid for the start
    starts = points.by_variant(
        lambda variant: space.start_of(variant) != space.start_of(latest.variant)
    )
    starts |= (points.sizes != latest.size) & ("batch_size" in space.placeholders)
    by_scope = _COMPILE_SECONDS | {
        space.compile_scope(point.variant): seen.compile_seconds
        for point, seen in reversed(history.items())  # later ones may have shared kernels
        if seen.compile_seconds
    }
    compiling = points.by_variant(lambda variant: by_scope[space.compile_scope(variant)])
    ready = {space.graph(p) for p in (*compiled, *(p for p in history if history[p].ok))}
    for graph in ready:
        is_alike = points.by_variant(lambda v: set(graph.variant) <= set(v))  # noqa: B023
        compiling[is_alike & (points.sizes == graph.size)] = 0
    return np.where(starts, max(trials, default=trial), trial), compiling


def _by_expected_gain(
    space: Space,
    history: History,
    model: CostModel,
    worths: np.ndarray,
    compiled: Collection[Point],
) -> list[Point]:
    """Each is judged by what it adds to the trials so far and to those chosen before it."""
    points, (running, compiling) = model.points, _seconds(space, history, model, compiled)
    largest = max(point.size for point, seen in history.items() if seen.ok)
    allowed = points.sizes <= max(largest * _FURTHEST_JUMP, next_above(largest, space.sizes) or 0)
    beside = running + compiling * (_SHARE_BESIDE if space.compiles_side_by_side else 1)
    while True:
        bar, costs, open_ = worths[points.rows(history)].max(axis=0), running + compiling, allowed
        chosen, gained, spent = list[int](), 0.0, 0.0
        while len(chosen) < _COMPILED_TOGETHER:
            gains = _expected_gains(worths, bar)
            gains *= open_ & (gains >= _price(beside))
            if not gains.any():
                break
            chosen.append(row := int((gains / costs).argmax()))
            bar, gained, spent = (
                np.maximum(bar, worths[row]),
                gained + gains[row],
                spent + costs[row],
            )
            # A round of compiling lasts as long as its slowest member, which is its first.
            costs, open_ = beside, allowed & (compiling <= compiling[chosen[0]])
        if not chosen or gained >= _price(spent):
            return [points[row] for row in chosen]
        allowed = allowed & (compiling != compiling[chosen[0]])


def with_the_starts_loader(space: Space, point: Point) -> Point:
    return point.but(None, **{k: label for k, label in space.start.variant if k in _LOADER_KEYS})


def _listed_and_untried(space: Space, history: History, best: Point) -> Iterator[Point]:
    """The user expects a figure for each value that they listed, however little it promises."""
    tried = {pair for point in history for pair in point.variant}
    for key in space.listed:
        for label in space.choices[key]:
            if (key, label) not in tried:
                sizes = sorted(space.sizes, key=lambda size: abs(np.log(size / best.size)))
                points = (best.but(size, **{key: label}) for size in sizes)
                yield from itertools.islice(filter(space.allows, points), 1)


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
    refused = {seen.refused for seen in history.values()}
    for key in sorted(space.choices, key=lambda key: key not in refused):
        for label, value in space.choices[key].items():
            may_fit = space.declaration(key).may_fit(value)
            if "unsupported" in statuses or ("oom" in statuses and may_fit):
                yield base.but(None, **{key: label})
