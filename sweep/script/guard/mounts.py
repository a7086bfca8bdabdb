"""Give this process and its children a view of all files in which their writes go elsewhere.

In a mount namespace of its own, each writable file system gets an overlay, whose upper layer is in
the scratch folder. What cannot have one becomes read-only. No other process sees any of this.
"""

import contextlib
import os
import re
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

from sweep.script.guard.changes import DEVICES, REAL_VIEW, new_layer
from sweep.script.guard.syscalls import call

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000  # for unshare
_BIND, _RECURSIVE, _SLAVE = 1 << 12, 1 << 14, 1 << 19  # for mount
_SET_ATTRIBUTES, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1  # for mount_setattr


def redirect_writes(scratch: Path, real_paths: Iterable[str]) -> None:
    """For a process with one thread. It raises OSError where the kernel does not allow it."""
    if sys.platform != "linux":
        raise OSError("Only Linux has mount namespaces.")
    folder = os.getcwd()
    view = _View(scratch, is_privileged=_leave_the_shared_mounts(folder))
    (real := scratch / REAL_VIEW).mkdir()
    _bind("/", str(real))
    _make_read_only(str(real))
    view.add("/")
    if not view.redirects(folder):
        raise OSError(f"{folder} cannot have an overlay.")
    for path in real_paths:
        view.let_through(path)
    # This is not recursive, or a script that empties /tmp would reach the caches through the view.
    call("mount", str(scratch), f"{view.root}{scratch}", None, _BIND, None)
    view.let_through(str(real))
    for path in _named_sockets():  # those of name services, for one, do not answer through overlays
        with contextlib.suppress(OSError):
            view.let_through(path)
    os.chroot(view.root)
    os.chdir(folder)


def _leave_the_shared_mounts(folder: str) -> bool:
    """Gives whether that took no user namespace."""
    user, group, is_privileged = os.geteuid(), os.getegid(), True
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        # Only one user and one group can be mapped, and an overlay can change only their files.
        if (owner := os.stat(folder)).st_uid != user or owner.st_gid != group:
            raise
        call("unshare", _NEW_USERS | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        is_privileged = False
    call("mount", None, "/", None, _RECURSIVE | _SLAVE, None)  # or our mounts would spread
    return is_privileged


class _View:
    def __init__(self, scratch: Path, is_privileged: bool) -> None:
        self._scratch, self._is_privileged = scratch, is_privileged
        self._is_writable = _mount_points()
        self._redirected: dict[str, bool] = {}
        self.root = f"{scratch}/view"
        os.mkdir(self.root)

    def redirects(self, folder: str) -> bool:
        return self._redirected[max((p for p in self._redirected if _is_below(folder, p)), key=len)]

    def add(self, path: str) -> None:
        inner = [each for each in self._is_writable if each != path and _is_below(each, path)]
        self._redirected[path] = False
        if path in DEVICES:
            self.let_through(path)
        elif self._is_writable.get(path, True) and self._overlay(path):
            self._redirected[path] = True
            for each in inner:
                is_nearest = not any(other != each and _is_below(each, other) for other in inner)
                if is_nearest and os.path.exists(each):
                    self.add(each)
        elif inner and os.access(path, os.R_OK):
            # Without privileges, a folder that holds other mounts can have no overlay.
            self._rebuild(path)
        else:
            self.let_through(path)
            _make_read_only(self.root + path)

    def let_through(self, path: str) -> None:
        _bind(path, self.root + path)

    def _overlay(self, path: str) -> bool:
        if not os.path.isdir(path):
            return False
        upper, work = new_layer(self._scratch, path)
        upper.chmod(os.stat(path).st_mode)
        if not self._is_privileged:
            # An overlay cannot copy other users' folders, such as those above the user's own.
            for own in (os.getcwd(), os.path.expanduser("~")):
                if _is_below(own, path) and os.path.isdir(own):
                    (upper / os.path.relpath(own, path)).mkdir(parents=True, exist_ok=True)
        layers = {"lowerdir": path, "upperdir": upper, "workdir": work}
        options = [f"{name}={_escaped(str(folder))}" for name, folder in layers.items()]
        # `volatile` never waits for the disk. `redirect_dir` lets folders be renamed.
        options += ["volatile", "redirect_dir=on" if self._is_privileged else "userxattr"]
        try:
            call("mount", "overlay", self.root + path, "overlay", 0, ",".join(options))
        except OSError:
            return False
        return True

    def _rebuild(self, path: str) -> None:
        """Stand a folder in memory in its place, and add each of its entries to that."""
        call("mount", "tmpfs", self.root + path, "tmpfs", 0, None)
        for entry in list(os.scandir(path)):
            target = Path(self.root + entry.path)
            if entry.is_symlink():
                target.symlink_to(os.readlink(entry))
            elif os.path.exists(entry):
                target.mkdir() if entry.is_dir() else target.touch()
                self.add(entry.path)


def _bind(source: str, target: str) -> None:
    call("mount", source, target, None, _BIND | _RECURSIVE, None)


def _make_read_only(mount: str) -> None:
    attributes = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
    call("syscall", _SET_ATTRIBUTES, _AT_CWD, mount, _AT_RECURSIVE, attributes, len(attributes))


def _mount_points() -> dict[str, bool]:
    """Whether each may be written to."""
    lines = (line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return {_unescaped(fields[4]): fields[5].startswith(b"rw") for fields in lines}


def _named_sockets() -> set[str]:
    lines = (line.split() for line in Path("/proc/net/unix").read_bytes().splitlines())
    paths = (os.fsdecode(fields[-1]) for fields in lines if fields[-1].startswith(b"/"))
    return {os.path.realpath(path) for path in paths if not path.startswith(DEVICES)}


def _is_below(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _escaped(path: str) -> str:
    return re.sub(r"[\\,:]", r"\\\g<0>", path)


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\(\d{3})", lambda match: bytes([int(match[1], 8)]), field))
