"""Call a backbone with the parts of a batch, and give its outputs the batch's own shape."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sweep.speed.padding import parts
from sweep.speed.padding.attention import as_mask
from sweep.speed.padding.backbones import is_by_token
from sweep.speed.padding.parts import Part, Row

Inputs = dict[str, Any]
_MULTIPLE = {"cuda": 64}  # of a packed row's length; matrix units like whole tiles
_CALL_TOKENS = {"cuda": 2048, "cpu": 64}  # one more call takes about as long as so many tokens


class Method(NamedTuple):
    """One way to call a model without its padding. Which is exact depends on the model."""

    packs: bool
    cuts_left: bool = True
    # The position that the model gives a row's first real token. "column": its column.
    # None: it is told of no positions.
    first_position: int | str | None = None

    def parts(self, rows: Sequence[Row], mask: Tensor, most_tokens: float) -> list[Part]:
        kind, width = mask.device.type, mask.shape[1]
        if self.packs:
            return list(parts.packed(rows, width, most_tokens, _MULTIPLE.get(kind, 1)))
        cost = _CALL_TOKENS.get(kind, _CALL_TOKENS["cuda"])
        return list(parts.by_length(rows, width, most_tokens, cost, self.cuts_left))

    def positions(self, mask: Tensor) -> Tensor | None:
        if isinstance(self.first_position, int):
            return (mask.long().cumsum(1) + self.first_position - 1).clamp(min=0)
        columns = torch.arange(mask.shape[1], device=mask.device).unsqueeze(0)
        return columns if self.first_position else None


def call_in_parts(
    backbone: Any,
    forward: Callable[..., Any],
    inputs: Inputs,
    method: Method,
    dealt: Sequence[Part],
    recomputed: int = 0,
) -> Any:
    """The first `recomputed` parts keep no activations. Their backward passes come last."""
    mask = inputs["attention_mask"]
    if inputs.get("position_ids") is None and (positions := method.positions(mask)) is not None:
        inputs = inputs | {"position_ids": positions}

    def call(part: Part, taken: Tensor) -> Any:
        own = {
            key: _gathered(value, mask, taken) if is_by_token(key, value, mask) else value
            for key, value in inputs.items()
        }
        if part.offsets:
            offsets = torch.tensor(part.offsets, device="cpu").to(mask.device, non_blocking=True)
            own["attention_mask"] = as_mask(offsets, part.longest)
        return forward(backbone, **own)

    outputs, places = [], []
    for number, part in enumerate(dealt):
        taken = part.places.to(mask.device, non_blocking=True)
        if number < recomputed:  # torch restores the random state of its arguments' devices
            outputs.append(checkpoint(call, part, taken, use_reentrant=False))
        else:
            outputs.append(call(part, taken))
        places.append(taken.flatten()[: part.kept])
    return _put_back(backbone, outputs, dealt, torch.cat(places), mask.shape)


def _gathered(value: Tensor, mask: Tensor, places: Tensor) -> Tensor:
    """Places past the batch's end are those of copies of its rows."""
    return value.expand(*mask.shape, *value.shape[2:]).flatten(0, 1)[places % mask.numel()]


def _put_back(
    backbone: Any, outputs: Sequence[Any], dealt: Sequence[Part], places: Tensor, shape: torch.Size
) -> Any:
    rows = 1 + max(number for part in dealt for number in part.rows)  # with any copies

    def padded(states: Sequence[Tensor]) -> Tensor:
        pairs = zip(states, dealt, strict=True)
        values = torch.cat([each.flatten(0, 1)[: part.kept] for each, part in pairs])
        # Zeros would turn to NaN where the script normalises them, and stop a gradient at a ReLU.
        filler = values[0].detach().expand(rows * shape[1], *values.shape[1:])
        return filler.index_copy(0, places, values).unflatten(0, (rows, shape[1]))[: shape[0]]

    fields = {"last_hidden_state": padded([each["last_hidden_state"] for each in outputs])}
    if outputs[0].get("hidden_states"):
        layers = zip(*(each["hidden_states"] for each in outputs), strict=True)
        fields["hidden_states"] = tuple(map(padded, layers))  # type: ignore[assignment]
    if "pooler_output" in outputs[0]:
        fields["pooler_output"] = backbone.pooler(fields["last_hidden_state"])
    if others := [key for key in outputs[0] if key not in fields]:
        raise TypeError(f"it also gives {others[0]}")
    return dataclasses.replace(outputs[0], **fields)
