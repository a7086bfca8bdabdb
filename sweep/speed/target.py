"""What a speed setting is applied to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from sweep.base.errors import Unsupported
from sweep.base.undo import Undo
from sweep.catalog.spec import TrialSpec
from sweep.records.record import Facts


@dataclass
class TokenLimit:
    """Without padding, memory follows a batch's real tokens, and no trial sees the fullest batch.

    So a trial finds its peak on a batch that it fills up beyond the usual. Later calls keep the
    activations of at most as many tokens, and recompute the others in their backward pass.

    Attributes:
        seen: While a trial looks for its peak, the most tokens in one call, by whether an earlier
            micro-batch had left gradients.
    """

    most: int | None = None
    seen: Counter[bool] | None = None


@dataclass(kw_only=True)
class Target:
    model: nn.Module
    spec: TrialSpec
    device: torch.device
    layers: Sequence[nn.Module]
    head: nn.Module | None
    entries: Sequence[nn.Module] = ()  # the parts that may be called; without any, `model`
    static: bool = False  # all batches have one shape
    facts: Facts | None = None  # known in a trial, where a setting without effect is refused
    eager_part: nn.Module | None = None  # a setting has made this unfit for the compiler
    is_foreign: bool = False  # the code that trains the model does not know of our changes
    is_real_run: bool = False  # a batch that a setting cannot take must not end it
    token_limit: TokenLimit = field(default_factory=TokenLimit)
    undo: Undo = field(default_factory=Undo)

    def needed_layers(self, setting: str) -> Sequence[nn.Module]:
        if not self.layers:
            remedy = "keep them in a ModuleList" if self.is_foreign else "name them in `layers`"
            raise Unsupported(
                f"{setting} needs the model's repeated layers, and none were found; {remedy}."
            )
        return self.layers
