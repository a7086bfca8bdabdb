"""How many loader workers this process has cores and memory for."""

import shutil
from pathlib import Path

from sweep.base.host import host_cores, host_memory
from sweep.base.sizes import MIB

_COUNTS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)
# From so many cores on, one is left to the training process. Batches arrive in turn, so a worker
# that shares its core holds up all the others.
_MANY_CORES = 8
_WORKER_BYTES = 256 * MIB  # about what a forked worker comes to hold of its own
_BATCHES_HELD = 3  # two are ready, and one is being made
_MEMORY_SHARE = 0.5  # of what is available
_SHARED_MEMORY = Path("/dev/shm")  # batches travel through it, and containers keep it small


def worker_counts(batch_bytes: float, local_ranks: int) -> tuple[int, ...]:
    cores = max(1, host_cores() // local_ranks)
    if cores >= _MANY_CORES:
        cores -= 1
    held = _BATCHES_HELD * max(1.0, batch_bytes)
    most = _MEMORY_SHARE * host_memory()[1] / (_WORKER_BYTES + held)
    if _SHARED_MEMORY.is_dir():
        most = min(most, shutil.disk_usage(_SHARED_MEMORY).free / held)
    most = min(cores, int(most / local_ranks))
    return (0, *sorted({count for count in (*_COUNTS, most) if 0 < count <= most}))
