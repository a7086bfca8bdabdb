"""The workers of one attempt on this machine, watched until all have ended."""

import dataclasses
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from sweep.base.host_memory import host_memory
from sweep.base.sizes import format_size
from sweep.launch.fork_client import ForkServer, Worker
from sweep.worker.order import WorkOrder

POLL_SECONDS = 0.05
_LINGER_SECONDS = 0.5  # for the other ranks' own causes to arrive
_HOST_RESERVE = 0.05  # of the host's memory; below it, the worker is stopped
# What a rank says when it is only another rank that failed.
_ECHOES = (
    "Connection closed",
    "Connection reset",
    "Broken pipe",
    "DistNetworkError",
    "remote process",
)
Fields = dict[str, Any]


class Supervisor:
    def __init__(
        self, server: ForkServer, orders: Sequence[WorkOrder], log: Path | None, seconds: float
    ):
        self._orders, self._seconds = orders, seconds
        self.workers: list[Worker] = []
        for order in orders:
            path = log and (log.with_suffix(f".rank{order.rank}.log") if order.rank else log)
            self.workers.append(server.start(order, path))
        self.started = time.monotonic()
        self._failed_at: float | None = None
        self._stopped: Fields | None = None  # why we ended it, if we did
        self._killed: set[int] = set()

    @property
    def phase(self) -> str:
        return str(self.workers[0].fields.get("phase") or "start")

    def is_over(self) -> bool:
        """Enforce the limits, and say whether every worker has ended."""
        now = time.monotonic()
        alive = [worker for worker in self.workers if worker.exit_code is None]
        if any(map(_has_failed, self.workers)):
            self.note_failure()
        if self._failed_at is not None and now > self._failed_at + _LINGER_SECONDS:
            self.kill()
        elif now > self.started + self._seconds:
            message = f"Not done after {self._seconds:g} s, in {self.phase}; raise `timeout`."
            self.stop("timeout", message)
        elif alive:
            self._protect_host(alive)
        return not alive

    def note_failure(self) -> None:
        self._failed_at = self._failed_at or time.monotonic()

    def _protect_host(self, alive: list[Worker]) -> None:
        total, available = host_memory()
        if available < (reserve := min(_HOST_RESERVE * total, 2**32)) and (
            used := sum(map(_private_bytes, alive))
        ) > min(reserve, available):
            self.stop(
                "oom",
                f"Out of memory in {self.phase}: stopped at {format_size(used)} of host memory, "
                "before the machine ran out.",
            )

    def stop(self, status: str, message: str) -> None:
        self._stopped = self._stopped or {"status": status, "message": message}
        self.kill()

    def kill(self) -> None:
        for worker in self.workers:
            if worker.exit_code is None:
                self._killed.add(worker.pid)
                worker.kill()

    def outcomes(self) -> list[Fields]:
        """Each rank's fields. One that was ended on another's account has no status."""
        outcomes = []
        for order, worker in zip(self._orders, self.workers, strict=True):
            fields = {**worker.fields, "rank": order.rank}
            if "status" not in fields:
                fields |= (self._stopped or {}) if worker.pid in self._killed else _death(worker)
            outcomes.append(fields)
        return outcomes


def _has_failed(worker: Worker) -> bool:
    status = worker.fields.get("status")
    return status != "ok" and (status is not None or worker.exit_code is not None)


def _private_bytes(worker: Worker) -> int:
    try:
        leader = psutil.Process(worker.pid)
        return sum(each.memory_info().rss for each in (leader, *leader.children(recursive=True)))
    except psutil.Error:
        return 0


def _death(worker: Worker) -> Fields:
    code, phase = worker.exit_code or 0, worker.fields.get("phase", "start")
    if code == -signal.SIGKILL:
        message = f"Killed in {phase} by SIGKILL, which is how the kernel ends a process "
        return {"status": "oom", "message": message + "when memory runs out."}
    output = worker.log.tail[-4000:].decode(errors="replace")
    if "std::bad_alloc" in output:
        return {"status": "oom", "message": f"Out of memory in {phase}: std::bad_alloc"}
    if code == -signal.SIGTERM:
        return {"status": "interrupted", "message": f"Ended by SIGTERM in {phase}."}
    names = {-number: number.name for number in signal.Signals}
    how = f"crashed with {names.get(code, code)}" if code < 0 else f"exited with code {code}"
    return {"status": "error", "message": f"The worker {how} in {phase}.", "traceback": output}


def merge_ranks(outcomes: list[Fields]) -> Fields:
    """One attempt's fields: rank 0's, or those of the rank that caused its failure."""
    outcomes = sorted(outcomes, key=lambda fields: fields["rank"])
    failures = [fields for fields in outcomes if fields.get("status") not in ("ok", None)]
    merged = dict(outcomes[0])
    if failures:
        cause = min(failures, key=lambda f: any(echo in f["message"] for echo in _ECHOES))
        merged |= {"traceback": "", **cause}
        # The ranks of a hung trial all wait, so none can be blamed.
        if len(outcomes) > 1 and cause["status"] not in ("timeout", "interrupted"):
            merged["message"] = f"Rank {cause['rank']}: {cause['message']}"
    merged["warnings"] = {
        name: text for fields in outcomes[::-1] for name, text in fields.get("warnings", {}).items()
    }
    del merged["rank"]
    return merged


def for_ranks(order: WorkOrder, devices: Sequence[str], rendezvous: str) -> list[WorkOrder]:
    return [
        dataclasses.replace(
            order, device=device, rank=rank, local_ranks=len(devices), rendezvous=rendezvous
        )
        for rank, device in enumerate(devices)
    ]
