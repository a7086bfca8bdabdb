"""Guess what caused the trials that ended in an error, and so which other points would too."""

import functools

import numpy as np

from sweep.job.space import History
from sweep.search.choosing.points import Points

# How likely each kind of cause is beforehand. The two for sizes are shared among all sizes.
_ONE_VALUE, _ONE_TRAIT, _THAT_VARIANT, _THAT_POINT = 1.0, 0.5, 0.05, 0.001
_TOO_LARGE, _TOO_SMALL = 2.0, 0.5
_THE_VALUE_NAMED = 100.0  # by the trial's own message
_NAMED_ELSEWHERE = 2.0  # that value has run, but it fails wherever else it is tried
_EACH_FAILURE = 8.0  # a cause is this many times as likely for each failure that it explains


def chance_of_running(points: Points, history: History) -> np.ndarray:
    """Blame each error on what no good trial has: a setting, a size, or that very variant.

    A refusal that names a setting casts no doubt on points without it.
    """
    failed = [point for point, seen in history.items() if seen.status not in ("ok", "oom")]
    good = points.rows(point for point, seen in history.items() if seen.ok)
    bad, sizes = points.rows(failed), points.space.sizes

    @functools.cache
    def having(*pairs: tuple[str, str]) -> np.ndarray:
        return points.by_variant(lambda variant: all(pair in variant for pair in pairs))

    chance = np.ones(len(points))
    for point, row in zip(failed, bad, strict=True):
        # Each cause is its weight, and the rows that it would make fail.
        causes = [(_ONE_VALUE, having(pair)) for pair in point.variant]
        causes += [(_ONE_TRAIT, column > 0) for column in points.traits.values()]
        causes.append((_THAT_VARIANT, having(*point.variant)))
        if history[point].status != "unsupported":  # which no size can cure
            causes += [(_TOO_LARGE / len(sizes), points.sizes >= size) for size in sizes]
            causes += [(_TOO_SMALL / len(sizes), points.sizes <= size) for size in sizes]
        causes.append((_THAT_POINT, np.arange(len(points)) == row))
        if history[point].failed_to_compile:  # so does every point that has the same graph
            graph = having(*points.space.graph(point).variant)
            same = graph & (points.sizes == point.size)
            causes += [(_ONE_VALUE, graph), (_THAT_POINT, same)]
            if not same[good].any():
                causes = [(weight, hit) for weight, hit in causes if hit[same].all()]
        if named := [pair for pair in point.variant if pair[0] == history[point].refused]:
            elsewhere = ~np.isin(np.arange(len(points)), good)
            causes += [(_THE_VALUE_NAMED, having(*named)), (_NAMED_ELSEWHERE, elsewhere)]
            causes = [(weight, hit & having(*named)) for weight, hit in causes]
        fitting = [
            (weight * _EACH_FAILURE ** hit[bad].sum(), hit)
            for weight, hit in causes
            if hit[row] and not hit[good].any()
        ]
        total = sum(weight for weight, _ in fitting)
        chance = np.minimum(chance, 1 - sum(weight * hit for weight, hit in fitting) / total)
    return chance
