"""Cross-entropy and its gradient in one GPU kernel. Import this only where Triton is installed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MOST_THREADS = 1024  # in one program, on NVIDIA's and AMD's cards
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    gain: tl.float32,
    ignore_index: tl.constexpr,
    classes: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One program for each row. Its second pass finds the row still in the L2 cache.

    Memory is the limit only while the loops stay this lean: they work in base 2, and whatever
    concerns the target alone happens outside them.
    """
    number = tl.program_id(0).to(tl.int64)
    row = logits + number * width
    target = tl.load(targets + number)
    counted = target != ignore_index
    valid = (target >= 0) & (target < classes)
    chosen = tl.load(row + target, mask=valid, other=float("nan")).to(tl.float32) * _LOG2_E
    peak, total = -float("inf"), 0.0
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        x = tl.load(
            row + columns, mask=columns < width, other=-float("inf"), eviction_policy="evict_last"
        ).to(tl.float32)
        if classes != width:
            x = tl.where(columns < classes, x, -float("inf"))
        higher = tl.maximum(peak, tl.max(x) * _LOG2_E)
        total = total * tl.exp2(peak - higher) + tl.sum(tl.exp2(x * _LOG2_E - higher))
        peak = higher
    log_total = peak + tl.log2(total)
    tl.store(losses + number, tl.where(counted, (log_total - chosen) / _LOG2_E, 0.0))
    offset = tl.where(counted, log_total - tl.log2(gain), float("inf"))
    tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        x = tl.load(row + columns, mask=columns < width, eviction_policy="evict_first")
        gradient = tl.exp2(x.to(tl.float32) * _LOG2_E - offset)
        if classes != width:
            gradient = tl.where(columns < classes, gradient, 0.0)
        tl.store(row + columns, gradient, mask=columns < width, eviction_policy="evict_first")
    tl.debug_barrier()
    tl.store(row + target, tl.exp2(chosen - offset) - gain, mask=counted & valid)


def losses_and_gradients(
    logits: Tensor, target: Tensor, losses: Tensor, classes: int, ignore_index: int, gain: float
) -> Tensor:
    """Fill and give `losses`, and overwrite `logits` by `gain` times the summed loss's gradient."""
    rows, width = logits.shape
    # The quickest on an H100 for vocabularies of 128,256, of 32,000 and of 50,304.
    block, warps = (32768, 32) if width > 2**16 else (16384 if width <= 2**15 else 8192, 16)
    block = min(block, triton.next_power_of_2(width))
    warp_threads = torch.cuda.get_device_properties(logits.device).warp_size  # 64 on ROCm
    warps = min(warps, max(1, block // 512), _MOST_THREADS // warp_threads)
    _kernel[(rows,)](
        logits, target, losses, gain, ignore_index, classes, width, block, num_warps=warps
    )
    return losses
