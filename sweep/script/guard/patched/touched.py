"""The names of all that a trial has changed, shared by its processes.

A path that has none of them is read as it is. That spares a loader of small files the overlay's
lookups, which would halve its speed.
"""

import mmap
import os
import posix

_STAMP_BYTES = 8


class Touched:
    def __init__(self, scratch: str) -> None:
        self._path = f"{scratch}/touched"
        stamp = posix.open(f"{self._path}.stamp", os.O_CREAT | os.O_RDWR)
        posix.ftruncate(stamp, _STAMP_BYTES)
        self._stamp = mmap.mmap(stamp, _STAMP_BYTES)  # it changes whenever a name is added
        posix.close(stamp)
        self._seen_stamp, self._read_bytes = b"", 0
        self._names: set[str] = set()

    def add(self, name: str) -> None:
        if name not in self._names:
            self._names.add(name)
            file = posix.open(self._path, os.O_CREAT | os.O_WRONLY | os.O_APPEND)
            posix.write(file, os.fsencode(name) + b"/")
            posix.close(file)
            self._stamp[:] = os.urandom(_STAMP_BYTES)

    def if_untouched(self, path: str) -> str | None:
        if self._stamp[:] != self._seen_stamp:
            self._catch_up()
        return path if self._names.isdisjoint(path.split("/")) else None

    def _catch_up(self) -> None:
        self._seen_stamp = self._stamp[:]
        file = posix.open(self._path, os.O_CREAT | os.O_RDONLY)
        data = posix.pread(file, posix.fstat(file).st_size - self._read_bytes, self._read_bytes)
        posix.close(file)
        self._read_bytes += len(data)
        self._names.update(os.fsdecode(data).split("/")[:-1])
