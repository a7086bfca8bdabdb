"""Spread a model over the ranks, with DDP or FSDP2."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sweep.base.errors import Unsupported
from sweep.catalog.spec import TrialSpec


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
    device: torch.device,
    layers: Sequence[nn.Module],
    groups: Iterable[dict[str, Any]] | None,
) -> tuple[nn.Module, Iterable[dict[str, Any]] | None]:
    """What the step calls, and the parameter groups as they stand afterwards."""
    if spec.parallel.kind == "none":
        return caller, groups
    if spec.parallel.kind == "ddp":
        replica = DistributedDataParallel(
            caller,
            gradient_as_bucket_view=True,
            find_unused_parameters=spec.parallel.find_unused_parameters,
        )
        return replica, groups
    if spec.compile.wants_cuda_graphs and device.type == "cuda":
        raise Unsupported("FSDP frees the weights that CUDA graphs need; use compile=blocks.")
    if spec.optimizer["_target_"] == "torch.optim.Adafactor":
        raise Unsupported("torch's Adafactor cannot update sharded weights; use parallel=ddp.")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    names = {parameter: name for name, parameter in caller.named_parameters()}
    mesh = init_device_mesh(device.type, (spec.parallel.world_size,))
    for module in (*layers, caller):
        fully_shard(module, mesh=mesh)
    if groups is not None:
        groups = [
            {**group, "params": [caller.get_parameter(names[old]) for old in group["params"]]}
            for group in groups
        ]
    return caller, groups
