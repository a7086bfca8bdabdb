"""Attention that stays inside each document of a packed row."""

import torch
import torch.nn.functional as F
from torch import Tensor

if _HAS_VARLEN := torch.__version__ >= "2.11":  # a script may have an older one
    from torch.nn.attention.varlen import varlen_attn

# How many tokens a token sees before it and after it, if causal or not. -1 is any number.
_WINDOWS = {True: (-1, 0), False: (-1, -1)}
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
    """Attend causally within each document. All are [rows, heads, length, width].

    `offsets` says where each document begins and the last ends, with the rows laid end to end.
    """
    rows, _, length, _ = query.shape
    query, key, value = _alike(query, key, value)
    if _has_flash_kernel(query, value, dropout):
        return _flash(query, key, value, offsets, length, scale=scale, is_causal=True)
    place = torch.arange(rows * length, device=query.device, dtype=offsets.dtype)
    document = torch.bucketize(place, offsets, right=True).view(rows, 1, length)
    allowed = (document.unsqueeze(-1) == document.unsqueeze(-2)).tril()
    return F.scaled_dot_product_attention(query, key, value, allowed, dropout, scale=scale)


def row_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    longest: int,
    *,
    is_causal: bool,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """As `packed_attention`, for one long row. Its last document is a filler, and gets zeros."""
    query, key, value = _alike(query, key, value)
    token = torch.arange(query.shape[2], device=query.device, dtype=offsets.dtype)
    if _has_flash_kernel(query, value, dropout):
        mixed = _flash(query, key, value, offsets, longest, scale=scale, is_causal=is_causal)
    else:  # the documents are padded again, for attention alone
        starts, ends = offsets[:-2], offsets[1:-1]
        places = starts.unsqueeze(1) + torch.arange(longest, device=query.device)
        mask = None if is_causal else (places < ends.unsqueeze(1))[:, None, None]
        read = places.clamp(max=query.shape[2] - 1)
        query, key, value = (x[0][:, read].transpose(0, 1) for x in (query, key, value))
        mixed = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal, scale=scale
        )
        document = (token.unsqueeze(1) >= ends[:-1]).sum(1)
        column = (token - starts[document]).clamp(max=longest - 1)
        mixed = mixed[document, :, column].transpose(0, 1).unsqueeze(0)
    return mixed.where((token < offsets[-2]).unsqueeze(1), 0)


def _alike(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if key.shape[1] != (heads := query.shape[1]):
        key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
    # Under autocast a rotary embedding may have promoted queries and keys, but not values.
    return query.to(value.dtype), key.to(value.dtype), value


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    longest: int,
    *,
    scale: float | None,
    is_causal: bool,
) -> Tensor:
    rows, _, length, _ = query.shape
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    window = _WINDOWS[is_causal]
    mixed: Tensor = varlen_attn(  # type: ignore[assignment]
        query, key, value, offsets, offsets, longest, longest, scale=scale, window_size=window
    )
    return mixed.unflatten(0, (rows, length)).transpose(1, 2)


def _has_flash_kernel(query: Tensor, value: Tensor, dropout: float) -> bool:
    return (
        _HAS_VARLEN
        and not dropout
        and query.shape[-1] == value.shape[-1]
        and value.is_cuda
        and value.dtype in (torch.float16, torch.bfloat16)
        and value.shape[-1] % _FLASH_WIDTH_MULTIPLE == 0
        and value.shape[-1] <= _FLASH_MAX_WIDTH
        and torch.cuda.get_device_capability(value.device) >= _FLASH_MIN_CAPABILITY
    )
