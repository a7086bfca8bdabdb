"""A projection that exponentiates its logits before it stores them. This needs Triton.

A row of `exp(logits - reference)` is the softmax but for a factor. That factor can go on the
narrow side of the backward products, so no pass over the logits is left. The reference is the
target's logit, which is known beforehand. A tile that would overflow takes a higher one, and only
rows with such a tile are read again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_LOG2_E = tl.constexpr(1.4426950408889634)
_HEADROOM = tl.constexpr(40.0)  # no stored value exceeds 2**40
# A tile of logits, and the depth of one product: the quickest of seven shapes on an H100.
_ROWS, _COLUMNS, _DEPTH = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)
_BAND = tl.constexpr(16)  # rows of tiles that are worked together, to share the L2 cache
_FEW_ROWS = tl.constexpr(16)


@triton.jit(do_not_specialize=["rows"])
def _target_logits(
    inputs: tl.tensor,
    matrix: tl.tensor,
    targets: tl.tensor,
    chosen: tl.tensor,
    rows: tl.int32,
    classes: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    row = tl.program_id(0) * _FEW_ROWS + tl.arange(0, _FEW_ROWS).to(tl.int64)
    target = tl.load(targets + row, mask=row < rows, other=-1)
    valid = (target >= 0) & (target < classes)
    total = tl.zeros((_FEW_ROWS, _COLUMNS), tl.float32)
    for start in range(0, depth, _COLUMNS):
        k = start + tl.arange(0, _COLUMNS)[None, :]
        inside = valid[:, None] & (k < depth)
        x = tl.load(inputs + row[:, None] * depth + k, mask=inside, other=0.0)
        w = tl.load(matrix + target[:, None] * depth + k, mask=inside, other=0.0)
        total += x.to(tl.float32) * w.to(tl.float32)
    tl.store(chosen + row, tl.sum(total, 1) * _LOG2_E, mask=row < rows)


@triton.jit(do_not_specialize=["rows"])
def _project(
    inputs: tl.tensor_descriptor,
    matrix: tl.tensor_descriptor,
    powers: tl.tensor_descriptor,
    chosen: tl.tensor,
    references: tl.tensor,
    sums: tl.tensor,
    rows: tl.int32,
    classes: tl.constexpr,
    depth: tl.constexpr,
    across: tl.constexpr,
    programs: tl.constexpr,
) -> None:
    """Each program works through many tiles, loading for the next while it finishes one."""
    down = tl.cdiv(rows, _ROWS)
    # A counter of its own lets the compiler overlap one tile's end with the next one's start.
    ending = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), down * across, programs, flatten=True):
        i, j = tl.swizzle2d(tile // across, tile % across, down, across, _BAND)
        logits = tl.zeros((_ROWS, _COLUMNS), tl.float32)
        for k in range((depth + _DEPTH - 1) // _DEPTH):
            x, w = inputs.load([i * _ROWS, k * _DEPTH]), matrix.load([j * _COLUMNS, k * _DEPTH])
            logits = tl.dot(x, w.T, logits)
        ending += programs
        top, left = tl.swizzle2d(ending // across, ending % across, down, across, _BAND)
        row = top * _ROWS + tl.arange(0, _ROWS)
        # In every tile: with a branch here, Triton 3.6 waits for the product on one side only.
        if classes < across * _COLUMNS:
            real = tl.arange(0, _COLUMNS)[None, :] < classes - left * _COLUMNS
            logits = tl.where(real, logits, -float("inf"))
        lowest = tl.max(logits, 1) * _LOG2_E - _HEADROOM
        reference = tl.maximum(tl.load(chosen + row, mask=row < rows, other=0.0), lowest)
        power = tl.exp2(logits * _LOG2_E - reference[:, None])
        tl.store(references + left * rows + row, reference, mask=row < rows)
        tl.store(sums + left * rows + row, tl.sum(power, 1), mask=row < rows)
        powers.store([top * _ROWS, left * _COLUMNS], power.to(powers.dtype))


@triton.jit(do_not_specialize=["rows"])
def _finish(
    inputs: tl.tensor,
    powers: tl.tensor,
    targets: tl.tensor,
    chosen: tl.tensor,
    references: tl.tensor,
    sums: tl.tensor,
    losses: tl.tensor,
    scales: tl.tensor,
    scaled: tl.tensor,
    rows: tl.int32,
    ignore_index: tl.constexpr,
    classes: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    across: tl.constexpr,
) -> None:
    row = tl.program_id(0) * _FEW_ROWS + tl.arange(0, _FEW_ROWS).to(tl.int64)
    present = row < rows
    own = tl.load(chosen + row, mask=present, other=0.0)
    target = tl.load(targets + row, mask=present, other=ignore_index)
    counted = target != ignore_index
    valid = (target >= 0) & (target < classes)
    # The target's gradient is minus the other classes' sum. Taken from a total, a small one would
    # drown in rounding, so the target's tile is summed again without it.
    home = tl.where(valid, target // _COLUMNS, 0)
    near = home[:, None] * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    stored = present[:, None] & (near < width)
    powers_near = tl.load(powers + row[:, None] * width + near, mask=stored, other=0.0)
    others = tl.sum(tl.where(near == target[:, None], 0.0, powers_near.to(tl.float32)), 1)
    common = tl.load(references + home * rows + row, mask=present, other=0.0)
    for first in range(0, across, 64):
        tile = first + tl.arange(0, 64)[None, :]
        at = tile * rows + row[:, None]
        inside = present[:, None] & (tile < across) & (tile != home[:, None])
        each = tl.load(references + at, mask=inside, other=-float("inf"))
        higher = tl.maximum(common, tl.max(each, 1))
        parts = tl.load(sums + at, mask=inside, other=0.0) * tl.exp2(each - higher[:, None])
        others = others * tl.exp2(common - higher) + tl.sum(parts, 1)
        common = higher
    tl.debug_barrier()  # the target's tile is read before it is rewritten
    if tl.max(tl.where(counted, common - own, 0.0)) > 0:
        for j in range(across):
            used = tl.load(references + j * rows + row, mask=present, other=0.0)
            column = j * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
            place = powers + row[:, None] * width + column
            there = present[:, None] & (column < width)
            power = tl.load(place, mask=there).to(tl.float32)
            tl.store(place, power * tl.exp2(used - common)[:, None], mask=there)
    tl.debug_barrier()  # the target's place is written after the row is
    tl.store(powers + row * width + target, -others, mask=counted & valid)
    total = others + tl.exp2(own - common)
    loss = tl.where(valid, (tl.log2(total) + (common - own)) / _LOG2_E, float("nan"))
    tl.store(losses + row, tl.where(counted, loss, 0.0), mask=present)
    scale = tl.where(counted, 1 / total, 0.0)
    tl.store(scales + row, scale, mask=present)
    for start in range(0, depth, _COLUMNS):
        k = start + tl.arange(0, _COLUMNS)[None, :]
        offset, within = row[:, None] * depth + k, present[:, None] & (k < depth)
        x = tl.load(inputs + offset, mask=within).to(tl.float32)
        tl.store(scaled + offset, x * scale[:, None], mask=within)


def losses_and_unscaled_gradients(
    inputs: Tensor,
    matrix: Tensor,
    target: Tensor,
    *,
    gradients: Tensor,
    losses: Tensor,
    scales: Tensor,
    classes: int,
    ignore_index: int,
) -> Tensor:
    """Fill the last three, so that `gradients * scales[:, None]` is the logits' gradient.

    Gives `inputs * scales[:, None]`. Rows of `matrix` from `classes` on are padding.
    """
    (rows, depth), width = inputs.shape, len(matrix)
    across, few = triton.cdiv(width, _COLUMNS.value), (triton.cdiv(rows, _FEW_ROWS.value),)
    programs = torch.cuda.get_device_properties(inputs.device).multi_processor_count
    chosen, scaled = torch.empty_like(losses), torch.empty_like(inputs)
    references, sums = losses.new_empty(2, across, rows)
    tiled = (
        TensorDescriptor.from_tensor(inputs, [_ROWS.value, _DEPTH.value]),
        TensorDescriptor.from_tensor(matrix, [_COLUMNS.value, _DEPTH.value]),
        TensorDescriptor.from_tensor(gradients, [_ROWS.value, _COLUMNS.value]),
    )
    notes = chosen, references, sums
    _target_logits[few](inputs, matrix, target, chosen, rows, classes, depth)
    _project[(programs,)](
        *tiled, *notes, rows, classes, depth, across, programs, num_warps=8, num_stages=3
    )
    shape = classes, width, depth, across
    _finish[few](
        inputs, gradients, target, *notes, losses, scales, scaled, rows, ignore_index, *shape
    )
    return scaled
