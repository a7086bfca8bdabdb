"""Take the padding out inside the call of a Hugging Face model's backbone, and put it back after.

The script keeps its batches, its shapes and its own loss, so each token keeps its weight.

    none     the rows are laid end to end, and attention keeps them apart
    sorted   rows of like length are run together, cut to the longest of them
"""

import warnings

from sweep.base.errors import Unsupported
from sweep.speed.padding.attention import route_packed_rows
from sweep.speed.padding.backbones import find_backbones, why_not_in_parts
from sweep.speed.padding.unpadded import OF_ONE_BATCH, Unpadded
from sweep.speed.structure import wrap_forward
from sweep.speed.target import Target


def apply(way: str, target: Target) -> None:
    if not (backbones := find_backbones(target.model)):
        raise Unsupported(f"padding={way} needs a Hugging Face model that takes an attention_mask.")
    if reason := why_not_in_parts(target):
        raise Unsupported(f"padding={way} may call the model several times, and {reason}.")
    for backbone in backbones:
        if way == "none":
            route_packed_rows(backbone, target.undo)
        backbone._unpadded = Unpadded(way, backbone, target)  # type: ignore[assignment]
        wrap_forward(backbone, backbone._unpadded.wrap)  # type: ignore[arg-type, union-attr]
    if target.head is not None:
        target.head._skips_ignored = True  # type: ignore[assignment]  # under the fused loss


def verify(way: str, target: Target) -> None:
    every: list[Unpadded] = [vars(each)["_unpadded"] for each in find_backbones(target.model)]
    if any(each.loss_reads_padding() for each in every):
        raise Unsupported(
            f"padding={way} would change the training, because the loss reads what the model "
            "gives for padding."
        )
    if not any(each.has_run for each in every):
        reason = next(filter(None, (each.obstacle for each in every)), "it was not called")
        if not (target.is_real_run and reason in OF_ONE_BATCH):
            raise Unsupported(f"padding={way} cannot apply to this model: {reason}.")
        warnings.warn(f"stepsweep: This batch keeps its padding, because {reason}.", stacklevel=1)
