"""What a record says about memory: the peak, what it is made of, and whether it can be trusted."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from sweep.records.record import Memory
from sweep.trial.channel import Channel
from sweep.trial.memory.meters import Meter, tensor_bytes
from sweep.trial.ranks import Ranks


def state_sizes(model: nn.Module, optimizers: Iterable[torch.optim.Optimizer]) -> dict[str, int]:
    parameters = list(model.parameters())
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    scales = [getattr(getattr(each, "quant_state", None), "absmax", None) for each in parameters]
    return {
        "weights_bytes": tensor_bytes([*parameters, *scales, *model.buffers()]),
        "gradients_bytes": tensor_bytes(p for p in parameters if p.requires_grad),
        "optimizer_bytes": tensor_bytes(value for state in states for value in state.values()),
    }


def fullest_memory(meter: Meter, ranks: Ranks, channel: Channel, sizes: dict[str, Any]) -> Memory:
    """The memory of the fullest rank, with the worst retries and growth of any."""
    every = ranks.gather(dataclasses.replace(meter.read(), **sizes))
    memory: Memory = dataclasses.replace(
        max(every, key=lambda each: each.peak_bytes),
        allocator_retries=max(each.allocator_retries for each in every),
        held_bytes=max(every, key=lambda each: each.growth).held_bytes,
    )
    if memory.allocator_retries:
        channel.warn(
            "allocator_retries",
            f"The allocator had to free its cache {memory.allocator_retries} times to stay under "
            "the cap, which is slow and close to failing; use a smaller batch.",
        )
    if memory.grows:
        channel.warn(
            "memory_growth",
            f"Memory grew in every block of steps, by {memory.growth:.1%} in all, so a long run "
            "may run out; look for tensors that are kept from step to step.",
        )
    return memory
