"""The memory and cores of this machine, or of the container or Slurm job if that allows less."""

import functools
import math
import os
import platform
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sweep.base.sizes import KIB


@dataclass(frozen=True, kw_only=True)
class _CgroupNames:
    """Where one version of Linux's control groups keeps its figures on memory."""

    limit_file: str
    usage_file: str
    cache_key: str  # the entry of memory.stat for the page cache, which the kernel can reclaim


_CGROUP_V1 = _CgroupNames(
    limit_file="memory.limit_in_bytes", usage_file="memory.usage_in_bytes", cache_key="total_cache"
)
_CGROUP_V2 = _CgroupNames(limit_file="memory.max", usage_file="memory.current", cache_key="file")


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Total and available bytes."""
    lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    kib = {words[0]: int(words[1]) for words in lines}
    total, available = kib["MemTotal:"] * KIB, kib["MemAvailable:"] * KIB
    for folder, names in _limited_groups(root):
        limit = int((folder / names.limit_file).read_text())
        words = (folder / "memory.stat").read_text().split()
        stats = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        # Shared memory is counted as cache, but the kernel cannot drop it.
        shared = stats.get("total_shmem", stats.get("shmem", 0))
        reclaimable = stats.get(names.cache_key, 0) - shared
        used = int((folder / names.usage_file).read_text()) - reclaimable
        total, available = min(total, limit), min(available, limit - used)
    return total, available


def host_cores(root: Path = Path("/")) -> int:
    """A container's quota of time counts too, although all cores show."""
    cores = len(os.sched_getaffinity(0))
    for folder in _groups(root, "cpu"):
        files = [folder / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
        words = [word for file in files if file.exists() for word in file.read_text().split()]
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def only_gpus(indices: Iterable[int]) -> str:
    """The CUDA_VISIBLE_DEVICES that leaves these of the GPUs that are visible now."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(visible.split(",")[index] if visible else str(index) for index in indices)


def _groups(root: Path, controller: str) -> list[Path]:
    """This process's control groups and their parents. Version 2 names no controllers."""
    membership, found = root / "proc/self/cgroup", []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            found += [root / "sys/fs/cgroup" / controllers / each for each in (path, *path.parents)]
    return found


@functools.cache
def _limited_groups(root: Path) -> list[tuple[Path, _CgroupNames]]:
    found = []
    for folder in _groups(root, "memory"):
        for names in (_CGROUP_V1, _CGROUP_V2):
            limit = folder / names.limit_file
            if limit.exists() and limit.read_text().strip().isdigit():
                found.append((folder, names))
    return found


def own_command() -> list[str]:
    """The words that start stepsweep. Under pipx, the user's `python` does not have it."""
    return ["sweep"] if Path(sys.argv[0]).name == "sweep" else ["python", "-m", "sweep"]
