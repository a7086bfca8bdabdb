"""How much each searched setting mattered, by a fit to all of a study's measured points.

Optuna's own estimate looks only at the best tenth of the trials. In a short search that is one or
two points, so noise decides it.
"""

import numpy as np

from sweep.job.space import History

_RIDGE = 0.01  # small; it only settles the fit where two settings always changed together
# Each refit penalises the settings that explained little. So where one setting explains all the
# rates, another that happened to change with it gets none of the credit.
_REFITS, _LEAST_SHARE = 5, 0.001


def importances(history: History, size_key: str) -> dict[str, float]:
    """Shares that add up to 1, largest first. Empty if no setting was measured at two values."""
    good = {point: seen.rate for point, seen in history.items() if seen.ok}
    rows = [{size_key: str(point.size), **dict(point.variant)} for point in good]
    pairs = sorted({pair for row in rows for pair in row.items()})
    features = np.array([[row[key] == label for key, label in pairs] for row in rows], dtype=float)
    features, rates = features - features.mean(axis=0), np.log(list(good.values()))
    keys, shares = np.array([key for key, _ in pairs]), dict.fromkeys(rows[0], 1.0)
    for _ in range(_REFITS):
        penalties = np.diag([_RIDGE / (shares[key] + _LEAST_SHARE) for key in keys])
        effects = np.linalg.solve(
            features.T @ features + penalties, features.T @ (rates - rates.mean())
        )
        spreads = {key: float(np.var(effects[keys == key])) for key in shares}
        shares = {key: spread / (sum(spreads.values()) or 1) for key, spread in spreads.items()}
    return {key: shares[key] for key in sorted(shares, key=lambda k: -shares[k]) if shares[key]}
