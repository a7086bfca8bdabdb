"""A frozen linear layer with a low-rank adapter, forward and backward.

The adapter's product is written first, and the frozen product is added to it in the same buffer.
That saves a pass over the output. A 4-bit weight is unpacked for one product, and never kept.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

DENSE = ""  # in place of bitsandbytes' name for a 4-bit type

# As one operation, the compiler can neither take the sum apart nor keep an unpacked weight.
torch.library.define(
    "stepsweep::frozen_product",
    "(Tensor rows, Tensor[] weight, str packing, int[] sizes, bool transposed, "
    "Tensor? narrow, Tensor? wide) -> Tensor",
)
_product = torch.ops.stepsweep.frozen_product


def _unpacked(weight: Sequence[Tensor], packing: str, sizes: Sequence[int], dtype: Any) -> Tensor:
    """`weight` and `sizes` are as `parts_of` gives them."""
    if packing == DENSE:
        return weight[0].to(dtype)
    packed, scales, *nested = weight
    operations = torch.ops.bitsandbytes
    if nested:  # the scales are quantized too
        their_scales, code, offset = nested
        scales = operations.dequantize_blockwise(
            scales, their_scales, code, sizes[3], torch.float32
        )
        scales += offset
    return operations.dequantize_4bit(packed, scales, sizes[2], packing, sizes[:2], dtype)


def parts_of(weight: Any) -> tuple[list[Tensor], str, tuple[int, ...]]:
    """A bitsandbytes weight as plain tensors, its 4-bit type, and its shape and block sizes."""
    state = weight.quant_state
    tensors, sizes = [weight.data, state.absmax], (*state.shape, state.blocksize)
    if state.nested:
        tensors += [state.state2.absmax, state.state2.code, state.offset]
        sizes += (state.state2.blocksize,)
    return tensors, state.quant_type, sizes


@torch.library.impl("stepsweep::frozen_product", "default")
def _compute(
    rows: Tensor,
    weight: Sequence[Tensor],
    packing: str,
    sizes: Sequence[int],
    transposed: bool,
    narrow: Tensor | None,
    wide: Tensor | None,
) -> Tensor:
    matrix = _unpacked(weight, packing, sizes, rows.dtype)
    matrix = matrix.T if transposed else matrix
    if narrow is None or wide is None:
        return rows @ matrix
    return (narrow @ wide).addmm_(rows, matrix)


@torch.library.register_fake("stepsweep::frozen_product")
def _shape(rows: Tensor, _: Any, __: str, sizes: Sequence[int], transposed: bool, *___: Any) -> Any:
    return rows.new_empty(rows.shape[0], sizes[0] if transposed else sizes[1])


@register_flop_formula(_product)
def _flops(rows: Sequence[int], *arguments: Any, out_shape: Sequence[int]) -> int:
    """MFU counts these, and `compile=blocks-lean` judges by them what is cheap to recompute."""
    narrow = arguments[-2]
    return 2 * out_shape[0] * out_shape[1] * (rows[1] + (narrow[1] if narrow else 0))


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        down: Tensor | None,
        up: Tensor | None,
        packing: str,
        sizes: Sequence[int],
        *weight: Tensor,
    ) -> Any:
        ctx.packing, ctx.sizes = packing, sizes
        if down is None or up is None:
            ctx.save_for_backward(None, None, None, None, *weight)
            return _product(rows, list(weight), packing, sizes, True, None, None)
        narrow = rows @ down.T
        ctx.save_for_backward(rows, down, up, narrow, *weight)
        return _product(rows, list(weight), packing, sizes, True, narrow, up.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        rows, down, up, narrow, *weight = ctx.saved_tensors
        to_rows = to_narrow = to_down = to_up = None
        if down is not None:
            to_narrow = gradient @ up
            to_down, to_up = to_narrow.T @ rows, gradient.T @ narrow
        if ctx.needs_input_grad[0]:
            to_rows = _product(gradient, weight, ctx.packing, ctx.sizes, False, to_narrow, down)
        return to_rows, to_down, to_up, None, None, *(None for _ in weight)


# In torch 2.11, compiled checkpointing recomputes an operation, but not an autograd function.
torch.library.define(
    "stepsweep::adapted_linear",
    "(Tensor rows, Tensor? down, Tensor? up, str packing, int[] sizes, Tensor[] weight) -> Tensor",
)
adapted_linear = torch.ops.stepsweep.adapted_linear


@torch.library.impl("stepsweep::adapted_linear", "CompositeImplicitAutograd")
def _adapted_linear(
    rows: Tensor,
    down: Tensor | None,
    up: Tensor | None,
    packing: str,
    sizes: Sequence[int],
    weight: Sequence[Tensor],
) -> Any:
    """`rows @ (weight + up @ down).T`, in the type of `rows`. `down` and `up` may both be None."""
    return _Adapted.apply(rows, down, up, packing, sizes, *weight)
