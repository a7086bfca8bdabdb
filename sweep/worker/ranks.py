"""Agreement between the processes of one trial. With one process, all of it is free."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sweep.catalog.spec import TrialSpec
from sweep.worker.order import WorkOrder


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        if self.size == 1:
            return list(values)
        # On the host, through gloo, so that agreeing never waits for a device.
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation)
        return tensor.tolist()

    def sum(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def mean(self, value: float) -> float:
        return self.sum(value)[0] / self.size

    def barrier(self) -> None:
        self.sum(0)

    def gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values


def join_ranks(order: WorkOrder, spec: TrialSpec, device: torch.device) -> Ranks:
    if spec.parallel.kind == "none":
        return Ranks()
    if device.type == "cpu":
        torch.set_num_threads(max(1, torch.get_num_threads() // order.local_ranks))
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # each trial has a store of its own
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        init_method=order.rendezvous,
        rank=order.rank,
        world_size=spec.parallel.world_size,
        timeout=timedelta(seconds=spec.timeout + 60),  # the coordinator's limit comes first
    )
    return Ranks(order.rank, spec.parallel.world_size)
