"""A workload together with what the product worked out about its data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from sweep.data.examples import Examples
from sweep.models.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Built:
    workload: Workload
    examples: Examples | None = None  # None: the workload's `batch` makes them
    held_out: Examples | None = None
    seq_len: int | None = None
    flops_per_token: float | None = None  # None: count them by running the model
    files: tuple[str, ...] = ()  # the user's code and data
    warnings: dict[str, str] = field(default_factory=dict)
    save_pretrained: Callable[[str, dict[str, Any]], None] | None = None


def decoder_flops_per_token(
    model: nn.Module, *, layers: int, attention_width: int, examples: Examples
) -> float:
    """Forward and backward FLOPs as the PaLM paper counts them: 6 N + 12 L d T."""
    matrices = sum(
        module.get_parameter("weight").numel()
        for module in model.modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    )
    return 6 * matrices + 12 * layers * attention_width * examples.attended_length
