"""A model's gradients, buffers and weights in a form that can be compared between processes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn

from sweep.base.undo import Undo
from sweep.trial.order import WorkOrder

# Values are given random signs and summed into this many numbers. That keeps the distance between
# two sets of them to within about 2%.
_SKETCH_SIZE = 4096
_SKETCH_STRIDE = 389  # any odd number; it keeps small tensors from all landing on the first places
_SAMPLED_VALUES = 2**15  # of a larger weight, about so many are followed from step to step
_DROPOUT_NAME = re.compile(r"(dropout|pdrop|drop(out|_path)?_(p|prob|rate|ratio))$")
_TF32_ROUNDING = 2**-11
# Moving one weight in this many by its last digit changes the gradients about as bf16 does. In
# fp32, long sums drift further, so there all weights are moved, by so many last digits.
_JITTERED_ONE_IN, _FP32_DIGITS = 16, 16
_FILLED_SHARE = 0.1  # of the size that a matrix is usually initialised with


def prepare(
    model: nn.Module,
    order: WorkOrder,
    device: torch.device,
    types: Iterable[torch.dtype],
    undo: Undo,
) -> float:
    """Make the next step comparable. Gives the relative rounding step of the narrowest type."""
    _turn_off_dropout(model, undo)
    _fill_zero_matrices(model)
    # Compiled code then draws the numbers that eager code does. It must be compiled anew for that.
    undo.set(torch._inductor.config, fallback_random=order.draws_random_numbers)
    # Convolutions then repeat exactly, so a setting that keeps their kernels differs by nothing.
    is_asked = any(config.get("cudnn_benchmark") is True for config in order.configs)
    undo.set(torch.backends.cudnn, deterministic=True, benchmark=is_asked)
    own = {each.dtype for each in model.parameters() if each.is_floating_point()}
    steps = [torch.finfo(each).eps / 2 for each in {*own, *types}]
    if device.type == "cuda":  # convolutions use TF32 by default
        steps.append(_TF32_ROUNDING)
    if order.kind == "noise":
        _jitter(model, max(steps), order.noise_seed, undo if order.may_go_on else None)
        # cuBLAS may add up a long product in 16 bits. For a head with an odd number of outputs,
        # that alone has moved the gradients by 8%.
        matmul = torch.backends.cuda.matmul
        undo.set(matmul, allow_bf16_reduced_precision_reduction=False)
        undo.set(matmul, allow_fp16_reduced_precision_reduction=False)
    return max(steps)


def random_state(device: torch.device) -> list[int]:
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return state.tolist()


def sketches(model: nn.Module) -> dict[str, list[float]]:
    """The keys are those that the worker sends."""
    return {
        "gradients": _sketch(each.grad for each in model.parameters()),
        "buffers": _sketch(saved_buffers(model)),
    }


class Trajectory:
    """Each step's loss, and how far the weights have moved since this was made."""

    def __init__(self, model: nn.Module) -> None:
        self._weights = [each for each in model.parameters() if each.requires_grad]
        self._start = self._sampled()
        self.steps: list[dict[str, Any]] = []

    def _sampled(self) -> list[Tensor]:
        values = (local_part(each.detach()).flatten() for each in self._weights)
        return [each[:: _stride_for(each)].to(torch.float32, copy=True) for each in values]

    def add(self, loss: float | None) -> None:
        triples = zip(self._sampled(), self._start, self._weights, strict=True)
        moved = (
            (now - start) * _stride_for(local_part(all_)) ** 0.5 for now, start, all_ in triples
        )
        self.steps.append({"loss": loss, "moved": _sketch(moved)})


def _stride_for(weight: Tensor) -> int:
    return weight.numel() // _SAMPLED_VALUES | 1  # an even one would keep to a few columns


def saved_buffers(model: nn.Module) -> list[Tensor]:
    """Those that a checkpoint holds. The others are caches, such as a rotary embedding's."""
    return [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard, or else the whole."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _turn_off_dropout(model: nn.Module, undo: Undo) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            undo.set(module, p=0.0)
        for name, value in vars(module).items():
            if isinstance(value, float) and _DROPOUT_NAME.search(name):
                undo.set(module, **{name: 0.0})


@torch.no_grad()
def _fill_zero_matrices(model: nn.Module) -> None:
    """A matrix that starts at zero, as in LoRA, would hide every error in the layers before it."""
    for number, weight in enumerate(model.parameters()):
        local = local_part(weight)
        if weight.requires_grad and local.ndim > 1 and local.numel() and not local.any():
            local.copy_(_signs(local, number) * _FILLED_SHARE / local[0].numel() ** 0.5)


@torch.no_grad()
def _jitter(model: nn.Module, share: float, seed: int, undo: Undo | None) -> None:
    """Frozen weights too: under an adapter, nearly all the rounding happens in their products."""

    def digits(local: Tensor, number: int) -> Tensor:
        if share < _TF32_ROUNDING:
            return _signs(local, number) * _FP32_DIGITS
        return _signs(local, number) * (_draws(local, number + 1, _JITTERED_ONE_IN) == 0)

    def put_back(weight: Tensor, number: int, values: Tensor) -> None:
        local = local_part(weight.data)
        local[digits(local, number) != 0] = values.to(local.device)

    for number, weight in enumerate(model.parameters(), start=seed * _SKETCH_SIZE):
        if weight.is_floating_point() and getattr(weight, "quant_state", None) is None:
            moves = digits(local := local_part(weight), number)
            if undo:  # only what moves, since a copy of a large model may not fit the host
                undo.callback(put_back, weight, number, local[moves != 0].cpu())
            local.mul_(1 + 2 * share * moves)


def _draws(like: Tensor, seed: int, stop: int) -> Tensor:
    own = torch.Generator(like.device).manual_seed(seed)
    return torch.randint(stop, like.shape, generator=own, device=like.device, dtype=torch.int8)


def _signs(like: Tensor, seed: int) -> Tensor:
    return _draws(like, seed, 2) * 2 - 1


@torch.no_grad()
def _sketch(tensors: Iterable[Tensor | None]) -> list[float]:
    totals: dict[torch.device, Any] = defaultdict(int)  # so that each is waited for only once
    for number, tensor in enumerate(tensors):
        if tensor is not None and tensor.is_floating_point():
            values = local_part(tensor).to_dense().flatten()
            signed = F.pad(values * _signs(values, number), (0, -len(values) % _SKETCH_SIZE))
            folded = signed.view(-1, _SKETCH_SIZE).sum(0, dtype=torch.float32)
            totals[folded.device] += folded.roll(number * _SKETCH_STRIDE)
    zeros = torch.zeros(_SKETCH_SIZE, device="cpu")
    return sum((each.cpu() for each in totals.values()), zeros).tolist()
