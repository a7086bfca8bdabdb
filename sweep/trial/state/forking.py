"""Read the user's data in a copy of this process, which leaves the data set as it is."""

import contextlib
import fcntl
import multiprocessing
import os
import stat
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Positions = dict[int, int]  # in each file that is open for reading, by its descriptor


def can_have_workers() -> bool:
    return not multiprocessing.current_process().daemon


def in_a_copy(work: Callable[[Positions], T], seconds: float) -> T:
    """Raises `TimeoutError` after `seconds`, and `EOFError` if the copy crashes."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(work, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            raise TimeoutError
        return ours.recv()
    finally:
        process.kill()
        process.join()
        ours.close()


def _answer(work: Callable[[Positions], Any], answer: Connection) -> None:
    torch.set_num_threads(1)  # as in a loader's worker; a forked thread pool would hang
    answer.send(work(_reopen_files()))


def _reopen_files() -> Positions:
    """Give this copy its own position in each file."""
    positions = {}
    for file in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            is_read = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if is_read and stat.S_ISREG(os.fstat(file).st_mode):
                own = os.open(f"/proc/self/fd/{file}", os.O_RDONLY)
                positions[file] = os.lseek(own, position_in(file) or 0, os.SEEK_SET)
                os.dup2(own, file)
                os.close(own)
    return positions


def position_in(file: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.lseek(file, 0, os.SEEK_CUR)
    return None
