"""Which examples go into which micro-batch. Every rank works out the same plan."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from sweep.base.errors import BadInput

MicroPlan = list[int]
StepPlan = list[list[MicroPlan]]  # by rank, then by micro-batch

# `Planner.typical` surveys the steps that hold about this many examples, within these bounds.
_SURVEYED_EXAMPLES = 2**15
_MIN_SURVEYED_STEPS, _MAX_SURVEYED_STEPS = 8, 512
# Of those it chooses the steps for about this many examples, within these bounds.
_TYPICAL_EXAMPLES = 2**10
_MIN_TYPICAL_STEPS, _MAX_TYPICAL_STEPS = 2, 8
_DRAWS = 2000  # it compares this many random choices of steps, and keeps the closest
# How much it counts against a choice to miss the average in: real tokens, tokens with padding,
# attention's work, and the number of micro-batches.
_MISS_WEIGHTS = (4, 2, 1, 1)


def fill_budget(
    indices: list[int], lengths: np.ndarray, budget: int, max_items: int
) -> list[MicroPlan]:
    """Cut examples into micro-batches of at most `budget` tokens, padding included.

    The longest come first, so that the examples of one micro-batch need little padding.
    """
    ordered = sorted(indices, key=lambda index: -lengths[index])
    batches, start = [], 0
    while start < len(ordered):
        rows = min(budget // int(lengths[ordered[start]]), max_items)
        batches.append(ordered[start : start + rows])
        start += rows
    return batches


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, examples: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(examples)


@dataclass(frozen=True, kw_only=True)
class Planner:
    """The examples are shuffled for each epoch, and each step takes the next few of them."""

    examples: int
    lengths: np.ndarray | None
    samples_per_step: int
    batch_size: int | None
    token_budget: int | None
    max_items: int
    world_size: int
    seed: int

    def __post_init__(self) -> None:
        if self.token_budget is None:
            return
        assert self.lengths is not None
        if (longest := int(self.lengths.max())) > self.token_budget:
            raise BadInput(
                f"token_budget={self.token_budget} cannot hold the longest example; "
                f"use at least {longest}, or a lower seq_len."
            )

    def step(self, number: int) -> StepPlan:
        start, end = number * self.samples_per_step, (number + 1) * self.samples_per_step
        indices: list[int] = []
        while start < end:
            epoch, place = divmod(start, self.examples)
            part = _epoch_order(self.seed, epoch, self.examples)[place : place + end - start]
            indices += part.tolist()
            start += len(part)
        return self.split(indices)

    def split(self, indices: list[int]) -> StepPlan:
        ranks = range(self.world_size)
        if self.token_budget is None:
            size = self.batch_size
            assert size is not None
            batches = [indices[start : start + size] for start in range(0, len(indices), size)]
            plan = [batches[rank :: self.world_size] for rank in ranks]
        else:
            lengths = self.lengths
            assert lengths is not None
            dealt = sorted(indices, key=lambda index: -lengths[index])
            plan = [
                fill_budget(
                    dealt[rank :: self.world_size], lengths, self.token_budget, self.max_items
                )
                for rank in ranks
            ]
            # Ranks communicate in every micro-batch, so they all need the same number.
            for batches in plan:
                while len(batches) < max(map(len, plan)):
                    fullest = max(batches, key=len)
                    batches.append(fullest[len(fullest) // 2 :])
                    del fullest[len(fullest) // 2 :]
        return plan

    def worst(self) -> list[MicroPlan]:
        """The micro-batches that could need the most memory, whatever the shuffle."""
        assert self.lengths is not None
        # A step may hold several epochs, and so several copies of the longest example.
        copies = math.ceil(self.samples_per_step / self.examples)
        order = np.argsort(-self.lengths, kind="stable").repeat(copies)
        if self.token_budget is None:
            return [order[: self.batch_size].tolist()]
        widths, firsts = np.unique(self.lengths[order], return_index=True)
        most = min(self.max_items, self.samples_per_step // self.world_size)
        rows = np.minimum(np.minimum(self.token_budget // widths, most), len(order) - firsts)
        # Depending on the model, memory grows with a batch's width, its tokens, attention's
        # square or its rows. Take the worst batch by each measure, and the widest of any tie.
        picks = set()
        for cost in (widths, rows * widths, rows * widths**2, rows):
            picks.add(int(np.flatnonzero(cost == cost.max())[-1]))
        return [order[firsts[pick] : firsts[pick] + rows[pick]].tolist() for pick in sorted(picks)]

    def can_accumulate(self) -> bool:
        """Whether any step could have more than one micro-batch."""
        on_rank = self.samples_per_step // self.world_size
        if self.token_budget is None or self.lengths is None:
            return on_rank != self.batch_size
        return on_rank > min(self.max_items, self.token_budget // int(self.lengths.max()))

    def typical(self, tokens: np.ndarray) -> list[int]:
        """A few steps whose tokens, padding and attention add up like the average step's.

        An attempt lasts seconds. The first few steps alone would misstate the padding by chance.
        """
        assert self.lengths is not None
        surveyed = _SURVEYED_EXAMPLES // self.samples_per_step
        surveyed = int(np.clip(surveyed, _MIN_SURVEYED_STEPS, _MAX_SURVEYED_STEPS))
        wanted = _TYPICAL_EXAMPLES // self.samples_per_step
        wanted = int(np.clip(wanted, _MIN_TYPICAL_STEPS, _MAX_TYPICAL_STEPS))
        costs = np.zeros((surveyed, len(_MISS_WEIGHTS)))
        for number in range(surveyed):
            for batches in self.step(number):
                for batch in batches:
                    width = int(self.lengths[batch].max())
                    padded = len(batch) * width
                    costs[number] += (tokens[batch].sum(), padded, padded * width, 1)
        # Sorting random numbers shuffles the steps. Each draw is the start of one such shuffle.
        draws = np.random.default_rng(self.seed).random((_DRAWS, surveyed)).argsort()[:, :wanted]
        misses = np.abs(costs[draws].mean(axis=1) / costs.mean(axis=0) - 1) @ _MISS_WEIGHTS
        return sorted(draws[misses.argmin()].tolist())
