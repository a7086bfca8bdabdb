"""Tell whether a file that a figure depends on has changed."""

import hashlib
from pathlib import Path

_HASHED_BYTES = 2**24


def fingerprint(path: Path | str) -> str:
    """A hash of a small file; the size and time of a large one."""
    try:
        status = Path(path).stat()
        if status.st_size > _HASHED_BYTES:
            return f"{status.st_size}-{status.st_mtime_ns}"
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    except OSError:
        return "missing"
