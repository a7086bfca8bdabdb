"""Have the kernel deny this process and its children every write outside a few folders."""

import os
import struct
import sys
from collections.abc import Iterable

from sweep.script.guard.changes import DEVICES
from sweep.script.guard.syscalls import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_GIVE_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38  # for prctl
_WRITE_FILE, _REMOVE_AND_MAKE = 1 << 1, 0b1_1111_1111 << 4
_REFER, _TRUNCATE = 1 << 13, 1 << 14  # since the versions 2 and 3


def deny_writes(except_below: Iterable[str]) -> None:
    """Raises OSError where the kernel has no Landlock."""
    if sys.platform != "linux":
        raise OSError("Only Linux has Landlock.")
    version = call("syscall", _CREATE_RULESET, None, 0, _GIVE_VERSION)
    of_a_file = _WRITE_FILE | _TRUNCATE * (version >= 3)
    rights = of_a_file | _REMOVE_AND_MAKE | _REFER * (version >= 2)
    ruleset = call(
        "syscall", _CREATE_RULESET, attributes := struct.pack("Q", rights), len(attributes), 0
    )
    for path in filter(os.path.exists, (*DEVICES, *except_below)):
        allowed = rights if os.path.isdir(path) else of_a_file
        rule = struct.pack("=Qi", allowed, os.open(path, os.O_PATH))
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
