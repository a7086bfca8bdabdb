"""Time the output projection with its loss, forward and backward: ours beside the alternatives.

Liger (`liger-kernel`) and Cut Cross-Entropy (`cut-cross-entropy`) join where they are installed.
"""

import contextlib
from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.testing import do_bench

from benchmarks.harness import print_row
from sweep.speed.kernels.linear_cross_entropy import linear_cross_entropy

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
HEADS = {"gpt2-124m": (32768, 768, 50304), "llama-1b": (8192, 2048, 128256)}


def eager(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), target)


def ours(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return linear_cross_entropy(hidden, weight, None, target, -100, torch.bfloat16) / len(target)


def candidates() -> dict[str, Loss]:
    found: dict[str, Loss] = {
        "eager": eager,
        "torch.compile": torch.compile(eager, dynamic=False),
        "stepsweep, general kernel": mock.patch(
            "sweep.speed.kernels.linear_cross_entropy._NARROW", 0
        )(ours),
        "stepsweep": ours,
    }
    with contextlib.suppress(ImportError):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        found["Liger"] = lambda h, w, t: LigerFusedLinearCrossEntropyLoss()(
            w.bfloat16(), h.bfloat16(), t
        )
    with contextlib.suppress(ImportError):
        import cut_cross_entropy

        cut = cut_cross_entropy.linear_cross_entropy
        found["Cut Cross-Entropy"] = lambda h, w, t: cut(h.bfloat16(), w.bfloat16(), t)
    return found


def measure(loss: Loss, tokens: int, width: int, classes: int) -> tuple[float, float, Tensor]:
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device="cuda", requires_grad=True)
    weight = (0.02 * torch.randn(classes, width, device="cuda")).requires_grad_()
    target = torch.randint(classes, (tokens,), device="cuda")

    def both_passes() -> tuple[Tensor, ...]:
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(hidden, weight, target)
        return torch.autograd.grad(value, (hidden, weight))

    milliseconds = do_bench(both_passes, warmup=100, rep=300, return_mode="median")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradient = both_passes()[1]
    return milliseconds, (torch.cuda.max_memory_allocated() - before) / 2**30, gradient


def main() -> None:
    print_row("Head", "Kernel", "ms", "GiB", "Weight gradient's distance from eager")
    for head, shape in HEADS.items():
        reference = None
        for name, loss in candidates().items():
            try:
                milliseconds, size, gradient = measure(loss, *shape)
            except Exception as error:
                print_row(head, name, f"{type(error).__name__}: {str(error)[:80]}")
                continue
            reference = gradient if reference is None else reference
            distance = (gradient - reference).norm() / reference.norm()
            print_row(head, name, f"{milliseconds:.1f}", f"{size:.2f}", f"{distance:.1e}")
