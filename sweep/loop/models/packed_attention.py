"""Causal attention that stays inside each document of a packed row."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

_CAUSAL_WINDOW = (-1, 0)  # a token sees any number of tokens before it, and none after it
# FlashAttention needs Ampere or newer, and heads whose width is a multiple of 8, up to 256.
_FLASH_MIN_CAPABILITY = (8, 0)
_FLASH_WIDTH_MULTIPLE = 8
_FLASH_MAX_WIDTH = 256


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend within each document. Queries, keys and values are [rows, heads, length, width].

    `offsets` says where each document begins and the last ends, with the rows laid end to end.
    """
    rows, heads, length, width = query.shape
    if key.shape[1] != heads:
        key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
    # Under autocast a rotary embedding may have promoted queries and keys, but not values.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if not dropout and value.shape[-1] == width and _has_flash_kernel(value):
        query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        mixed: Tensor = varlen_attn(  # type: ignore[assignment]
            query,
            key,
            value,
            offsets,
            offsets,
            length,
            length,
            scale=scale,
            window_size=_CAUSAL_WINDOW,
        )
        return mixed.unflatten(0, (rows, length)).transpose(1, 2)
    place = torch.arange(rows * length, device=query.device, dtype=offsets.dtype)
    document = torch.bucketize(place, offsets, right=True).view(rows, 1, length)
    allowed = (document.unsqueeze(-1) == document.unsqueeze(-2)).tril()
    return F.scaled_dot_product_attention(query, key, value, allowed, dropout, scale=scale)


def _has_flash_kernel(x: Tensor) -> bool:
    return (
        x.is_cuda
        and x.dtype in (torch.float16, torch.bfloat16)
        and x.shape[-1] % _FLASH_WIDTH_MULTIPLE == 0
        and x.shape[-1] <= _FLASH_MAX_WIDTH
        and torch.cuda.get_device_capability(x.device) >= _FLASH_MIN_CAPABILITY
    )
