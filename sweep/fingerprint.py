"""Tell whether a file that a figure depends on has changed."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from sweep.spec import TrialSpec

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


def named_files(specs: Iterable[TrialSpec]) -> dict[str, str]:
    """The files that the settings name. A worker adds those that the user's code imports."""
    names = set()
    for spec in specs:
        model = getattr(spec.model, "name", None)
        names |= {model, model and f"{model}/config.json"}
        names.add(getattr(spec.model, "factory", "").rpartition(":")[0])
        names |= {getattr(spec.data, key, None) for key in ("path", "eval_path", "tokenizer")}
    paths = (Path(name).expanduser().resolve() for name in sorted(filter(None, names)))
    return {str(path): fingerprint(path) for path in paths if path.is_file()}
