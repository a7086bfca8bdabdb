"""Tell whether a file that a figure depends on has changed."""

import hashlib
import io
import json
from collections.abc import Mapping
from pathlib import Path

_HASHED_BYTES = 2**24


def fingerprint(path: Path | str) -> str:
    """A hash of a small file; the size and time of a large one."""
    try:
        status = Path(path).stat()
        if status.st_size > _HASHED_BYTES:
            return f"{status.st_size}-{status.st_mtime_ns}"
        with io.FileIO(path) as file:  # in a script, `open` fills a config's placeholders
            return hashlib.sha256(file.readall()).hexdigest()[:16]
    except OSError:
        return "missing"


def first_edit(versions: Mapping[str, str]) -> str | None:
    """Say which file no longer has its fingerprint, if any."""
    path = next((each for each in versions if fingerprint(each) != versions[each]), None)
    if path and (package := Path(path).parent).suffix == ".dist-info":
        return f"{package.stem.replace('-', ' ')} is no longer installed in {package.parent}"
    return path and f"{path} has changed"


def digest(data: object) -> str:
    """A hash of plain data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()[:16]
