"""What launchers take and give."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from sweep.catalog.spec import TrialSpec
from sweep.job.choose import job_of
from sweep.trial.order import WorkOrder

# own: a process for one launch. new: a new one, in which others may follow. any: it may follow.
Process = Literal["own", "new", "any"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Launch:
    order: WorkOrder
    spec: TrialSpec
    label: str
    log: Path | None
    seconds: float  # its time limit
    deadline: float | None = None  # on the monotonic clock; what is still running is interrupted
    memory_bytes: float | None = None  # a guess, for jobs that may share a device
    card: str | None = None  # the kind of device that it needs; None: any
    process: Process = "own"


Finished = tuple[Launch, dict[str, Any]]


class Listener(Protocol):
    def running(self, label: str, phase: str) -> None: ...

    def forget(self, label: str) -> None: ...

    def introduce(self, about: str | None) -> None: ...

    def note(self, message: str) -> None: ...


class Launcher(Protocol):
    slots: int  # trials at once
    waited_seconds: float  # in `prepare`, for another run to leave the devices
    shares_processes: bool  # whether a launch can follow another in its process

    def prepare(self, specs: Sequence[TrialSpec], configs: Sequence[Any]) -> dict[str, Any]:
        """Check what needs a worker, take the devices, and describe the machine."""

    def run(self, launches: Iterable[Launch]) -> Iterator[Finished]:
        """On Ctrl-C, this gives what was running as interrupted, and then raises."""

    def compile_ahead(self, launches: Sequence[Launch]) -> Iterator[Finished]: ...

    def longest_example(self, config: dict[str, Any]) -> int: ...

    def close(self) -> None: ...


def modules_to_preload(specs: Sequence[TrialSpec], may_compile: bool = False) -> list[str]:
    """Libraries that every worker would import, and that are known to survive a fork."""
    jobs = list(map(job_of, specs))
    modules = [module for job in jobs for module in job.libraries()]
    if any(job.has_our_loop and (may_compile or job.spec.compile.enabled) for job in jobs):
        modules += ["torch._inductor.compile_fx", "torch._inductor.scheduler"]
    return list(dict.fromkeys(modules))
