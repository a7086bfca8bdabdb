"""Model FLOPs utilization: the model's own arithmetic, as a share of the card's dense peak."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from sweep.loop.assembly import Assembly
from sweep.loop.measuring.forgetting import forgetting
from sweep.loop.step import named
from sweep.records.record import Block

Shape = Sequence[int]
_PRODUCT = re.compile(r"mm\b|convolution|attention|rnn|lstm|gru|trilinear")
# Dense TFLOP/s from the makers' data sheets: 16-bit, TF32 and fp32. A name must match whole.
_PEAKS = {
    r"B200": (2250.0, 1125.0, 75.0),
    r"H100 (80GB HBM3|SXM5?( 80GB)?)|H200|H800|GH200( .+)?": (989.4, 494.7, 66.9),
    r"H100 PCIe|H800 PCIe": (756.5, 378.0, 51.2),
    r"H20(-3e)?": (148.0, 74.0, 44.0),
    r"H100 NVL|H200 NVL": (835.5, 417.5, 60.0),
    r"A100[- ](SXM4-[48]0GB|PCIE-40GB|80GB PCIe)": (312.0, 156.0, 19.5),
    r"L40S": (362.05, 183.0, 91.6),
    r"L4": (121.0, 60.0, 30.3),
    r"A10": (125.0, 62.5, 31.2),
    r"A10G": (70.0, 35.0, 35.0),
    r"A40": (149.7, 74.8, 37.4),
    r"RTX A6000": (154.8, 77.4, 38.7),
    r"T4": (65.0, None, 8.1),
    r"V100-SXM2-(16|32)GB": (125.0, None, 15.7),
    r"V100-PCIE-(16|32)GB": (112.0, None, 14.0),
    # Training sums in fp32, which halves a GeForce card's 16-bit peak.
    r"GeForce RTX 3090": (71.0, 35.6, 35.6),
    r"GeForce RTX 4090": (165.2, 82.6, 82.6),
    r"GeForce RTX 5090": (209.5, 104.8, 104.8),
    r"AMD Instinct MI300X( OAM| VF)?": (1307.4, 653.7, 163.4),
}


def _attention_flops(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _grouped_flops(left: Shape, right: Shape, *_: Any, **__: Any) -> int:
    """The product of a mixture of experts. Each row goes to one group, unless both are batches."""
    batches = left[0] if len(left) == len(right) == 3 else 1
    return 2 * batches * left[-2] * left[-1] * right[-1]


def _formulas() -> dict[Any, Any]:
    """torch's own leave some kernels out, and credit attention for what it recomputes."""
    formulas: dict[Any, Any] = {torch.ops.aten._grouped_mm: _grouped_flops}
    for kernel in ("flash", "efficient", "cudnn"):
        for suffix in ("", "_for_cpu") if kernel == "flash" else ("",):
            name = f"_scaled_dot_product_{kernel}_attention{suffix}"
            formulas[getattr(torch.ops.aten, name)] = _attention_flops
            formulas[getattr(torch.ops.aten, f"{name}_backward")] = lambda _, *inputs, **__: (
                2 * _attention_flops(*inputs)
            )
    return formulas


_FORMULAS = _formulas()


class _Products(TorchDispatchMode):
    """Notes the operations that may do much arithmetic: by their name, or as a library's own."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace not in ("aten", "prim", "profiler") or _PRODUCT.search(func.__name__):
            self.operations.add(func.overloadpacket)
        return func(*args, **kwargs or {})


def peak_tflops(card: str, compute: torch.dtype, tf32: bool) -> float | None:
    for pattern, (half, with_tf32, full) in _PEAKS.items():
        if re.fullmatch(f"(NVIDIA |Tesla )?({pattern})", card):
            if compute is not torch.float32:
                return half
            return with_tf32 if tf32 else full
    return None


def utilization(assembly: Assembly, blocks: list[Block]) -> float | None:
    device, numerics, peak = assembly.place.device, assembly.numerics, assembly.spec.peak_tflops
    if peak is None and device.type == "cuda":
        peak = peak_tflops(torch.cuda.get_device_name(device), numerics.compute, numerics.tf32)
    if peak is None:
        return None
    samples, tokens = sum(b.samples for b in blocks), sum(b.tokens or 0 for b in blocks)
    if (per_token := assembly.built.flops_per_token) is not None:
        flops: float | None = per_token * tokens
    else:
        flops = _counted(assembly, samples, tokens)
    seconds = sum(block.seconds for block in blocks)
    return flops / seconds / assembly.ranks.size / (peak * 1e12) if flops else None


def _counted(assembly: Assembly, samples: int, tokens: int) -> float | None:
    """Count one eager micro-batch, and scale it to the timed ones. Padding is not credited.

    Its activations are not kept, since they can be twice the size of a compiled trial's.
    """
    if assembly.spec.speed["activation_checkpointing"] or assembly.ranks.size > 1:
        return None  # the count would include recomputation, or leave ranks out of step
    if "padding" in assembly.spec.turned_on:
        return None  # how much of the padding is computed is not known
    workload = assembly.built.workload
    ((batch, _, _),) = itertools.islice(assembly.feed.typical(), 1)
    counter, seen = FlopCounterMode(display=False, custom_mapping=_FORMULAS), _Products()
    try:
        with torch.compiler.set_stance("force_eager"), forgetting(), counter, seen:
            with assembly.step.setup.forward():
                loss = named(workload.loss(workload.model, batch.data))["loss"]
            loss.backward()
    except Exception as error:  # the figures are in; an eager pass may not fit, or not count
        print(f"No MFU: {type(error).__name__}: {error}")
        return None
    if unknown := sorted(map(str, seen.operations - counter.flop_registry.keys())):
        print(f"No MFU: the work of {', '.join(unknown)} is not known.")
        return None
    if tokens and (slots := batch.padded_tokens or batch.tokens):
        return counter.get_total_flops() / slots * tokens
    return counter.get_total_flops() / batch.samples * samples
