"""The memory of this machine, or of the container or Slurm job if that allows less."""

import functools
from dataclasses import dataclass
from pathlib import Path

import psutil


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
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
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


@functools.cache
def _limited_groups(root: Path) -> list[tuple[Path, _CgroupNames]]:
    """Those of this process's control groups, and of their parents, that limit memory."""
    membership, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    if not membership.exists():
        return []
    found = []
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "":
            names = _CGROUP_V2
        elif controllers == "memory":
            names = _CGROUP_V1
        else:
            continue
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents):
            folder = mount / controllers / level
            limit = folder / names.limit_file
            if limit.exists() and limit.read_text().strip().isdigit():
                found.append((folder, names))
    return found
