"""Spread a model over the ranks, with DDP or FSDP2."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sweep.base.errors import Unsupported
from sweep.catalog.spec import TrialSpec
from sweep.loop.models.built import Built

# It is told whether a micro-batch is its step's last, in which gradients must be averaged.
GradientSync = Callable[[bool], contextlib.AbstractContextManager[Any]]


class Caller(nn.Module):
    """Runs a function of the model inside a module call, where DDP and FSDP hook in.

    So the user's `loss` gets the user's own model, and may reach into it as it likes.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[nn.Module], Any]) -> Any:
        return function(self.model)


def distribute(
    caller: Caller,
    spec: TrialSpec,
    built: Built,
    device: torch.device,
    compute: torch.dtype,
    groups: Iterable[dict[str, Any]] | None,
) -> tuple[nn.Module, GradientSync, Iterable[dict[str, Any]] | None]:
    """What the step calls, its context for a micro-batch, and the parameter groups afterwards."""
    if spec.parallel.kind == "none":
        return caller, lambda last: contextlib.nullcontext(), groups
    if spec.parallel.kind == "ddp":
        replica = DistributedDataParallel(
            caller,
            gradient_as_bucket_view=True,
            find_unused_parameters=spec.parallel.find_unused_parameters,
        )
        return replica, lambda last: contextlib.nullcontext() if last else replica.no_sync(), groups
    # By id, since a reference would keep each whole weight alive beside its shard.
    names = {id(parameter): name for name, parameter in caller.named_parameters()}
    _shard(caller, spec, built, device, compute)
    if groups is not None:
        groups = [
            {**group, "params": [caller.get_parameter(names[id(old)]) for old in group["params"]]}
            for group in groups
        ]

    def gradient_sync(last: bool) -> contextlib.nullcontext[None]:
        if not spec.parallel.reduce_each:
            caller.set_requires_gradient_sync(last)  # type: ignore[operator]
        return contextlib.nullcontext()

    return caller, gradient_sync, groups


def _shard(
    caller: Caller, spec: TrialSpec, built: Built, device: torch.device, compute: torch.dtype
) -> None:
    if spec.compile.wants_cuda_graphs and device.type == "cuda":
        raise Unsupported("FSDP frees the weights that CUDA graphs need; use compile=blocks.")
    if spec.optimizer["_target_"] == "torch.optim.Adafactor":
        raise Unsupported("torch's Adafactor cannot update sharded weights; use parallel=ddp.")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (spec.parallel.world_size,))
    policy = MixedPrecisionPolicy()
    if is_mixed := compute is not torch.float32:
        # Weights travel in the type that they are computed in, so autocast makes no copies of them.
        policy = MixedPrecisionPolicy(
            compute, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
    for part in (*(built.workload.layers or ()), caller):
        if built.fill:
            built.fill(part)
        for norm in _wide_norms(part, device) if is_mixed else []:
            fully_shard(norm, mesh=mesh)
        # The outermost part's backward pass comes first, so its weights stay.
        reshard = spec.parallel.reshard and part is not caller
        fully_shard(part, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)


def _wide_norms(part: nn.Module, device: torch.device) -> list[nn.Module]:
    """Those that must keep fp32 weights: beside fp32 statistics, or for fp32 input on a CPU."""
    kinds: tuple[type[nn.Module], ...] = (nn.modules.batchnorm._NormBase,)
    if device.type == "cpu":
        kinds += (nn.LayerNorm, nn.GroupNorm)
    unsharded = (each for each in part.modules() if not hasattr(each, "reshard"))
    return [each for each in unsharded if isinstance(each, kinds)]
