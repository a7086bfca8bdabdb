"""Write files so that a full disk or a killed process loses nothing."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from sweep.base.errors import RunError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into a message."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is whole; "
            "make room or allow writing, then run the same command again."
        ) from None


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers find the old file or the new one, whenever this process dies."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except BaseException:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise


def remove_folder(folder: Path) -> None:
    """Also what is in read-only folders, such as overlayfs makes. Links are not followed."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "stepsweep")
