"""What each of a winner's changes gave, from trials that differ in that setting alone.

The settings interact, so the factors need not multiply to the whole gain.
"""

from collections import defaultdict

from .load import Run
from .ranking import screened_rate

Rates = dict[int, float]  # by size; zero where it failed, or could not be relied on


def contributions(run: Run) -> list[str]:
    best, start = run.best, run.baseline
    if not (best and start and best.record.study and start.record.study):
        return []
    won, began = best.record.study.point, start.record.study.point
    size_key, *keys = won
    measured: dict[tuple[str, ...], Rates] = defaultdict(dict)
    for entry in run.entries:
        if (
            (note := entry.record.study)
            and entry.record.role != "confirm"
            and entry.record.finished
        ):
            rate = screened_rate(entry) if entry.is_sound else 0.0
            measured[tuple(note.point[key] for key in keys)][int(note.point[size_key])] = rate
    # The trials most like the winner speak first.
    variants = sorted(
        measured, key=lambda v: sum(won[k] != x for k, x in zip(keys, v, strict=True))
    )

    def effect(key: str, variant: tuple[str, ...]) -> str | None:
        new = measured[variant]
        if key == size_key:
            ours, theirs = new.get(int(won[key])), new.get(int(began[key]))
            if not ours or theirs is None:
                return None
            return f"{ours / theirs:.2f}x" if theirs else f"ran where {began[key]} failed"
        settings = dict(zip(keys, variant, strict=True))
        old = measured.get(tuple((settings | {key: began[key]}).values()))
        return (
            _compare(new, old, size_key, began[key]) if old and settings[key] == won[key] else None
        )

    found = []
    for key in (key for key in won if won[key] != began[key]):
        if text := next(filter(None, (effect(key, variant) for variant in variants)), None):
            found.append(f"{key}={won[key]} {text}")
    return found


def _compare(new: Rates, old: Rates, size_key: str, old_value: str) -> str | None:
    """A setting may pay by letting more fit, but only if the other is known not to fit as much."""
    ours, theirs = (max(rates, key=rates.__getitem__) for rates in (new, old))
    failed = [size for size, rate in old.items() if not rate and size <= ours]
    if not failed:
        shared = [size for size in new if new[size] and old.get(size)]
        size = max(shared, key=new.__getitem__, default=None)
        return None if size is None else f"{new[size] / old[size]:.2f}x"
    if not new[ours]:
        return None
    if not old[theirs]:
        return f"ran where {old_value} failed at {size_key}={min(failed)}"
    return f"{new[ours] / old[theirs]:.2f}x" + f" ({size_key}={ours} against {theirs})" * (
        ours != theirs
    )
