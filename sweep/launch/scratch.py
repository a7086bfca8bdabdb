"""A run's scratch folder. If the run is killed, the next one removes it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from sweep.base.files import remove_folder

_PREFIX, _LOCK, _IN_USE = "stepsweep-scratch-", ".lock", ".in-use"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    _remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    try:
        with FileLock(folder / _LOCK):  # the kernel releases it when this process dies
            (folder / _IN_USE).touch()  # until now, another run must not try the lock
            yield folder
    finally:
        remove_folder(folder)


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, Timeout):
            if folder.lstat().st_uid == os.geteuid() and (folder / _IN_USE).exists():
                with FileLock(folder / _LOCK).acquire(blocking=False):
                    remove_folder(folder)
