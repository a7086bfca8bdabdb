"""One rank's memory for Llama 8B under FSDP, with torch's fake process group in place of seven.

python -m benchmarks sharded_memory [OVERRIDES...]

The fake group moves no data, so the loss and the time mean nothing. The allocations are real.
"""

import io
import resource
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.harness import print_row, trial_of
from sweep.base.sizes import format_size
from sweep.loop.assembly import assemble
from sweep.trial.channel import Channel
from sweep.trial.order import WorkOrder
from sweep.trial.ranks import Ranks

_JOB = (
    "model=llama-8b seq_len=2048 batch_size=1 accumulation=2 activation_checkpointing=true "
    "parallel=fsdp parallel.world_size=8"
)
_STEPS = 3


def main() -> None:
    trial = trial_of(" ".join([_JOB, *sys.argv[1:]]))
    ranks = trial.spec.parallel.world_size
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    order = WorkOrder(kind="trial", configs=(trial.config,), device=device)
    with mock.patch("sweep.loop.assembly.join_ranks", return_value=Ranks()):
        assembly = assemble(order, Channel(io.StringIO()))
    print_row("Built", format_size(assembly.meter.read().peak_bytes or 0))
    assembly.meter.enforce("build")  # from here on, the allocator keeps to memory_cap
    micros = assembly.feed.steps()
    for _ in range(_STEPS):
        assembly.step(micros, assembly.mark)
    memory = assembly.meter.read()
    print_row("Peak", format_size(memory.peak_bytes or 0))
    print_row("Live tensors at most", format_size(memory.allocated_bytes or 0))
    print_row("Allocator retries", memory.allocator_retries)
    print_row("On the host", format_size(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))
