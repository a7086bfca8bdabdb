"""The batch sizes that a study may try, and the accumulation that goes with each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sweep.base.checking import Count, check
from sweep.base.errors import BadInput
from sweep.catalog.spec import Tune
from sweep.config.batches import MAX_GLOBAL_BATCH
from sweep.job.space import Variant

# Without an exact global batch, the sizes are the powers of two and, from 12, those halfway.
_LADDER = {base * 2**power for base in (1, 3) for power in range(25)} - {3, 6}


class Split(NamedTuple):
    """How a step's samples are divided."""

    ranks: int
    held: int | None  # an accumulation that the study may not change
    totals: tuple[int, int] | None  # the least and the most samples in a step


@dataclass
class Batches:
    """`ranks`, `held` and `totals` are as in `Split`, and are those of the start."""

    tune: Tune
    ranks: int
    held: int | None
    totals: tuple[int, int] | None
    listed: dict[Variant, Split] = field(default_factory=dict)  # where a listed key changes them
    most_samples: int = MAX_GLOBAL_BATCH  # in a step, where the user has not said how many
    sizes: tuple[int, ...] = ()

    @property
    def exact_total(self) -> int | None:
        return self.totals[0] if self.totals and self.totals[0] == self.totals[1] else None

    def split(self, variant: Variant | None) -> Split:
        """Without a variant, that of the start."""
        for pairs, split in self.listed.items():
            if variant is None or set(pairs) <= set(variant):
                return split
        return Split(self.ranks, self.held, self.totals)

    def accumulation(self, size: int, variant: Variant | None = None) -> int | None:
        """The most that goes with `size`, or None if none does."""
        ranks, held, totals = self.split(variant)
        unit, (low, high) = size * ranks, totals or (1, MAX_GLOBAL_BATCH)
        high = min(high, self.most_samples)
        most = high // unit if totals else min(self.tune.max_accumulation, high // unit)
        count = held or most
        return count if count and low <= count * unit <= high else None

    def fits(self, size: int) -> bool:
        return any(self.accumulation(size, variant) for variant in self.listed or [()])

    def add(self, size: int) -> None:
        self.sizes = tuple(sorted({*self.sizes, size}))

    def allow_every_size(self) -> None:
        limit, totals, exact = self.tune.max_batch_size, self.totals, self.exact_total
        ends = {end // self.ranks // (self.held or 1) for end in totals or ()}
        candidates = range(1, limit + 1) if exact else sorted((_LADDER | ends) - {0})
        self.sizes = tuple(size for size in candidates if size <= limit and self.fits(size))
        if not self.sizes:
            wanted = exact or (totals and list(totals))
            raise BadInput(
                f"No batch_size up to {limit} gives global_batch_size={wanted} "
                f"with parallel.world_size={self.ranks} and accumulation={self.held}."
            )

    def allow_only(self, sizes: Sequence[int]) -> list[str]:
        """Gives a note for the user if some of them cannot be tried."""
        self.sizes = tuple(filter(self.fits, sizes))
        total = " to ".join(map(str, dict.fromkeys(self.totals or ())))
        misfits = ",".join(str(size) for size in sizes if size not in self.sizes)
        problem = f"batch_size={misfits} cannot give the global batch{total and f' of {total}'}"
        if not self.sizes:
            raise BadInput(f"{problem}; list other sizes.")
        return [f"{problem}, and is skipped."] if misfits else []

    def stay_within(self, examples: int, sizes_are_given: bool) -> None:
        """A larger step would hold some examples twice. What the user asks for still stands."""
        if self.exact_total or self.listed or self.most_samples == examples:
            return
        unit = self.ranks * (self.held or 1)
        least = unit * (self.sizes[0] if sizes_are_given else 1)
        self.most_samples = max(examples, least, self.totals[0] if self.totals else 0)
        sizes = {*self.sizes} if sizes_are_given else {*self.sizes, self.most_samples // unit}
        limit = max(self.tune.max_batch_size, self.sizes[-1])
        if usable := sorted(size for size in sizes if size <= limit and self.accumulation(size)):
            self.sizes = tuple(usable)
        else:
            self.most_samples = MAX_GLOBAL_BATCH


def split_in(raw: dict[str, Any]) -> Split:
    return Split(
        ranks=check(Count, raw["parallel"].get("world_size"), "parallel.world_size"),
        held=check(Count | None, raw["accumulation"], "accumulation"),
        totals=batch_range(raw["global_batch_size"]),
    )


def batch_range(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    ends = [
        check(Count, end, "global_batch_size")
        for end in (value if type(value) is list else [value] * 2)
    ]
    if len(ends) != 2 or ends[0] > ends[1] or ends[1] > MAX_GLOBAL_BATCH:
        raise BadInput(
            f"global_batch_size={value} must be a number or a range [low,high], "
            f"up to the limit of {MAX_GLOBAL_BATCH:,}."
        )
    return ends[0], ends[1]
