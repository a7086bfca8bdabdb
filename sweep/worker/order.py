"""What the coordinator asks of a worker."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class WorkOrder:
    # probe: describe the machine. check: what needs the model, before any trial.
    # lengths: find the longest example.
    # compile: fill the compile cache. trial: measure. train: the real run.
    kind: Literal["probe", "check", "lengths", "compile", "trial", "train"]
    configs: tuple[dict[str, Any], ...] = ()  # one, except for `check`
    device: str = "cpu"
    rank: int = 0
    local_ranks: int = 1  # how many ranks share this machine
    rendezvous: str | None = None  # torch.distributed's init_method
    stop_below: float | None = None  # one block suffices if throughput is under this
    trace_path: str | None = None
    folder: str | None = None  # the run folder, for `train`
