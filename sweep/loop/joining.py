"""Join the ranks of the built-in loop into one process group."""

import os
import socket
from datetime import timedelta
from urllib.parse import urlsplit

import psutil
import torch
import torch.distributed as dist

from sweep.base.errors import RunError
from sweep.catalog.spec import TrialSpec
from sweep.trial.order import WorkOrder
from sweep.trial.ranks import Ranks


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
