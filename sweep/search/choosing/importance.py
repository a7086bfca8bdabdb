"""How much each searched setting mattered, by a fit to all of a study's measured points.

Optuna's own estimate looks only at the best tenth of the trials. In a short search that is one or
two points, so noise decides it.
"""

import numpy as np

from sweep.job.space import History

_RIDGE = 0.01  # small; it only settles the fit where two settings always changed together


def importances(history: History, size_key: str) -> dict[str, float]:
    """Shares that add up to 1, largest first. Empty if no setting was measured at two values."""
    good = {point: seen.rate for point, seen in history.items() if seen.ok}
    rows = [{size_key: str(point.size), **dict(point.variant)} for point in good]
    pairs = sorted({pair for row in rows for pair in row.items()})
    features = np.array([[row[key] == label for key, label in pairs] for row in rows], dtype=float)
    features, rates = features - features.mean(axis=0), np.log(list(good.values()))
    effects = np.linalg.solve(
        features.T @ features + _RIDGE * np.eye(len(pairs)), features.T @ (rates - rates.mean())
    )
    spreads = {}
    for key in rows[0]:
        own = [effect for pair, effect in zip(pairs, effects, strict=True) if pair[0] == key]
        if spread := float(np.var(own)):
            spreads[key] = spread
    total = sum(spreads.values())
    return {key: spreads[key] / total for key in sorted(spreads, key=lambda key: -spreads[key])}
