"""Attempts that span processes which torchrun or srun started, on one node or many.

Every process runs the same command. Rank 0 coordinates. Each other rank starts one worker for it
at a time. They find it through a file in the run folder, which all nodes must see.
"""

import contextlib
import dataclasses
import json
import os
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

import psutil

from sweep.base.errors import BadInput, RunError
from sweep.base.files import writing
from sweep.catalog.spec import TrialSpec
from sweep.config.spec import parse_spec
from sweep.launch.devices import Device, usable_devices
from sweep.launch.launcher import Launch, Listener
from sweep.launch.local import LocalLauncher, Running
from sweep.launch.supervisor import POLL_SECONDS, Fields, Supervisor
from sweep.trial.order import WorkOrder

_JOIN_SECONDS = 300  # how long rank 0 and the other ranks wait for each other at the start
_JOIN_RETRY_SECONDS = 0.2  # between another rank's tries to reach rank 0
_KEY_BYTES = 16  # the length of the random key with which ranks prove that they belong to the run
_ADDRESS_FILE_MODE = 0o600  # the file holds that key, so only its owner may read it


@dataclass(frozen=True)
class Member:
    """A process's rank and the number of ranks: over all nodes, and on its own node."""

    rank: int
    size: int
    local_rank: int
    local_size: int


def membership() -> Member | None:
    """This process's place among those that torchrun, srun or submitit started, if several."""
    get = os.environ.get
    if get("TORCHELASTIC_RUN_ID"):
        numbers = [get(n, "1") for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    elif size := get("SUBMITIT_LOCAL_NTASKS"):
        rank = get("SUBMITIT_LOCAL_GLOBALID", "0")
        numbers = [rank, size, rank, size]
    elif _is_in_a_slurm_shell():
        return None
    else:
        # Slurm writes a list such as "4(x2),3". Its first number is the first node's tasks.
        on_node = get("SLURM_STEP_TASKS_PER_NODE", "1").replace("(", ",").split(",")[0]
        numbers = [get("SLURM_PROCID", "0"), get("SLURM_STEP_NUM_TASKS", "1")]
        numbers += [get("SLURM_LOCALID", "0"), on_node]
    member = Member(*map(int, numbers))
    return member if member.size > 1 else None


def _is_in_a_slurm_shell() -> bool:
    """After `srun -n 4 --pty bash`, the shell is task 0 of four, and the others do nothing.

    The tasks of an `srun` from that shell inherit its variables, but have no terminal.
    """
    task = int(os.environ.get("SLURM_TASK_PID", os.getpid()))
    if task == os.getpid() or "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        return psutil.Process(task).terminal() is not None
    except psutil.Error:  # a container hides the task
        return psutil.Process().terminal() is not None


def _own_device(member: Member, spec: TrialSpec, machine: dict[str, Any]) -> Device:
    on_cpu = spec.device == "cpu" or not machine["gpus"]
    every = usable_devices(spec if on_cpu else dataclasses.replace(spec, devices="all"), machine)
    if len(every) > 1 and member.local_rank >= len(every):
        raise BadInput(f"This node has more ranks than its {len(every)} GPUs.")
    return every[member.local_rank % len(every)]  # Slurm may show each task its own GPU alone


def _send(connection: Connection, **message: Any) -> None:
    # A lost connection is noticed later, when its answer is read.
    with contextlib.suppress(OSError):
        connection.send_bytes(json.dumps(message).encode())


class _TorchrunSupervisor(Supervisor):
    """Watches rank 0's worker on this machine, and the other ranks' through their connections."""

    def add(self, others: dict[int, Connection]) -> None:
        self._waiting = dict(others)  # the ranks that have not reported yet
        self._theirs: list[Fields] = []

    def is_over(self) -> bool:
        for rank, connection in list(self._waiting.items()):
            try:
                if not connection.poll():
                    continue
                self._theirs.append(json.loads(connection.recv_bytes()))
            except (EOFError, OSError):
                lost = {"status": "error", "message": f"The process of rank {rank} is gone."}
                self._theirs.append({"rank": rank, **lost})
            del self._waiting[rank]
            if self._theirs[-1].get("status") != "ok":
                self.note_failure()
        return super().is_over() and not self._waiting

    def kill(self) -> None:
        super().kill()
        for connection in self._waiting.values():
            _send(connection, stop=True)

    def outcomes(self) -> list[Fields]:
        return super().outcomes() + self._theirs


class TorchrunLauncher(LocalLauncher):
    def __init__(
        self, preload: Sequence[str], listener: Listener, member: Member, address_file: Path
    ) -> None:
        super().__init__(preload, listener)
        self._member, self._address_file = member, address_file
        self._others: dict[int, Connection] = {}
        self._machines: dict[Member, dict[str, Any]] = {}
        self._host = os.environ.get("MASTER_ADDR") or socket.gethostname()

    def devices_for(self, spec: TrialSpec) -> list[Device]:
        return [_own_device(self._member, spec, self.machine)]

    def prepare(self, specs: Sequence[TrialSpec], configs: Sequence[Any]) -> dict[str, Any]:
        self._machines[self._member] = self.probe()
        self._gather()
        for spec in specs:
            self._refuse_a_shared_gpu(spec)
        machine, self.shares_processes = super().prepare(specs, configs), False
        return machine

    def _refuse_a_shared_gpu(self, spec: TrialSpec) -> None:
        """Each would wait for the other's lock, and NCCL refuses it too."""
        ranks: dict[str, int] = {}
        for member in sorted(self._machines, key=lambda each: each.rank):
            if member.rank < spec.parallel.world_size:
                device = _own_device(member, spec, self._machines[member])
                first = ranks.setdefault(device.lock, member.rank)
                if first != member.rank and device.name != "cpu":
                    raise BadInput(
                        f"Ranks {first} and {member.rank} would share one GPU. Start one rank for "
                        "each GPU, or use device=cpu."
                    )

    def _gather(self) -> None:
        """Publish this process's address, and wait until every other rank has connected."""
        key = secrets.token_hex(_KEY_BYTES)
        if self._member.local_size == self._member.size:
            self._host = interface = "127.0.0.1"
        else:
            # Listen on every interface, because a host's own name may resolve to loopback, which
            # other nodes cannot reach.
            interface = ""
        with socket.create_server((interface, 0)) as server:
            address = {"host": self._host, "port": server.getsockname()[1], "key": key}
            with writing(self._address_file):
                self._address_file.unlink(missing_ok=True)
                self._address_file.touch(_ADDRESS_FILE_MODE)
                self._address_file.write_text(json.dumps(address))
            server.settimeout(_JOIN_SECONDS)
            try:
                while len(self._others) < self._member.size - 1:
                    connection = Connection(server.accept()[0].detach())
                    with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                        deliver_challenge(connection, key.encode())
                        answer_challenge(connection, key.encode())
                        greeting = json.loads(connection.recv_bytes())
                        member = Member(**greeting["member"])
                        self._others[member.rank] = connection
                        self._machines[member] = greeting["machine"]
            except TimeoutError:
                raise RunError(
                    f"Only {len(self._others) + 1} of {self._member.size} ranks joined; "
                    "`out` must be a folder that every node sees."
                ) from None
            finally:
                self._address_file.unlink(missing_ok=True)

    def place(self, launch: Launch, running: Running) -> list[Device] | None:
        fits = not running and launch.spec.parallel.world_size <= self._member.size
        return self.devices_for(launch.spec) if fits else None

    def place_compile(self, launch: Launch, running: Running) -> list[Device] | None:
        return self.place(launch, running)

    def start(self, launch: Launch, devices: list[Device]) -> Supervisor:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            rendezvous = f"tcp://{self._host}:{probe.getsockname()[1]}"
        ranks = launch.spec.parallel.world_size
        order = dataclasses.replace(
            launch.order,
            device=devices[0].name,
            rendezvous=rendezvous,
            on_one_machine=ranks <= self._member.local_size,
            local_ranks=min(ranks, self._member.local_size),
        )
        others = {rank: other for rank, other in self._others.items() if rank < ranks}
        log = None if launch.log is None else str(launch.log)
        for connection in others.values():
            _send(connection, order=vars(order), log=log)
        supervisor = _TorchrunSupervisor(self.server, [order], launch.log, launch.seconds)
        supervisor.add(others)
        return supervisor

    def close(self) -> None:
        for connection in self._others.values():
            connection.close()
        super().close()


def follow(member: Member, address_file: Path, preload: Sequence[str], listener: Listener) -> None:
    """Run this rank's workers until rank 0 hangs up."""
    launcher = LocalLauncher(preload, listener)
    with contextlib.closing(launcher), _join(address_file) as leader:
        _send(leader, member=vars(member), machine=launcher.probe())
        held: set[Device] = set()
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                message = json.loads(leader.recv_bytes())
                if "order" not in message:
                    continue  # a request to stop, which came after its worker had ended
                spec = parse_spec(message["order"]["configs"][0])
                device = _own_device(member, spec, launcher.probe())
                if device.name != "cpu" and device not in held:
                    launcher.hold([device])
                    held.add(device)
                order = WorkOrder(**message["order"] | {"device": device.name, "rank": member.rank})
                log = None if message["log"] is None else Path(message["log"])
                _send(leader, **_work_for(leader, launcher, order, log))


def _work_for(
    leader: Connection, launcher: LocalLauncher, order: WorkOrder, log: Path | None
) -> Fields:
    supervisor = Supervisor(launcher.server, [order], log, float("inf"))
    while True:
        try:
            if supervisor.is_over():
                return supervisor.outcomes()[0]
            launcher.server.poll(POLL_SECONDS)
            if leader.poll():
                leader.recv_bytes()
                supervisor.kill()
        except KeyboardInterrupt:  # rank 0 has the same signal, and decides what follows
            continue


def _join(address_file: Path) -> Connection:
    deadline = time.monotonic() + _JOIN_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError, EOFError, AuthenticationError):
            address = json.loads(address_file.read_text())
            return Client((address["host"], address["port"]), authkey=address["key"].encode())
        time.sleep(_JOIN_RETRY_SECONDS)
    raise RunError(f"Rank 0 never wrote {address_file}; `out` must be a folder that all nodes see.")
