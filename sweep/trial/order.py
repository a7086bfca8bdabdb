"""What the coordinator asks of a worker."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class WorkOrder:
    # probe: describe the machine. check: what needs the model, before any trial.
    # lengths: find the longest example.
    # compile: fill the compile cache. trial: measure. train: the real run.
    # gradients: the first step's loss and gradients, and the trajectory of the next steps.
    # noise: the same from weights that are changed by as much as rounding would.
    # epochs: time what a script does between two epochs.
    kind: Literal[
        "probe", "check", "lengths", "compile", "trial", "train", "gradients", "noise", "epochs"
    ]
    configs: tuple[dict[str, Any], ...] = ()  # one, except for `check`
    device: str = "cpu"
    # The only GPUs to show the worker, by their indices. `device` counts among them. None: all.
    visible_gpus: tuple[int, ...] | None = None
    rank: int = 0
    local_ranks: int = 1  # how many ranks share this machine
    on_one_machine: bool = True
    rendezvous: str | None = None  # torch.distributed's init_method
    stop_below: float | None = None  # one block suffices if throughput is under this
    draws_random_numbers: bool = False  # for `gradients`: the untouched model did so
    noise_seed: int = 0
    # A script's probe holds the weights still for `probe_steps`. In every probe they then move for
    # `proof_steps`. `ragged_epoch` has the examples in an epoch and in a step. If it is set, the
    # epoch is cut to end after those steps.
    probe_steps: int = 1
    proof_steps: int = 0
    ragged_epoch: tuple[int, int] | None = None
    # For a script under a study's answer: what that study saw, as in `ScriptFacts`.
    own_global_batch: int | None = None
    model_signature: str | None = None
    token_limit: int | None = None
    trace_path: str | None = None
    folder: str | None = None  # the run folder, for `train`
    scratch: str | None = None  # a folder that the launcher removes after the attempt
    # For a script, what the run's first good trial found: ScriptFacts.longest_index, and the
    # samples before and within its timing. Where lengths vary, all trials time the same samples.
    longest_index: int | None = None
    timed_samples: tuple[int, int] | None = None
    finds_slow_lines: bool = False  # after a script's trial is timed
    keeps_streams: bool = False  # leave the workers of each IterableDataset as they are
    may_go_on: bool = False  # the process may be given another order after this one
    number: int = 0  # of the orders that it has had before

    @property
    def is_probe(self) -> bool:
        return self.kind in ("gradients", "noise")
