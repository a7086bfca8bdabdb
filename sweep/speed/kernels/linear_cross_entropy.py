"""Output projection and cross-entropy in chunks of rows, without the full logits.

Each chunk's logits are overwritten by their gradient at once, and both of the backward pass's
products follow. So nothing is computed twice, and only one chunk of logits ever exists.
"""

import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The most memory that one chunk of logits may take, by the type of device.
_CHUNK_BYTES = {"cuda": 2**30, "cpu": 2**23}
_TILE_ROWS = 128  # a chunk holds whole tiles of the projection kernel, which are this high
# On a GPU the vocabulary is padded to a multiple of this, since matrix units are several times
# slower on an odd size.
_ALIGNMENT = 64
# In fp16, gradients are stored times this, so that small probabilities do not underflow.
_FP16_GAIN = 1024.0
# The widest head that gets our own projection. In a wider one the products dominate, and
# cuBLAS's are faster than ours.
_NARROW = 1024
_HOPPER = (9, 0)  # the compute capability of the H100 and its kin
# Hopper's copy engine needs every row to begin at a multiple of 16 bytes, or 8 values of bf16.
_COPY_ALIGNMENT_BYTES = 16
_COPY_ALIGNMENT_VALUES = 8
_REFUSED: set[Callable[..., Tensor]] = set()  # the kernels that this card cannot run


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    dtype: torch.dtype,
) -> Tensor:
    """The summed loss of `hidden @ weight.T + bias`, with the products computed in `dtype`."""
    # Triton launches on the current device, wherever the tensors are.
    with torch.autocast(hidden.device.type, enabled=False), torch.cuda.device_of(hidden):
        return _Fused.apply(
            hidden, weight, bias, target, ignore_index, dtype, torch.is_grad_enabled()
        )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        ignore_index: int,
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        rows, classes = len(hidden), len(weight)
        extra = -classes % _ALIGNMENT if hidden.is_cuda else 0
        inputs, matrix, target = hidden.to(dtype), weight.to(dtype), target.contiguous()
        matrix = F.pad(matrix, (0, 0, 0, extra)) if extra else matrix
        shift = None if bias is None else F.pad(bias.to(dtype), (0, extra))
        needed = [training and needs for needs in ctx.needs_input_grad[:3]]
        wide = torch.promote_types(dtype, torch.float32)
        losses = hidden.new_empty(rows, dtype=wide)
        to_hidden = inputs.new_empty(inputs.shape) if needed[0] else None
        to_weight = None
        to_bias = hidden.new_zeros(len(matrix), dtype=wide) if needed[2] else None
        ctx.gain = _FP16_GAIN if dtype is torch.float16 else 1.0
        size = _chunk_rows(rows, len(matrix) * dtype.itemsize, hidden.device.type)
        buffer = inputs.new_empty(size, len(matrix))
        project = _exponentiating_projection(inputs, matrix) if bias is None else None
        # Our own projection leaves out one factor of each row's gradient. `backward` applies it.
        scales = hidden.new_ones(rows, dtype=wide)
        for start in range(0, rows, size):
            part = slice(start, start + size)
            logits, scaled = buffer[: min(size, rows - start)], inputs[part]
            projected = _unless_refused(
                project,
                inputs[part],
                matrix,
                target[part],
                gradients=logits,
                losses=losses[part],
                scales=scales[part],
                classes=classes,
                ignore_index=ignore_index,
            )
            if projected is not None:
                scaled = projected
            else:
                torch.mm(inputs[part], matrix.T, out=logits)
                if shift is not None:
                    logits += shift
                row = logits, target[part], losses[part], classes, ignore_index, ctx.gain
                if _unless_refused(_row_kernel(hidden.is_cuda), *row) is None:
                    _losses_and_gradients(*row)
            if to_hidden is not None:
                torch.mm(logits, matrix, out=to_hidden[part])
            if needed[1]:
                to_weight = _add_product(to_weight, logits.T, scaled, wide)
            if to_bias is not None:
                to_bias += logits.sum(0, dtype=wide)
        ctx.save_for_backward(to_hidden, to_weight, to_bias, scales)
        ctx.classes, ctx.hidden_type = classes, hidden.dtype
        return losses.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        to_hidden, to_weight, to_bias, scales = ctx.saved_tensors
        # A mean over no targets gives an infinite factor for gradients that are all zero.
        factor = (upstream / ctx.gain).nan_to_num(nan=float("nan"), posinf=0.0)
        if to_weight is not None and torch._C._autograd._get_current_graph_task_keep_graph():
            to_weight = to_weight.clone()  # it is scaled in place, and another pass may follow
        by_row = (scales * factor).unsqueeze(1)
        return (
            None if to_hidden is None else (to_hidden * by_row).to(ctx.hidden_type),
            None if to_weight is None else to_weight[: ctx.classes].mul_(factor),
            None if to_bias is None else to_bias[: ctx.classes] * factor,
            *[None] * 4,  # target, ignore_index, dtype and training have no gradient
        )


def _chunk_rows(rows: int, row_bytes: int, device_type: str) -> int:
    """The rows in one chunk, so that chunks are even, near the byte limit, and whole tiles."""
    chunks = max(1, -(-rows * row_bytes // _CHUNK_BYTES.get(device_type, _CHUNK_BYTES["cpu"])))
    return max(1, min(rows, -(-rows // (chunks * _TILE_ROWS)) * _TILE_ROWS))


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, wide: torch.dtype) -> Tensor:
    """`total + left @ right`, summed in full precision."""
    if left.is_cuda and left.dtype is not wide:
        result = _unless_refused(_add_narrow_product, total, left, right, wide)
        if result is not None:
            return result
    left, right = left.to(wide), right.to(wide)
    return left @ right if total is None else total.addmm_(left, right)


def _add_narrow_product(total: Tensor | None, left: Tensor, right: Tensor, wide: Any) -> Tensor:
    if total is None:
        return torch.mm(left, right, out_dtype=wide)
    return torch.addmm(total, left, right, out_dtype=wide, out=total)


def _unless_refused(
    kernel: Callable[..., Tensor] | None, *args: Any, **kwargs: Any
) -> Tensor | None:
    """None where the card cannot compile or launch the kernel. That shows before it writes."""
    if kernel is None or kernel in _REFUSED:
        return None
    try:
        return kernel(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's errors share no base class with torch's
        _REFUSED.add(kernel)
        message = f"The fused loss takes its general path, which is slower, because of {error!r}."
        warnings.warn(message, stacklevel=1)
        return None


def _exponentiating_projection(inputs: Tensor, matrix: Tensor) -> Callable[..., Tensor] | None:
    """The kernel that projects and exponentiates in one pass, or None where it does not apply.

    It needs bf16's range, and is shaped for the copy engine and shared memory of Hopper.
    """
    depth = inputs.shape[1]
    if not (
        inputs.is_cuda
        and inputs.dtype is torch.bfloat16
        and depth <= _NARROW
        and depth % _COPY_ALIGNMENT_VALUES == 0
        and all(
            each.is_contiguous() and each.data_ptr() % _COPY_ALIGNMENT_BYTES == 0
            for each in (inputs, matrix)
        )
        and torch.version.cuda
        and torch.cuda.get_device_capability(inputs.device) == _HOPPER
        and importlib.util.find_spec("triton")
    ):
        return None
    from sweep.speed.kernels.triton_projection import losses_and_unscaled_gradients

    return losses_and_unscaled_gradients


@functools.cache
def _row_kernel(on_gpu: bool) -> Callable[..., Tensor] | None:
    if on_gpu and importlib.util.find_spec("triton"):
        from sweep.speed.kernels.triton_cross_entropy import losses_and_gradients

        return losses_and_gradients
    return None


def _losses_and_gradients(
    logits: Tensor, target: Tensor, losses: Tensor, classes: int, ignore_index: int, gain: float
) -> None:
    """Fill `losses`, and overwrite `logits` by `gain` times the summed loss's gradient."""
    counted = (target != ignore_index).unsqueeze(1)
    column = target.unsqueeze(1) * counted
    log_p = logits[:, :classes].log_softmax(1, dtype=losses.dtype)
    losses.copy_(-(log_p.gather(1, column) * counted).squeeze(1))
    gradient = log_p.exp_().scatter_add_(1, column, log_p.new_full(column.shape, -1.0))
    logits[:, :classes] = gradient.mul_(counted * gain)
    logits[:, classes:] = 0
