"""Agreement between the processes of one trial. With one process, all of it is free."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch
import torch.distributed as dist

from sweep.base.errors import RunError
from sweep.catalog.spec import TrialSpec
from sweep.trial.order import WorkOrder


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
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _gloo_interface(order)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        init_method=order.rendezvous,
        rank=order.rank,
        world_size=spec.parallel.world_size,
        timeout=timedelta(seconds=spec.timeout + 60),  # the coordinator's limit comes first
    )
    return Ranks(order.rank, spec.parallel.world_size)


def _gloo_interface(order: WorkOrder) -> str | None:
    """Unless it is told one, gloo listens on the address that this host's name resolves to."""
    if order.on_one_machine:
        return _interface_towards("127.0.0.1")
    try:
        socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        return _interface_towards(urlsplit(order.rendezvous or "").hostname or "")
    return None


def _interface_towards(host: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))  # this only chooses a route, and sends nothing
        except OSError:
            raise RunError(
                f"{host} cannot be reached by that name; set MASTER_ADDR to rank 0's address."
            ) from None
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, addresses in interfaces if own in (a.address for a in addresses))
