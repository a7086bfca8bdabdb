"""The file system as a trial sees it: the real files below, and the trial's own changes on top.

The changes mirror the real paths in the scratch folder, so all of the script's processes share
them. A marker beside a name in there says that the real entry of that name counts as deleted.
"""

import errno
import os
import posix
import stat
from collections.abc import Iterable
from typing import Any

from sweep.script.guard.changes import DEVICES, only_layer
from sweep.script.guard.patched.touched import Touched

_GONE = ".stepsweep-gone."
_MOST_LINKS = 40  # as in Linux, so that a circle of links ends
_COPY_BYTES = 2**30  # in one call


def _mode(path: str) -> int:
    """0 if nothing is there. `posix` has the real functions, where `os` has the redirected ones."""
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Overlay:
    """A path is `seen` as the script names it, and `actual` where it is on the disk."""

    def __init__(self, scratch: str, real_paths: Iterable[str]) -> None:
        scratch = os.path.realpath(scratch)
        self._top = only_layer(scratch)
        self._real = [*DEVICES, scratch, *real_paths]
        self._is_used = False
        self.touched = Touched(scratch)
        self._searched_for_links: set[str] = set()

    def _is_real(self, seen: str) -> bool:
        return any(seen == folder or seen.startswith(f"{folder}/") for folder in self._real)

    @property
    def is_used(self) -> bool:
        """Until something is written, reading needs no redirecting."""
        self._is_used = self._is_used or bool(posix.listdir(self._top))
        return self._is_used

    def seen(self, actual: str) -> str:
        is_ours = actual == self._top or actual.startswith(f"{self._top}/")
        return (actual[len(self._top) :] or "/") if is_ours else actual

    def resolve(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> tuple[str, str]:
        """The path as seen, absolute and without links, and where it actually is or would be."""
        name = os.fsdecode(path)
        if not name:
            raise _error(errno.ENOENT, name)
        if not name.startswith("/"):
            folder = posix.getcwd() if dir_fd is None else posix.readlink(f"/proc/self/fd/{dir_fd}")
            name = f"{folder}/{name}"
        pending, links = self.seen(name).split("/")[::-1], 0
        # Each folder on the way, whether it is on top, and whether it is deleted below.
        trail = [("", self.is_used, False)]
        while pending:
            part = pending.pop()
            if part == ".." and len(trail) > 1:
                trail.pop()
            if part in ("", ".", ".."):
                continue
            parent, is_on_top, is_gone = trail[-1]
            seen = f"{parent}/{part}"
            if seen in DEVICES:  # their links, such as /dev/stdout, lead to no path
                seen = "/".join([seen, *reversed(pending)])
                return seen, seen
            is_gone = is_gone or (is_on_top and bool(_mode(f"{self._top}{parent}/{_GONE}{part}")))
            is_on_top = is_on_top and bool(_mode(self._top + seen))
            actual = self._top + seen if is_on_top or is_gone else seen
            if (follow or pending) and stat.S_ISLNK(_mode(actual)):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, name)
                target = posix.readlink(actual)
                pending += target.split("/")[::-1]
                trail = trail[:1] if target.startswith("/") else trail
            else:
                trail.append((seen, is_on_top, is_gone))
        seen, is_on_top, is_gone = trail[-1]
        if self._is_real(seen) or not seen:
            return seen or "/", seen or "/"
        # A folder on top may be there only to hold changes. Other programs need the real one.
        is_shared = not is_gone and stat.S_ISDIR(_mode(seen))
        return seen, self._top + seen if (is_on_top or is_gone) and not is_shared else seen

    def to_read(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        if not self.is_used:
            return path
        if self.touched.if_untouched(os.fsdecode(path)) and _exists(path, dir_fd):
            return path
        actual = self.resolve(path, dir_fd, follow)[1]
        # Where it can, the script's own spelling stays, for its messages and its files' names.
        return path if _same_file(path, dir_fd, follow, actual) else actual

    def to_write(
        self, path: Any, dir_fd: int | None = None, follow: bool = True, keep: bool = True
    ) -> str:
        """Where a change to `path` goes. With `keep`, a real file is first copied there."""
        seen, actual = self.resolve(path, dir_fd, follow)
        mode = _mode(actual)
        is_special = mode and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode))
        if self._is_real(seen) or is_special or (mode and actual != seen):
            return actual
        target = self._place(seen, path)
        if mode:
            _copy(actual, target, mode, keep)
        return target

    def _place(self, seen: str, named: Any) -> str:
        """The path on top, with its folders made. Its folder must exist for the script."""
        parent = os.path.dirname(seen)
        if not stat.S_ISDIR(mode := _mode(self.resolve(parent)[1])):
            raise _error(errno.ENOTDIR if mode else errno.ENOENT, named)
        _make_folders(self._top + parent)
        self._touch(seen)
        return self._top + seen

    def _touch(self, seen: str) -> None:
        """A link beside a real file may be another name for it, as `last.pt` often is."""
        parent, name = os.path.split(seen)
        self.touched.add(name)
        if parent not in self._searched_for_links and _mode(seen):
            self._searched_for_links.add(parent)
            for entry in filter(posix.DirEntry.is_symlink, list(posix.scandir(parent))):
                self.touched.add(entry.name)

    def make_folder(self, path: Any, mode: int, dir_fd: int | None) -> None:
        seen, actual = self.resolve(path, dir_fd, follow=False)
        if _mode(actual):
            raise _error(errno.EEXIST, path)
        if self._is_real(seen):
            posix.mkdir(seen, mode)
        else:
            posix.mkdir(self._place(seen, path), mode)

    def is_untouched(self, seen: str) -> bool:
        return not _mode(self._top + seen)

    def entries(self, path: Any) -> dict[str, str]:
        """The names in a folder, each with the actual folder that holds it."""
        seen, actual = self.resolve(path)
        found = dict.fromkeys(posix.listdir(actual), actual)
        top = self._top + seen
        if not self._is_real(seen) and stat.S_ISDIR(_mode(top)):
            ours = posix.listdir(top)
            for name in (name for name in ours if name.startswith(_GONE)):
                found.pop(name, None)
                found.pop(name.removeprefix(_GONE), None)
            found |= {name: top for name in ours if not name.startswith(_GONE)}
        return found

    def remove(self, path: Any, dir_fd: int | None, is_folder: bool) -> None:
        seen, actual = self.resolve(path, dir_fd, follow=False)
        mode = _mode(actual)
        if self._is_real(seen):
            return posix.rmdir(seen) if is_folder else posix.unlink(seen)
        if not mode or stat.S_ISDIR(mode) != is_folder:
            wrong_kind = errno.ENOTDIR if is_folder else errno.EISDIR
            raise _error(wrong_kind if mode else errno.ENOENT, path)
        if is_folder and self.entries(seen):
            raise _error(errno.ENOTEMPTY, path)
        return self._forget(seen)

    def _forget(self, seen: str) -> None:
        """Drop what is on top, and hide what is below."""
        top = self._place(seen, seen)
        _remove_all(top)
        if _mode(seen):
            folder, name = os.path.split(top)
            posix.close(posix.open(f"{folder}/{_GONE}{name}", os.O_CREAT | os.O_WRONLY))

    def move(self, source: Any, target: Any, source_fd: int | None, target_fd: int | None) -> None:
        old, old_actual = self.resolve(source, source_fd, follow=False)
        new, new_actual = self.resolve(target, target_fd, follow=False)
        old_mode, new_mode = _mode(old_actual), _mode(new_actual)
        if not old_mode:
            raise _error(errno.ENOENT, source)
        if self._is_real(old) and self._is_real(new):
            return posix.rename(old, new)
        if old == new:
            return None
        if new.startswith(f"{old}/"):
            raise _error(errno.EINVAL, target)
        if self._is_real(old) or self._is_real(new):
            return self._move_across(old, new)
        self._place(new, target)
        if new_mode:
            self.remove(new, None, is_folder=stat.S_ISDIR(old_mode))
        self._forget(new)
        posix.rename(self._copy_tree(old), self._top + new)
        return self._forget(old)

    def _move_across(self, old: str, new: str) -> None:
        """Between a cache and the user's files, which may be on different disks."""
        import shutil

        if stat.S_ISDIR(_mode(self.resolve(old, follow=False)[1])):
            shutil.copytree(old, new, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(old)
        else:
            if _mode(self.resolve(new, follow=False)[1]):
                self.remove(new, None, is_folder=False)
            shutil.copy2(old, new, follow_symlinks=False)
            self.remove(old, None, is_folder=False)

    def _copy_tree(self, seen: str) -> str:
        top = self.to_write(seen, follow=False)
        if stat.S_ISDIR(_mode(top)):
            for name in self.entries(seen):
                self._copy_tree(f"{seen}/{name}")
        return top


def _exists(path: Any, dir_fd: int | None) -> bool:
    return posix.access(path, os.F_OK, dir_fd=dir_fd)


def _same_file(path: Any, dir_fd: int | None, follow: bool, actual: str) -> bool:
    try:
        named = posix.stat(path, dir_fd=dir_fd, follow_symlinks=follow)
    except OSError:
        return not _mode(actual)
    return bool(_mode(actual)) and os.path.samestat(named, posix.lstat(actual))


def _make_folders(path: str) -> None:
    if not _mode(path):
        _make_folders(os.path.dirname(path))
        try:
            posix.mkdir(path)
        except FileExistsError:  # another rank was quicker
            return


def _remove_all(path: str) -> None:
    if stat.S_ISDIR(mode := _mode(path)):
        for name in posix.listdir(path):
            _remove_all(f"{path}/{name}")
        posix.rmdir(path)
    elif mode:
        posix.unlink(path)


def _copy(source: str, target: str, mode: int, keep: bool) -> None:
    if stat.S_ISDIR(mode):
        _make_folders(target)
    elif stat.S_ISLNK(mode):
        posix.symlink(posix.readlink(source), target)
    else:
        written = posix.open(target, os.O_CREAT | os.O_WRONLY, stat.S_IMODE(mode))
        if keep:
            read = posix.open(source, os.O_RDONLY)
            while posix.sendfile(written, read, None, _COPY_BYTES):
                pass
            before = posix.fstat(read)
            posix.utime(written, ns=(before.st_atime_ns, before.st_mtime_ns))
            posix.close(read)
        posix.close(written)
