"""A dataset with what batching needs to know about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from sweep.base.errors import BadInput
from sweep.catalog.spec import TrialSpec

SYNTHETIC_EXAMPLES = 2**14  # the size of a made-up dataset, whose examples are drawn on demand
_HELD_OUT_ONE_IN = 20  # without evaluation data, one example in this many is set aside
_SPLIT_STREAM = 2  # a part of the seed, so that the split is drawn apart from the shuffle


@dataclass(frozen=True, kw_only=True)
class Examples:
    """A dataset, how to make batches of it, and what is known of its examples.

    Attributes:
        dataset: Anything with `len` and indexing.
        collate: Makes a batch from a list of examples.
        lengths: How wide each example makes its batch, padding included.
        tokens: The real tokens in each example. If None, `lengths` counts them.
        slots: Counts a batch's tokens with padding. If None, the batch's shape gives the count.
        widest: Turns a batch's examples into their worst case for memory. It is needed where
            `lengths` cannot show that case, as when sources and targets are padded apart.
        static: Whether every example has the same shape.
        synthetic: Whether the examples are made up.
        truncated: How many examples were cut to `seq_len`.
        attended_length: The length of the document that a token is in, averaged over tokens.
    """

    dataset: Any
    collate: Callable[[list[Any]], Any]
    lengths: np.ndarray | None = None
    tokens: np.ndarray | None = None
    slots: Callable[[Any], int] | None = None
    widest: Callable[[list[Any]], list[Any]] | None = None
    static: bool = False
    synthetic: bool = False
    truncated: int = 0
    attended_length: float = 0.0

    def real_tokens(self) -> np.ndarray | None:
        return self.lengths if self.tokens is None else self.tokens


@dataclass(frozen=True)
class _MadeUp:
    make: Callable[[torch.Generator], Any]
    seed: int

    def __len__(self) -> int:
        return SYNTHETIC_EXAMPLES

    def __getitem__(self, index: int) -> Any:
        return self.make(torch.Generator().manual_seed(self.seed * 1_000_003 + index))


def made_up(make: Callable[[torch.Generator], Any], seed: int) -> Examples:
    """Random examples of one shape."""
    return Examples(
        dataset=_MadeUp(make, seed), collate=default_collate, static=True, synthetic=True
    )


def refuse_text_settings(spec: TrialSpec, read: str, *, has_seq_len: bool = False) -> None:
    given = {
        "data.min_len": getattr(spec.data, "min_len", None),
        "data.batching": spec.data.batching == "pack",
        "seq_len": spec.seq_len and not has_seq_len,
        "token_budget": spec.token_budget,
    }
    for key in filter(given.get, given):
        raise BadInput(f"{key} is for text, and this model reads {read}; leave it out.")


def split_off(examples: int, spec: TrialSpec) -> list[np.ndarray]:
    """The indices to train on and, if there are enough, those to evaluate on.

    The second are a twentieth, up to train.eval_examples. They are drawn, as a file may be sorted.
    """
    indices = np.arange(examples)
    if examples <= 1:
        return [indices]
    count = min(spec.train.eval_examples, max(examples // _HELD_OUT_ONE_IN, 1))
    generator = np.random.default_rng([spec.seed, 0, _SPLIT_STREAM])
    held = np.sort(generator.choice(examples, count, replace=False))
    return [np.delete(indices, held), held]
