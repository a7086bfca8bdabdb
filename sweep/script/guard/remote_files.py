"""Keep a trial's writes through fsspec in, be they by HTTP, SSH, FTP or native code."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sweep.script.guard.rules import Rules
from sweep.script.patching import after_import, around

Function = Callable[..., Any]
_LOCAL = {"file", "local", "memory", "data"}
_CHANGES = (
    *("put", "put_file", "pipe", "pipe_file", "touch", "cp_file", "copy", "mv", "move"),
    *("rm", "rm_file", "rmdir", "mkdir", "makedirs", "chmod", "symlink"),
)


def keep_remote_files(scratch: Path, rules: Rules) -> None:
    def make(original: Function, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        system = original(kind, *args, **kwargs)
        names = {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)
        # A cache, an archive or a subfolder writes through another file system.
        is_remote = not (names & _LOCAL or vars(system).keys() & {"fs", "fo", "sync_fs", "fss"})
        is_allowed = {*names, getattr(system, "host", None)} & set(rules.hosts)
        if is_remote and not is_allowed and "open" not in vars(system):
            _make_read_only(system)
        return system

    after_import(
        "fsspec.spec", lambda spec: around(type(spec.AbstractFileSystem), "__call__", make)
    )


def _make_read_only(system: Any) -> None:
    for name in (*_CHANGES, *(f"_{each}" for each in _CHANGES)):
        if method := getattr(system, name, None):
            setattr(system, name, _skip_async if inspect.iscoroutinefunction(method) else _skip)
    system.open = functools.partial(_open, system.open)


def _open(original: Function, path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
    if not set(mode) & set("wax+"):
        return original(path, mode, *args, **kwargs)
    import fsspec

    return fsspec.filesystem("file").open(os.devnull, mode.replace("x", "w"))


def _skip(*_: Any, **__: Any) -> None:
    return None


async def _skip_async(*_: Any, **__: Any) -> None:
    return None
