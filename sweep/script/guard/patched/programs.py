"""Where the kernel offers no guard, start no program that could change the user's files."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from sweep.script.guard.rules import PROGRAMS
from sweep.script.patching import around, around_builtin

Function = Callable[..., Any]
_TRUSTED_CALLERS = ("torch", "triton", "ctypes", "platform")  # they run compilers, and look around
_PASSING_ON = ("subprocess", "os", "asyncio", "sweep")  # the caller is further out
_READERS = (
    *("nvidia-smi", "nvcc", "uname", "hostname", "nproc", "lscpu", "which", "free", "ldconfig"),
    *("git rev-parse", "git describe", "git status", "git diff", "git log", "git version"),
)
_OF_A_SHELL = set("<>|;&`$\n")
_CANNOT_RUN = 126 << 8  # as a shell would report it


def refuse_programs() -> None:
    def start(original: Function, process: Any, args: Any, executable: Any, *rest: Any) -> Any:
        _check(args)
        return original(process, args, executable, *rest)

    def replace(original: Function, path: Any, args: Any, *rest: Any, **options: Any) -> Any:
        _check([path, *args[1:]])
        return original(path, args, *rest, **options)

    def system(original: Function, command: Any) -> int:
        try:
            _check(command)
        except PermissionError as error:
            print(error, file=sys.stderr)
            return _CANNOT_RUN
        return int(original(command))

    around(subprocess.Popen, "_execute_child", start)
    around_builtin(os, "system", system)
    for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
        around_builtin(os, name, replace)


def _check(command: Any) -> None:
    is_text = isinstance(command, str | bytes | os.PathLike)
    words = os.fsdecode(command).split() if is_text else list(map(os.fsdecode, command))
    is_simple = not (is_text and _OF_A_SHELL & set(os.fsdecode(command)))
    if words and not (is_simple and _is_harmless(words)) and _caller() not in _TRUSTED_CALLERS:
        raise PermissionError(
            f"A trial does not run `{' '.join(words) if is_text else shlex.join(words)}`, because "
            f"this system cannot keep it away from your files; script.allow={PROGRAMS} lets it run."
        )


def _is_harmless(words: Sequence[str]) -> bool:
    """Another Python is guarded as this one is."""
    name = os.path.basename(words[0])
    return (
        name.startswith("python") or name in _READERS or " ".join([name, *words[1:2]]) in _READERS
    )


def _caller() -> str:
    frame: Any = sys._getframe()
    while (
        frame and (package := frame.f_globals.get("__name__", "").partition(".")[0]) in _PASSING_ON
    ):
        frame = frame.f_back
    return str(package)
