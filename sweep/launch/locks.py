"""Locks that the kernel releases when their holder dies: one for a device, one for a folder."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from sweep.base.errors import RunError
from sweep.base.files import writing

# Every user of the machine must be able to make and take the devices' locks.
_FOLDER_MODE = 0o777
_LOCK_MODE = 0o666
_RETRY_SECONDS = 0.2  # between tries at a lock that another run holds


@contextlib.contextmanager
def holding_devices(names: Sequence[str], on_wait: Callable[[str], None]) -> Iterator[None]:
    # The folder is not under TMPDIR, which differs between a machine's users and Slurm jobs.
    folder = Path(os.environ.get("STEPSWEEP_LOCK_DIR") or "/tmp/stepsweep-locks")
    with contextlib.ExitStack() as held:
        with writing(folder):
            if not folder.is_dir():
                folder.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(PermissionError):  # another user made it just now
                    folder.chmod(_FOLDER_MODE)
            for name in sorted(set(names)):  # one order, so that two runs cannot deadlock
                lock = FileLock(folder / f"{name}.lock", mode=_LOCK_MODE)
                try:
                    held.enter_context(lock.acquire(blocking=False))
                except Timeout:
                    on_wait(f"Waiting for another stepsweep run to finish with {name}.")
                    held.enter_context(lock.acquire(poll_interval=_RETRY_SECONDS))
        yield


@contextlib.contextmanager
def holding_folder(folder: Path) -> Iterator[None]:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise RunError(
                f"Another run is writing to {folder}; wait for it, or choose another `out`."
            ) from None
    with held:
        yield
