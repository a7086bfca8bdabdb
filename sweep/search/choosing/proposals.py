"""Which points are worth measuring next. This follows from the history alone, so it can resume."""

import itertools
import statistics
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from sweep.base.checking import spell
from sweep.catalog.settings import LOADER_SETTINGS, LOADER_WORKERS
from sweep.job.space import History, Point, Space, Variant, leader_of, next_above
from sweep.records.verdict import TIE
from sweep.search.choosing.ablation import without_each_change
from sweep.search.choosing.cost_model import CostModel

_DRAWS = 256
_LOADER_KEYS = {setting.key for setting in LOADER_SETTINGS}
# A candidate must promise this gain in throughput for each second that it costs. One that promises
# `TIE` is tried whatever it costs, since that repays minutes within a day of training.
_GAIN_FOR_A_SECOND = 0.0003
_LOST_IN_NOISE = 0.005  # a smaller gain could not be confirmed
_FURTHEST_JUMP = 8  # a far larger size could take minutes for one step
_FURTHEST_FALL = 4  # below the fastest size; far below it, the model's hopes are only its doubt
_FALLBACK_JUMP = 4  # from a start that failed, far enough to make a difference
_TRIAL_SECONDS = 4.0  # assumed, until one has been measured
_COMPILE_SECONDS = {None: 0.0, "blocks": 15.0, "model": 60.0}  # the same, by the scope
_LEAST_CHANCE = {None: 0.0, "blocks": 0.25, "model": 0.5}  # of fitting, to be worth compiling
_SHARE_BESIDE = 0.2  # of a compilation's time, what it adds to one that is running anyway
_COST_OF_A_CHANGE = 1.1  # of two equal hopes, the one with fewer changes is simpler to take home
_COMPILED_TOGETHER = {"blocks": 4, "model": 2}
# From this chance that a change gains nothing, it is tried without. The second is for a trial that
# needs a compilation of its own.
_MAYBE_USELESS, _LIKELY_USELESS = 0.05, 0.3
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
    model, draws = _climb(space, history)
    return (
        _by_expected_gain(space, history, model, draws, compiled)
        or allowed(_tried_only_with_workers(space, history, leader))
        or allowed(_listed_and_untried(space, history, leader))
        or allowed(_just_below(space, history, leader))
        or allowed(_simpler(space, history, leader))
        or allowed(without_each_change(space, history, model) if space.explains else ())
    )


def _fastest(history: History) -> Point:
    return max(history, key=lambda point: history[point].rate)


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


def _seconds(space: Space, history: History) -> tuple[float, dict[str | None, float]]:
    """What a trial takes, and what compiling takes in each scope."""
    trials = [seen.seconds for seen in history.values() if seen.ok and seen.seconds]
    compiles = {
        space.compile_scope(point.variant): seen.compile_seconds
        for point, seen in reversed(history.items())  # later ones may have shared kernels
        if seen.compile_seconds
    }
    return statistics.median(trials or [_TRIAL_SECONDS]), _COMPILE_SECONDS | compiles


def _by_expected_gain(
    space: Space, history: History, model: CostModel, draws: np.ndarray, compiled: Collection[Point]
) -> list[Point]:
    points = model.points
    largest = max(point.size for point, seen in history.items() if seen.ok)
    near = points.sizes <= max(largest * _FURTHEST_JUMP, next_above(largest, space.sizes) or 0)
    near &= points.sizes * _FURTHEST_FALL >= _fastest(history).size
    ready = {space.graph(p) for p in (*compiled, *(p for p in history if history[p].ok))}
    scopes = points.by_variant(space.compile_scope).astype(object)  # what is left to compile
    scopes[[row for row in np.flatnonzero(scopes) if space.graph(points[row]) in ready]] = None
    may_fit = np.isfinite(draws).mean(axis=1) >= [_LEAST_CHANCE[scope] for scope in scopes]
    trial_seconds, by_scope = _seconds(space, history)
    compile_seconds = np.array([by_scope[scope] for scope in scopes])
    changes = points.by_variant(space.changes)

    def choose(allowed: np.ndarray, count: int) -> list[Point]:
        """Each is judged by what it adds to the trials so far and to those chosen before it."""
        chosen: list[Point] = []
        bar, costs = draws[points.rows(history)].max(axis=0), trial_seconds + compile_seconds
        while len(chosen) < count:
            gains = _expected_gains(draws, bar)
            is_worth_it = gains >= np.minimum(_GAIN_FOR_A_SECOND * costs, TIE)
            scores = gains / costs / _COST_OF_A_CHANGE**changes
            scores = np.where(near & may_fit & allowed & is_worth_it, scores, 0)
            if not scores.any():
                break
            row = int(scores.argmax())
            chosen.append(points[row])
            bar = np.maximum(bar, draws[row])
            if scopes[row] and space.compiles_side_by_side:
                costs = trial_seconds + compile_seconds * _SHARE_BESIDE
        return chosen

    switches = set(_promising_switches(space, history, model, draws))
    has_free_switch = points.by_variant(lambda variant: not switches.isdisjoint(variant))
    # A round of compiling lasts as long as its slowest member, so whole models wait for the rest.
    is_slow = scopes == "model"
    return (
        choose(has_free_switch & (compile_seconds == 0), 1)
        or choose(~is_slow, _COMPILED_TOGETHER["blocks"])
        or choose(is_slow, _COMPILED_TOGETHER["model"])
    )


def _promising_switches(
    space: Space, history: History, model: CostModel, draws: np.ndarray
) -> Iterator[tuple[str, str]]:
    """The untried free settings that promise a gain by themselves."""
    fastest = _fastest(history)
    tried = {pair for point in history for pair in point.variant}
    for variant in space.neighbours(fastest.variant):
        rows = model.points.rows([Point(fastest.size, variant)])
        if _expected_gains(draws[rows], draws[model.points.row(fastest)]) >= TIE:
            yield from (pair for pair in set(variant) - tried if space.declaration(pair[0]).is_free)


def _simpler(space: Space, history: History, leader: Point) -> Iterator[Point]:
    """The leader without a change that may gain nothing.

    A key without priors may have got the credit for another that changed in the same trial. So may
    the loader's workers, whose own cost the model hardly knows. Where the leader is not compiled,
    a trial is so cheap that the model is asked only whether it would fit.
    """
    undone = {
        key: leader.but(None, **{key: label})
        for key, label in space.start.variant
        if (key, label) not in leader.variant
    }
    if not space.has_workers(space.start.variant):  # without them, prefetching does nothing
        undone.pop(LOADER_WORKERS.key, None)
    model = CostModel(space, history, [point.variant for point in undone.values()])
    draws = model.draw(_DRAWS)
    for key, point in undone.items():
        losses = draws[model.points.row(leader)] - draws[model.points.row(point)]
        compiles = space.compile_scope(point.variant) and space.declaration(key).changes_graph
        chance = _LIKELY_USELESS if compiles else _MAYBE_USELESS
        is_cheap = not space.compile_scope(leader.variant) and np.isfinite(np.median(losses))
        if is_cheap or (losses < TIE).mean() >= chance or not space.declaration(key).priors:
            yield point
    yield with_the_starts_loader(space, leader)


def with_the_starts_loader(space: Space, point: Point) -> Point:
    return point.but(None, **{k: label for k, label in space.start.variant if k in _LOADER_KEYS})


def _tried_only_with_workers(space: Space, history: History, leader: Point) -> Iterator[Point]:
    """Workers that backfire slow the rest of a step too, and another change gets the blame."""
    if space.has_workers(leader.variant):
        return
    tried = {pair for p in history if not space.has_workers(p.variant) for pair in p.variant}
    for point, seen in history.items():
        untried = {k: label for k, label in set(point.variant) - tried if k not in _LOADER_KEYS}
        if seen.ok and untried:
            yield leader.but(None, **untried)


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
    """The model does not expect a cliff until it has seen one, so look below the best size.

    Cliffs are too rare to compile a whole model for. Where the host is the limit, a smaller size
    takes as long for fewer samples.
    """
    if history[best].is_host_bound:
        return []
    measured = {point.size for point, seen in history.items() if seen.ok}
    smaller = [size for size in space.sizes if size < best.size]
    below = max((size for size in measured if size < best.size), default=0)
    gap = [size for size in smaller if size > below]
    if not gap or below * 2 >= best.size or space.compile_scope(best.variant) == "model":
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
