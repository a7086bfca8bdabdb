"""Patch `open` so that redirecting writes does not slow the timed steps.

A read of an unchanged file goes straight to it. Through an overlay, a loader of small files would
be a fifth slower. An append to a large file goes to an empty stand-in, or the file would be copied
whole. The script then does not see its new lines if it reads that file again.
"""

import _io
import builtins
import functools
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path, PosixPath
from typing import Any

from sweep.script.guard.changes import DEVICES, REAL_VIEW, layers, written_files
from sweep.script.guard.rules import Rules
from sweep.script.patching import around_builtin, replace_open

Function = Callable[..., Any]
_READING, _NAMES = ("r", "rb", "rt"), (str, PosixPath)
_LARGE_BYTES = 2**24
_FIRST_READS = 1000  # only a loader makes more, so all else keeps the overlay's exact view
_TRUSTED_SECONDS = 0.1  # then a folder is looked at again, as another program may change it
_CONFIGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".py")
_MOST_CONFIGS = 1000  # beyond that they are data, with a file for each sample
_configs_read: set[str] = set()


def configs_read(scratch: Path) -> set[str]:
    """The user's config files that this trial has read so far, and not written."""
    own = {path for path in _configs_read if not Path(path).is_relative_to(scratch)}
    return own - written_files(scratch).keys()


def patch_open(
    scratch: Path, rules: Rules, unchanged: Callable[[str], str | None], guarded: Function
) -> None:
    """`unchanged` says where to read a file, if the trial has not changed it."""
    original, real = builtins.open, tuple(f"{each}/" for each in (scratch, *rules.real_paths))

    def stand_in(file: Any) -> Any:
        if isinstance(file, int) or not os.path.isfile(file):
            return file
        size, path = os.path.getsize(file), os.fsdecode(os.path.realpath(file))
        if size < _LARGE_BYTES or f"{path}/".startswith(real):
            return file
        sparse = scratch / f"appended-{zlib.crc32(os.fsencode(path))}-{size}"
        if not sparse.exists():
            with original(sparse, "ab") as made:
                made.truncate(size)  # so that `tell` is right
        return sparse

    def open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode in _READING and type(file) in _NAMES and "opener" not in kwargs:
            if (name := str(file)).endswith(_CONFIGS) and len(_configs_read) < _MOST_CONFIGS:
                _configs_read.add(os.path.realpath(name))
            if actual := unchanged(name):
                try:
                    opened: Any = original(actual, mode, *args, **kwargs)
                except OSError:  # a link may lead to something new
                    return guarded(file, mode, *args, **kwargs)
                if actual is not name:
                    buffered = opened if mode == "rb" else opened.buffer
                    getattr(buffered, "raw", buffered).name = name
                return opened
        elif "a" in mode and "+" not in mode:
            file = stand_in(file)
        return guarded(file, mode, *args, **kwargs)

    replace_open(open)


class PastTheOverlays:
    """Where the kernel redirects, an unchanged folder is read in the view of the real files."""

    def __init__(self, scratch: Path) -> None:
        self._view, self._uppers = f"{scratch}/{REAL_VIEW}", layers(scratch)
        self._locate = functools.cache(self._located)
        self._folders: dict[str, str] = {}  # each one's path in the view; empty if it has changes
        self._trusted_until, self._reads_left = 0.0, _FIRST_READS
        for name in ("chdir", "remove", "unlink", "rename", "replace"):
            around_builtin(os, name, self._changing)

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode not in _READING:
            self._folders.clear()
        return _io.open(file, mode, *args, **kwargs)

    def _changing(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._folders.clear()
        return original(*args, **kwargs)

    def unchanged(self, path: str) -> str | None:
        if self._reads_left:
            self._reads_left -= 1
            return None
        if (now := time.monotonic()) > self._trusted_until:
            self._folders.clear()
            self._trusted_until = now + _TRUSTED_SECONDS
        folder, slash, name = path.rpartition("/")
        if (real := self._folders.get(folder := folder or slash)) is None:
            upper, real = self._locate(os.path.join(os.getcwd(), folder))
            real = self._folders[folder] = "" if os.access(upper, os.F_OK) else real
        return real and real + name

    def _located(self, folder: str) -> tuple[str, str]:
        """Where its changes would be, and where it is in the view."""
        real = os.path.join(os.path.realpath(folder), "")
        over = max(
            (each for each in self._uppers if real.startswith(each + "/")), key=len, default=""
        )
        if over not in self._uppers or real.startswith(DEVICES):
            return "/", ""
        return self._uppers[over] + real.removeprefix(over), self._view + real
