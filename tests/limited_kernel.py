"""Run a command as on a system whose kernel offers less, or as an ordinary user.

python tests/limited_kernel.py redirect|deny|none root|user COMMAND...
"""

import ctypes
import errno
import os
import platform
import struct
import sys
from pathlib import Path

USER = 65534  # nobody
CANNOT = 77  # the exit status where that user cannot be set up
_UNSHARE, _LANDLOCK = {"x86_64": 272, "aarch64": 97}[platform.machine()], 444
_LACKS = {"redirect": {}, "deny": {_UNSHARE: errno.EPERM}}
_LACKS["none"] = _LACKS["deny"] | {_LANDLOCK: errno.ENOSYS}


def fail_calls(errors):
    """With a seccomp filter, as Docker does."""
    lines = [(0x20, 0, 0, 0)]  # load the call's number
    for number, error in errors.items():
        lines += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | error)]
    lines.append((0x06, 0, 0, 0x7FFF0000))  # allow all others
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
    libc, zero = ctypes.CDLL(None), ctypes.c_long(0)
    assert libc.prctl(38, ctypes.c_long(1), zero, zero, zero) == 0
    assert (
        libc.prctl(22, ctypes.c_long(2), struct.pack("HP", len(lines), ctypes.addressof(code))) == 0
    )


def show_to_others(*folders):
    """Python or the checkout may be in root's home. Only this process's own mounts change."""
    libc, private, bind = ctypes.CDLL(None), (1 << 18) | (1 << 14), 1 << 12
    sources = list(map(Path, folders))
    closed = {up for folder in sources for up in folder.parents if not up.stat().st_mode & 1}
    if not closed:
        return
    if libc.unshare(0x20000) or libc.mount(None, b"/", None, private, None):
        sys.exit(CANNOT)
    sources = {each: os.open(each, os.O_PATH) for each in sources if closed & {*each.parents}}
    for up in closed:
        assert libc.mount(b"tmpfs", bytes(up), b"tmpfs", 0, b"mode=755") == 0
    for folder, source in sources.items():
        folder.mkdir(parents=True, exist_ok=True)
        assert libc.mount(f"/proc/self/fd/{source}".encode(), bytes(folder), None, bind, None) == 0


if __name__ == "__main__":
    kernel, who, *command = sys.argv[1:]
    if who == "user" and os.geteuid() == 0:
        show_to_others(sys.base_prefix, Path(__file__).parents[1])
        os.setgroups([])
        os.setgid(USER)
        os.setuid(USER)
    fail_calls(_LACKS[kernel])
    os.execvp(command[0], command)
