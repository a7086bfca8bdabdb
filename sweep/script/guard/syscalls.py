"""Calls of the kernel that Python has no function for."""

import ctypes
import os
from typing import Any

_LIBC = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: Any) -> int:
    """Raises OSError, also on a system that has no such function."""
    if not hasattr(_LIBC, name):
        raise OSError(f"This system has no {name}.")
    result: int = getattr(_LIBC, name)(*map(_as_c, arguments))
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def _as_c(value: Any) -> Any:
    if isinstance(value, int):
        return ctypes.c_long(value)
    return os.fsencode(value) if isinstance(value, str) else value
