"""The memory of this machine, or of the container or Slurm job if that allows less."""

import functools
from pathlib import Path

import psutil

# The limit, the usage, and the name of the usage that the kernel can reclaim.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Total and available bytes."""
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for folder, (limit_file, usage_file, cache) in _limited_groups(root):
        limit = int((folder / limit_file).read_text())
        words = (folder / "memory.stat").read_text().split()
        stats = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        reclaimable = stats.get(cache, 0) - stats.get("total_shmem", stats.get("shmem", 0))
        used = int((folder / usage_file).read_text()) - reclaimable
        total, available = min(total, limit), min(available, limit - used)
    return total, available


@functools.cache
def _limited_groups(root: Path) -> list[tuple[Path, tuple[str, str, str]]]:
    membership, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    found = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        path, files = Path(group.lstrip("/")), _CGROUP_FILES[bool(controllers)]
        for folder in (mount / controllers / part for part in (path, *path.parents)):
            limit = folder / files[0]
            if limit.exists() and limit.read_text().strip().isdigit():
                found.append((folder, files))
    return found
