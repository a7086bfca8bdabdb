"""The workers of one attempt on this machine, watched until all have ended."""

import dataclasses
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from sweep.base.host import host_memory
from sweep.base.sizes import GIB, format_size
from sweep.launch.fork_client import ForkServer, Worker
from sweep.trial.order import WorkOrder

POLL_SECONDS = 0.05  # the longest wait for news before the limits are checked again
# After one rank fails, the others get this long to report a cause of their own.
_LINGER_SECONDS = 0.5
# Workers are stopped before they use the host's last memory: this share of it, up to this size.
_HOST_RESERVE = 0.05
_MAX_HOST_RESERVE_BYTES = 4 * GIB
_OUTPUT_TAIL_BYTES = 4000  # this much of a dead worker's last output serves as its traceback
# A rank whose error holds one of these phrases failed only because another rank had.
_ECHOES = (
    "Connection closed",
    "Connection reset",
    "Broken pipe",
    "DistNetworkError",
    "remote process",
)
Fields = dict[str, Any]


class Supervisor:
    """Starts one attempt's workers, and stops them on a failure or at a limit."""

    def __init__(
        self,
        server: ForkServer,
        orders: Sequence[WorkOrder],
        log: Path | None,
        seconds: float,
        waiting: Worker | None = None,
    ):
        """`waiting` is a worker that has ended another order, and takes this one."""
        self._orders, self._seconds, self.followed = orders, seconds, bool(waiting)
        self.workers: list[Worker] = []
        for order in orders:
            path = log
            if log is not None and order.rank > 0:
                path = log.with_suffix(f".rank{order.rank}.log")
            if waiting:
                waiting.give(order, path)
            self.workers.append(waiting or server.start(order, path))
        self.started = time.monotonic()
        self._failed_at: float | None = None
        self._stopped: Fields | None = None  # why we ended it, if we did
        self._killed: set[int] = set()

    @property
    def phase(self) -> str:
        return str(self.workers[0].fields.get("phase") or "start")

    def is_over(self) -> bool:
        """Enforce the limits, and say whether every worker has ended, or waits for more."""
        if self.workers[0].fields.get("goes_on") and not self._killed:
            self.workers[0].close_log()
            return True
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
        if self._failed_at is None:
            self._failed_at = time.monotonic()

    def _protect_host(self, alive: list[Worker]) -> None:
        total, available = host_memory()
        reserve = min(_HOST_RESERVE * total, _MAX_HOST_RESERVE_BYTES)
        if available >= reserve:
            return
        used = sum(map(_private_bytes, alive))
        if used > available:  # workers that hold less than is left are not the cause
            self.stop(
                "oom",
                f"Out of memory in {self.phase}: stopped at {format_size(used)} of host memory, "
                "before the machine ran out.",
            )

    def stop(self, status: str, message: str) -> None:
        if self._stopped is None:  # the first reason stands
            self._stopped = {"status": status, "message": message}
        self.kill()

    def kill(self) -> None:
        for worker in self.workers:
            if worker.exit_code is None:
                self._killed.add(worker.pid)
                worker.kill()

    def outcomes(self) -> list[Fields]:
        """What each rank reported. A rank that was killed because another failed has no status."""
        outcomes = []
        for order, worker in zip(self._orders, self.workers, strict=True):
            fields = {**worker.fields, "rank": order.rank}
            if "status" not in fields:
                if worker.pid not in self._killed:
                    fields |= _death(worker)
                elif self._stopped is not None:
                    fields |= self._stopped
            outcomes.append(fields)
        return outcomes


def _has_failed(worker: Worker) -> bool:
    status = worker.fields.get("status")
    if status is None:  # it is still at work, or it ended without reporting
        return worker.exit_code is not None
    return status != "ok"


def _private_bytes(worker: Worker) -> int:
    try:
        leader = psutil.Process(worker.pid)
        return sum(each.memory_info().rss for each in (leader, *leader.children(recursive=True)))
    except psutil.Error:
        return 0


def _death(worker: Worker) -> Fields:
    """The status and message for a worker that ended without reporting any."""
    code, phase = worker.exit_code or 0, worker.fields.get("phase", "start")
    if code == -signal.SIGKILL:
        message = f"Killed in {phase} by SIGKILL, which is how the kernel ends a process "
        return {"status": "oom", "message": message + "when memory runs out."}
    output = worker.log.tail[-_OUTPUT_TAIL_BYTES:].decode(errors="replace")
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
        causes = [fields for fields in failures if not _is_echo(fields["message"])]
        cause = causes[0] if causes else failures[0]
        merged |= {"traceback": "", **cause}
        # The ranks of a hung attempt all wait, so none can be blamed.
        if len(outcomes) > 1 and cause["status"] not in ("timeout", "interrupted"):
            merged["message"] = f"Rank {cause['rank']}: {cause['message']}"
    warnings: dict[str, str] = {}
    for fields in reversed(outcomes):  # so that the lowest rank's wording wins
        warnings |= fields.get("warnings", {})
    merged["warnings"] = warnings
    del merged["rank"]
    return merged


def _is_echo(message: str) -> bool:
    return any(echo in message for echo in _ECHOES)


def for_ranks(order: WorkOrder, devices: Sequence[str], rendezvous: str) -> list[WorkOrder]:
    return [
        dataclasses.replace(
            order, device=device, rank=rank, local_ranks=len(devices), rendezvous=rendezvous
        )
        for rank, device in enumerate(devices)
    ]
