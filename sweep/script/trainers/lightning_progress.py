"""Lightning counts its progress in micro-batches. A checkpoint has them at the script's own size.

So it resumes at the same example with any settings, and without stepsweep.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from sweep.script.patching import around

_SCALE = "_stepsweep_scale"  # how many of the script's micro-batches each counted one stands for


def keep_checkpoints_at_own_size(kind: type) -> None:
    def save(original: Callable[..., Any], progress: Any) -> dict[str, Any]:
        return _times(original(progress), _scale_of(progress))

    def load(original: Callable[..., None], progress: Any, state: dict[str, Any]) -> None:
        original(progress, _times(state, 1 / _scale_of(progress)))

    around(kind, "state_dict", save)
    around(kind, "load_state_dict", load)


def count_in(progress: Any, size: int, own_size: int) -> None:
    """A checkpoint may have been loaded before the sizes were known."""
    if (scale := Fraction(size, own_size)) != _scale_of(progress):
        state = progress.state_dict()
        setattr(progress, _SCALE, scale)
        progress.load_state_dict(state)


def _scale_of(progress: Any) -> Fraction:
    return getattr(progress, _SCALE, Fraction(1))


def _times(state: dict[str, Any], factor: Fraction) -> dict[str, Any]:
    """The other counts stay as far behind `ready` as they were, which tells how far a batch got."""

    def scaled(counts: dict[str, int]) -> dict[str, int]:
        added = math.ceil(counts["ready"] * factor) - counts["ready"]
        return {name: count + added for name, count in counts.items()}

    return state | {part: scaled(state[part]) for part in ("total", "current")}
