"""The one training step. Grids, the tuner, the profiler and `train` all call it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from sweep.base.errors import BadInput
from sweep.loop.feed import Loaded, Micro
from sweep.loop.parallel import GradientSync
from sweep.speed.update.setup import Setup

Mark = Callable[[str], None]


@dataclass
class Tally:
    """One step on one rank. The values stay on the device, since reading them would stall it."""

    values: dict[str, Any] = field(default_factory=dict)  # `loss`, named losses and metrics
    # The samples of each micro-batch, and its real, padded and trained tokens.
    counts: list[tuple[int, int | None, int | None, int | None]] = field(default_factory=list)

    def add(self, batch: Loaded, values: dict[str, Any], share: float) -> None:
        self.counts.append((batch.samples, batch.tokens, batch.padded_tokens, batch.trained_tokens))
        if not share:  # a mean over nothing is NaN
            return
        for name, value in values.items():
            part = value.detach().float() * share if isinstance(value, Tensor) else value * share
            self.values[name] = self.values[name] + part if name in self.values else part

    @property
    def tokens(self) -> int | None:
        counted = [tokens for _, tokens, *_ in self.counts if tokens is not None]
        return sum(counted) if len(counted) == len(self.counts) else None


@dataclass(frozen=True)
class Step:
    caller: nn.Module
    loss: Callable[[Any, Any], Any]
    setup: Setup
    gradient_sync: GradientSync

    def __call__(self, micros: Iterator[Micro], mark: Mark) -> Tally:
        """Take micro-batches up to the step's last, then update. `mark` hears each phase begin."""
        tally = Tally()
        mark("data")
        for micro in micros:
            self.accumulate(micro, mark, tally)
            if micro.last:
                break
            mark("data")
        mark("optimizer")
        self.setup.update()
        return tally

    def accumulate(self, micro: Micro, mark: Mark, tally: Tally) -> None:
        with self.gradient_sync(micro.last):
            mark("forward")
            with self.setup.forward():
                values = self.caller(lambda model: named(self.loss(model, micro.batch.data)))
            mark("backward")
            self.setup.backward(values["loss"] * micro.share)
        tally.add(micro.batch, values, micro.share)


def named(result: Any) -> dict[str, Any]:
    """What `Workload.loss` returned, as `loss`, the named losses and the metrics."""
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    losses, metrics = result if is_pair else (result, {})
    losses = dict(losses) if isinstance(losses, Mapping) else {"loss": losses}
    for name, value in losses.items():
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = (
                f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            )
            raise BadInput(
                f"Workload.loss must give one number for `{name}`, as a tensor, not {got}; "
                "return the micro-batch's mean."
            )
    if not losses or losses.keys() & metrics.keys() or "loss" in metrics:
        raise BadInput("Workload.loss needs at least one loss, and metrics with other names.")
    first, *others = losses.values()
    if others and "loss" in losses:
        losses["main_loss"] = losses.pop("loss")  # `loss` is the sum's name
    return {**losses, **metrics, "loss": sum(others, first)}
