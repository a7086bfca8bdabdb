"""Keep the examples of a packed row apart. Its layout travels in place of the attention mask.

transformers hands a mask of four axes on as it is, also to a layer that is compiled or recomputed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sweep.base.undo import Undo
from sweep.speed.kernels.packed_attention import row_attention


def as_mask(offsets: Tensor, longest: int) -> Tensor:
    """The longest example's length is in its shape, which the compiler can leave open."""
    mask = offsets.to(torch.int32).view(1, 1, -1, 1).expand(-1, -1, -1, longest)
    torch._dynamo.maybe_mark_dynamic(mask, [2, 3])
    return mask


def route_packed_rows(backbone: Any, undo: Undo) -> None:
    """Every other call goes to the model's own kernel."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as kernels

    if (name := backbone.config._attn_implementation) in kernels:
        undo.callback(kernels.__setitem__, name, kernels[name])
        kernels[name] = _attending(kernels[name])


def _attending(own: Callable[..., Any]) -> Callable[..., Any]:
    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        *args: Any,
        **options: Any,
    ) -> Any:
        mask = attention_mask
        if not (isinstance(mask, Tensor) and mask.dtype is torch.int32 and mask.ndim == 4):
            return own(module, query, key, value, mask, *args, **options)
        is_causal = options.get("is_causal")
        mixed = row_attention(
            query,
            key,
            value,
            mask[0, 0, :, 0].contiguous(),
            mask.shape[3],
            is_causal=bool(getattr(module, "is_causal", True) if is_causal is None else is_causal),
            scale=options.get("scaling"),
            dropout=options.get("dropout", 0.0),
        )
        return mixed.transpose(1, 2).contiguous(), None

    return attend
