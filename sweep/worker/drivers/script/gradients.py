"""A script's first loss and gradients, in a form that another process's can be compared with."""

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn

from sweep.speed.precision import resolve_precision
from sweep.worker.drivers.script import link
from sweep.worker.drivers.script.adopted import Adopted, Observing

# Gradients are given random signs and summed into this many numbers. That keeps the distance
# between two sets of gradients to within about 2%.
_SKETCH_SIZE = 4096
_SKETCH_STRIDE = 389  # any odd number; it keeps small tensors from all landing on the first places
_DROPOUT_NAMES = ("dropout", "drop_prob", "pdrop")
_TF32_ROUNDING = 2**-11


def sketch_gradients(adopted: Adopted) -> Observing:
    model, watcher = adopted.found.model, adopted.watcher
    _turn_off_dropout(model)
    torch._inductor.config.fallback_random = True  # other random numbers are then those of eager
    rounding = _rounding(adopted)
    if link.order().kind == "noise":
        _jitter(model, rounding)
    sketches: list[Tensor] = []
    watcher.after_backward = lambda: sketches.append(_sketch(model))
    step = yield
    while "skipped update" in step.activities:  # fp16 is still finding its scale
        step = yield
    watcher.after_backward = None
    if adopted.rank == 0:
        sketch = sketches[-1].tolist() if sketches else []
        adopted.channel.send(first_loss=step.loss, sketch=sketch, rounding=rounding, status="ok")


def _turn_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and name.endswith(_DROPOUT_NAMES):
                setattr(module, name, 0.0)


def _rounding(adopted: Adopted) -> float:
    """The relative rounding step of the narrowest type that the model computes in."""
    kind = adopted.device.type
    types = {each.dtype for each in adopted.found.model.parameters() if each.is_floating_point()}
    if torch.is_autocast_enabled(kind):
        types.add(torch.get_autocast_dtype(kind))
    if adopted.trainer and adopted.trainer.computes_in:  # its autocast begins inside the model
        types.add(adopted.trainer.computes_in)
    if not adopted.spec.leaves("precision"):
        types.add(resolve_precision(adopted.spec.precision, adopted.device).compute)
    steps = [torch.finfo(each).eps / 2 for each in types]
    if kind == "cuda":  # convolutions use TF32 by default
        steps.append(_TF32_ROUNDING)
    return max(steps)


@torch.no_grad()
def _jitter(model: nn.Module, share: float) -> None:
    for number, weight in enumerate(model.parameters()):
        if weight.requires_grad:
            local = _local(weight)
            local.mul_(1 + 2 * share * _signs(local, number))


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _signs(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(seed)
    bits = torch.randint(2, like.shape, generator=generator, device=like.device, dtype=torch.int8)
    return bits * 2 - 1


@torch.no_grad()
def _sketch(model: nn.Module) -> Tensor:
    total = torch.zeros(_SKETCH_SIZE)
    for number, weight in enumerate(model.parameters()):
        if weight.grad is not None:
            gradient = _local(weight.grad).to_dense().flatten()
            signed = F.pad(gradient * _signs(gradient, number), (0, -len(gradient) % _SKETCH_SIZE))
            folded = signed.view(-1, _SKETCH_SIZE).sum(0, dtype=torch.float32)
            total += folded.cpu().roll(number * _SKETCH_STRIDE)
    return total
