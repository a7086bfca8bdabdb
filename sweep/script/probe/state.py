"""Read what a script keeps beside its weights: schedules, counters, averages and progress bars."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from sweep.script.probe.bars import BARS
from sweep.trial.sketch import local_part
from sweep.trial.state.references import instances

_FAR_STEPS = [round(1.5**power) for power in range(36)]  # to read a schedule that is a function
# With the weights held still, an average of them would stand still too. So a few of them grow by
# this factor, which bf16 can still show, in each of the first steps.
_GROWTH, _GROWING_STEPS = 1.01, 3
_COMPARED_VALUES = 4096  # of a weight, to tell its copies from other tensors of its shape
_SAME_DIRECTION = 0.99


class State:
    """Call `step_ended` after each step. All that `read` gives has a name for messages."""

    def __init__(self, model: nn.Module) -> None:
        weights = [each for each in model.parameters() if each.requires_grad and each.ndim > 1]
        places = sorted({0, len(weights) // 2, len(weights) - 1}) if weights else []
        self.growing = [weights[place] for place in places]
        self._modules: list[nn.Module] = []
        self._numbers: defaultdict[str, list[float]] = defaultdict(list)
        self._bar_counts: list[dict[object, float]] = []

    @torch.no_grad()
    def step_ended(self) -> None:
        if len(self._bar_counts) < _GROWING_STEPS:
            for weight in self.growing:
                local_part(weight).data.mul_(_GROWTH)
        self._modules = self._modules or [m for m in instances(nn.Module) if "_buffers" in vars(m)]
        totals: Counter[str] = Counter()
        for module in self._modules:
            for name, value in _numbers_in(vars(module) | module._buffers):
                totals[f"{type(module).__name__}.{name}"] += value  # type: ignore[assignment]
        for name, value in totals.items():
            self._numbers[name].append(value)
        self._bar_counts.append({key: bar.count for key, bar in BARS.items()})

    def read(self) -> dict[str, list[float]]:
        found = {name: values for name, values in self._numbers.items() if _counts(values)}
        for schedule in instances(LRScheduler):
            for name, value in _numbers_in(vars(schedule) | _far_rates(schedule)):
                if name != "best":  # the best metric so far is no part of a schedule's plan
                    found.setdefault(f"{type(schedule).__name__}.{name}", []).append(value)
        found = {name: sorted(values) for name, values in found.items()}
        return found | {"an average of the weights": self._copies()}

    def bars(self) -> list[tuple[float | None, float]]:
        """Each bar that has moved since the first step: its total, and how far it moved."""
        first, last = self._bar_counts[0], self._bar_counts[-1]
        return [(BARS[key].total, last[key] - n) for key, n in first.items() if last[key] != n]

    @torch.no_grad()
    def _copies(self) -> list[float]:
        """How far each copy of a growing weight has followed it."""
        by_shape = defaultdict(list)
        for tensor in instances(Tensor):
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided:
                by_shape[tensor.shape].append(tensor)
        shares = set()
        for weight in self.growing:
            own = _first_values(weight)
            for other in by_shape[local_part(weight).shape]:
                if other.is_floating_point() and not other.is_meta:
                    values = _first_values(other)
                    if torch.cosine_similarity(values, own, dim=0) > _SAME_DIRECTION:
                        shares.add(float(values @ own / (own @ own)))
        return sorted(shares)


def _first_values(tensor: Tensor) -> Tensor:
    return local_part(tensor).flatten()[:_COMPARED_VALUES].cpu().double()


def _numbers_in(attributes: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in attributes.items():
        is_tensor = type(value) is Tensor and value.numel() == 1 and not value.is_meta
        is_count = is_tensor and not (value.is_floating_point() or value.is_complex())
        if not name.startswith("_") and (is_count or type(value) in (int, float)):
            yield name, float(value)


def _far_rates(schedule: LRScheduler) -> dict[str, float]:
    rates = {}
    for function, step in itertools.product(getattr(schedule, "lr_lambdas", ())[:1], _FAR_STEPS):
        try:
            rates[f"lr_lambda({step})"] = float(function(step))
        except Exception:  # it need not be defined past the run's end
            break
    return rates


def _counts(values: Sequence[float]) -> bool:
    """Whether it moves one way in every step, as a counter or a schedule does, and no loss."""
    pairs = list(itertools.pairwise(values))
    return bool(pairs) and (all(a < b for a, b in pairs) or all(a > b for a, b in pairs))
