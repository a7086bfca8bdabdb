"""What a precision means on a given device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from sweep.base.errors import Unsupported, optional_import
from sweep.catalog.groups import Precision
from sweep.speed.structure import Forward
from sweep.speed.target import Target

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NEARLY_ALL = 0.95


@dataclass(frozen=True, kw_only=True)
class Numerics:
    name: str  # the preset, with `auto` resolved
    compute: torch.dtype
    weights: torch.dtype
    tf32: bool
    emulated: bool


def resolve_precision(precision: Precision, device: torch.device) -> Numerics:
    on_gpu = device.type == "cuda"
    is_ampere = on_gpu and torch.cuda.get_device_capability(device) >= (8, 0)
    native = {
        "fp32": True,
        "bf16": is_ampere if on_gpu else torch.cpu._is_avx512_bf16_supported(),
        "fp16": on_gpu or torch.cpu._is_amx_fp16_supported(),
    }
    compute: str = precision.compute
    if compute == "auto":
        compute = "bf16" if native["bf16"] else "fp16" if on_gpu else "fp32"
    name = torch.cuda.get_device_name(device) if on_gpu else "A CPU"
    if on_gpu and not native[compute]:
        raise Unsupported(f"{name} has no bf16; use precision=fp16.")
    if precision.tf32 is True and not is_ampere:
        raise Unsupported(f"{name} has no TF32; use precision=fp32.")
    if precision.fp8_width and not (on_gpu and torch.cuda.get_device_capability(device) >= (8, 9)):
        raise Unsupported(f"{name} has no float8; use precision=bf16.")
    return Numerics(
        name=compute if precision.preset == "auto" else precision.preset,
        compute=_TYPES[compute],
        weights=_TYPES[precision.weights],
        tf32=is_ampere and precision.tf32 is not False,
        emulated=not native[compute],
    )


def faster_than_fp32(model: nn.Module, device: torch.device) -> tuple[str, ...]:
    """The presets that the device has hardware for, and that are not in use already."""
    if device.type != "cuda":
        return ("bf16",) * torch.cpu._is_avx512_bf16_supported()
    if torch.cuda.get_device_capability(device) < (8, 0):
        return ()
    matmul = torch.backends.cuda.matmul  # since torch 2.9, only the newer flag is safe to read
    has_tf32 = matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32
    return ("bf16",) if has_tf32 or _convolves_in_tf32(model) else ("tf32", "bf16")


def _convolves_in_tf32(model: nn.Module) -> bool:
    """cuDNN does so unasked, which leaves a model of little else nothing to gain."""
    cudnn: Any = torch.backends.cudnn
    is_on = cudnn.conv.fp32_precision == "tf32" if torch.__version__ >= "2.9" else cudnn.allow_tf32
    convolutions = (each for each in model.modules() if isinstance(each, nn.modules.conv._ConvNd))
    weights = sum(each.numel() for module in convolutions for each in module.parameters())
    return is_on and weights > _NEARLY_ALL * sum(each.numel() for each in model.parameters())


def apply_precision(numerics: Numerics, target: Target, *, casts_weights: bool = True) -> None:
    if target.device.type == "cuda":
        if torch.__version__ >= "2.9":  # it would outweigh the flags below; transformers sets it
            torch.backends.fp32_precision = "none"  # type: ignore[attr-defined]
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = numerics.tf32
    if numerics.weights is not torch.float32 and casts_weights:
        _cast_weights(target.model, numerics.weights)
    if width := target.spec.precision.fp8_width:
        _use_float8(target.model, width, target.head)


def widen_weights(model: nn.Module, numerics: Numerics) -> None:
    """Give a model that was loaded in 16 bits the fp32 weights that `numerics` asks for.

    A frozen weight that already has the compute type would only be cast back in each step.
    """
    if numerics.weights is not torch.float32:
        return
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            module.float()  # its statistics must match its weights
        for weight in module.parameters(recurse=False):
            is_narrow = weight.dtype in (torch.bfloat16, torch.float16)
            if is_narrow and (weight.requires_grad or weight.dtype is not numerics.compute):
                weight.data = weight.data.float()


def narrow_frozen_weights(model: nn.Module, numerics: Numerics) -> None:
    """Keep the weights under a LoRA adapter in the type that they are computed in."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            continue  # its statistics are fp32, and its weights must match them
        for weight in module.parameters(recurse=False):
            if weight.dtype is torch.float32 and not weight.requires_grad:
                weight.data = weight.data.to(numerics.compute)


def _cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            module.to(dtype)  # its statistics must match its weights
        # Other buffers, such as rotary frequencies, need their precision.
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)


def _use_float8(model: nn.Module, least_width: int, head: nn.Module | None) -> None:
    """Casting to float8 costs time in proportion to a layer's sides, so only wide layers gain."""
    float8 = optional_import("torchao.float8", "torchao")

    def pays(module: nn.Module, _name: str = "") -> bool:
        return (
            type(module) is nn.Linear
            and module is not head
            and all(side >= least_width and side % 16 == 0 for side in module.weight.shape)
        )

    if not any(pays(module) for module in model.modules() if module is not model):
        raise Unsupported(
            f"No linear layer is {least_width} wide on both sides, and float8 slows narrower "
            "ones; lower precision.fp8_width to try it all the same."
        )
    config = float8.Float8LinearConfig(pad_inner_dim=True)
    float8.convert_to_float8_training(model, module_filter_fn=pays, config=config)


def computing_in(compute: torch.dtype, device: torch.device) -> Callable[[Forward], Forward]:
    """For `wrap_forward`, in a loop that has no autocast of its own."""
    is_mixed = compute is not torch.float32

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype is compute else tensor

    def wrap(forward: Forward) -> Forward:
        def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            with torch.autocast(device.type, compute if is_mixed else None, enabled=is_mixed):
                result = forward(module, *args, **kwargs)
            # The script's own code after the model expects fp32.
            return tree_map_only(torch.Tensor, widened, result) if is_mixed else result

        return call

    return wrap
