"""A workload together with what the product worked out about its data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from sweep.loop.data.examples import Examples
from sweep.loop.models.workload import Workload

Saver = Callable[[str, dict[str, Any]], None]  # takes a folder, and the model's state


@dataclass(frozen=True, kw_only=True)
class Built:
    workload: Workload
    task: str | None = None
    class_name: str | None = None  # where the model's own is that of a wrapper
    # This is None where the workload makes its own batches, or has an `IterableDataset`.
    examples: Examples | None = None
    held_out: Examples | None = None
    seq_len: int | None = None
    sides: tuple[int, ...] = ()  # of its images, in pixels
    # This is None where no formula applies. FLOPs are then counted by running the model.
    flops_per_token: float | None = None
    files: tuple[str, ...] = ()  # the paths of the user's code and data
    warnings: dict[str, str] = field(default_factory=dict)
    # With an adapter: the parameters without it. The frozen ones can then be built anew, so a
    # checkpoint leaves them out.
    base_parameters: int | None = None
    save_pretrained: Saver | None = None
    # Under FSDP: gives a part its real weights on the device, just before it is sharded.
    fill: Callable[[nn.Module], None] | None = None


def decoder_flops_per_token(
    model: nn.Module, *, layers: int, attention_width: int, examples: Examples
) -> float:
    """Forward and backward FLOPs as the PaLM paper counts them: 6 N + 12 L d T.

    N is the number of weights in matrices, L the layers, d the attention's width, and T the
    length that a token attends over.
    """
    matrices = sum(
        module.get_parameter("weight").numel()
        for module in model.modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    )
    return 6 * matrices + 12 * layers * attention_width * examples.attended_length
