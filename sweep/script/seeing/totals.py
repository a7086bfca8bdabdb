"""From the steps that were seen to the counts of a record."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweep.records.record import Block
from sweep.script.loaders.counts import Counted
from sweep.script.seeing.watcher import Step


@dataclass(frozen=True, kw_only=True)
class Totals:
    """This rank's counts stand for each of the `ranks`, so that no rank waits for another."""

    ranks: int
    stated_samples: int | None  # script.samples_per_batch
    reads_tokens: bool = True  # an image model's batches may hold captions for another model
    is_causal: bool = False  # it is one of transformers' models that shift their `labels`
    trainers_batch_size: int | None = None

    def has_larger_batches(self, step: Step) -> bool:
        """Whether a trainer draws more than it trains on, as GRPO does to generate ahead."""
        drawn = (each.samples or 0 for batches in step.batches for each in batches)
        trained = max((each.samples or 0 for each in step.inputs), default=0)
        return 0 < trained <= (self.trainers_batch_size or 0) < max(drawn, default=0)

    def micro_batches(self, step: Step) -> int:
        if step.batches:
            return max(map(len, step.batches)) // self._drawn_for(step)
        return len(step.inputs) or step.backward_passes

    def _drawn_for(self, step: Step) -> int:
        """The ranks that this one draws for. Accelerate has rank 0 draw a stream for them all."""
        drawn = max(map(len, step.batches), default=0)
        return self.ranks if drawn and drawn == step.backward_passes * self.ranks else 1

    def samples(self, step: Step) -> int | None:
        if self.stated_samples:
            return self.stated_samples * self.micro_batches(step) * self.ranks
        return self._total(step, "samples")

    def _total(self, step: Step, name: str) -> int | None:
        """The loaders' count if they have one, and else the count at the model's input."""
        if name != "samples" and not self.reads_tokens:
            return None
        drawn = [each for batches in step.batches for each in batches]
        for counted, ranks in (
            ([] if self.has_larger_batches(step) else drawn, self.ranks // self._drawn_for(step)),
            (step.inputs, self.ranks),
        ):
            values = [getattr(each, name) for each in counted]
            if values and all(value is not None for value in values):
                return sum(map(int, values)) * ranks
        return None

    def tokens(self, step: Step) -> int | None:
        return self._total(step, "tokens")

    def block(self, steps: Sequence[Step]) -> Block:
        return Block(
            steps=len(steps),
            seconds=sum(step.seconds for step in steps),
            samples=sum(self.samples(step) or 0 for step in steps),
            micro_batches=sum(map(self.micro_batches, steps)),
            tokens=_sum([self.tokens(step) for step in steps]),
            padded_tokens=_sum([self._total(step, "padded_tokens") for step in steps]),
            trained_tokens=_sum([self._total(step, "targets") for step in steps])
            if self.is_causal
            else None,
        )


def counted_in(step: Step) -> list[Counted]:
    drawn = [each for batches in step.batches for each in batches]
    return drawn if drawn and all(each.shape for each in drawn) else step.inputs


def padding_share(batches: Sequence[Counted]) -> float:
    usual = [each for each in batches if each.padded_tokens and not each.is_longest]
    slots = sum(each.padded_tokens or 0 for each in usual)
    return 1 - sum(int(each.tokens or 0) for each in usual) / slots if slots else 0.0


def _sum(values: list[int | None]) -> int | None:
    return None if None in values else sum(filter(None, values))
