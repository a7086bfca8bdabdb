"""A dataset with what batching needs to know about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sweep.catalog.spec import TrialSpec

SYNTHETIC_EXAMPLES = 2**14


@dataclass(frozen=True, kw_only=True)
class Examples:
    dataset: Any
    collate: Callable[[list[Any]], Any]
    lengths: np.ndarray | None = None  # how wide each example makes its batch, padding included
    tokens: np.ndarray | None = None  # real tokens in each example; None: its length
    slots: Callable[[Any], int] | None = None  # a batch's tokens with padding; None: by its shape
    widest: Callable[[list[Any]], list[Any]] | None = None  # the worst that lengths cannot show
    static: bool = False  # every example has the same shape
    synthetic: bool = False
    truncated: int = 0
    attended_length: float = 0.0  # the length of the average token's document

    def real_tokens(self) -> np.ndarray | None:
        return self.lengths if self.tokens is None else self.tokens


def held_out_count(examples: int, spec: TrialSpec) -> int:
    """How many examples to set aside from the end: a twentieth, up to train.eval_examples."""
    return min(spec.train.eval_examples, max(examples // 20, 1)) if examples > 1 else 0
