"""Send Python's own file functions through the overlay. pathlib and shutil are built on these."""

import builtins
import contextlib
import errno
import functools
import io
import os
import posix
import sys
from collections.abc import Callable, Iterator
from typing import Any

from sweep.script.guard.patched.overlay import Overlay
from sweep.script.patching import around_builtin

Function = Callable[..., Any]
_READERS = ("stat", "access", "getxattr", "listxattr", "statvfs", "chdir")
_LINK_READERS = ("lstat", "readlink")
_CHANGERS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def redirect_files(overlay: Overlay) -> Function:
    """Gives the function that is to stand for `open`."""
    files = _Files(overlay)
    patches: dict[str, Function] = {
        **dict.fromkeys(_READERS, files.reading(follows=True)),
        **dict.fromkeys(_LINK_READERS, files.reading(follows=False)),
        **dict.fromkeys(_CHANGERS, files.change),
        **dict.fromkeys(("remove", "unlink"), files.removing(is_folder=False)),
        **dict.fromkeys(("rename", "replace"), files.move),
        "rmdir": files.removing(is_folder=True),
        "open": files.open_descriptor,
        "mkdir": files.make_folder,
        "symlink": files.link_softly,
        "link": files.link,
        "listdir": files.list_folder,
        "scandir": files.scan_folder,
        "getcwd": lambda original: overlay.seen(original()),
    }
    for name, patch in patches.items():
        around_builtin(os, name, patch)
    sys.dont_write_bytecode = True  # importing would write past `os`
    _redirect_raw_files(files)
    return functools.partial(files.open_file, builtins.open)


def _redirect_raw_files(files: "_Files") -> None:
    raw = io.FileIO

    class SameAsRaw(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return (
                isinstance(instance, raw) if cls is FileIO else super().__instancecheck__(instance)
            )

    class FileIO(io.FileIO, metaclass=SameAsRaw):  # type: ignore[metaclass]
        def __init__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
            files.open_file(super().__init__, file, mode, *args, **kwargs)

    io.FileIO = FileIO  # type: ignore[misc]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


class _Files:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def reading(self, follows: bool) -> Function:
        def read(original: Function, path: Any = None, *args: Any, **kwargs: Any) -> Any:
            if _is_path(path):
                follow = follows and kwargs.get("follow_symlinks", True)
                path = self._overlay.to_read(path, kwargs.get("dir_fd"), follow)
            return original(path, *args, **kwargs)

        return read

    def change(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_path(path):
            follow = kwargs.get("follow_symlinks", True)
            path = self._overlay.to_write(path, kwargs.get("dir_fd"), follow)
        return original(path, *args, **kwargs)

    def open_file(
        self, original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        if not _is_path(file) or kwargs.get("opener"):  # an opener calls os.open
            return original(file, mode, *args, **kwargs)
        if set(mode) & set("wax+"):
            actual = self._overlay.to_write(file, keep="w" not in mode)
        else:
            actual = self._overlay.to_read(file)
        # Through an opener, the file keeps the name that the script gave.
        kwargs["opener"] = lambda _, flags: _open(actual, file, flags)
        return original(file, mode, *args, **kwargs)

    def open_descriptor(
        self,
        original: Function,
        path: Any,
        flags: int,
        mode: int = 0o777,
        *,
        dir_fd: int | None = None,
    ) -> Any:
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        if flags & _WRITING:
            actual = self._overlay.to_write(path, dir_fd, follow, keep=not flags & os.O_TRUNC)
        else:
            actual = self._overlay.to_read(path, dir_fd, follow)
        return original(actual, flags, mode, dir_fd=dir_fd)

    def make_folder(
        self, _: Function, path: Any, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> None:
        self._overlay.make_folder(path, mode, dir_fd)

    def removing(self, is_folder: bool) -> Function:
        return lambda _, path, *, dir_fd=None: self._overlay.remove(path, dir_fd, is_folder)

    def move(
        self,
        _: Function,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        self._overlay.move(src, dst, src_dir_fd, dst_dir_fd)

    def link_softly(
        self,
        original: Function,
        src: Any,
        dst: Any,
        target_is_directory: bool = False,
        *,
        dir_fd: int | None = None,
    ) -> None:
        original(src, self._new(dst, dir_fd))

    def link(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        """Both names must be on top, or a write through the new one would reach the real file."""
        source = self._overlay.to_write(src, options.get("src_dir_fd"))
        original(source, self._new(dst, options.get("dst_dir_fd")))

    def _new(self, path: Any, dir_fd: int | None) -> str:
        if os.path.lexists(self._overlay.resolve(path, dir_fd, follow=False)[0]):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        return self._overlay.to_write(path, dir_fd, follow=False)

    def list_folder(self, original: Function, path: Any = None) -> Any:
        if not self._overlay.is_used:
            return original(path)
        names = list(self._overlay.entries(_folder(path)))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scan_folder(self, original: Function, path: Any = None) -> Any:
        if not self._overlay.is_used:
            return original(path)
        folder = _folder(path)
        seen = self._overlay.resolve(folder)[0]
        if self._overlay.is_untouched(seen) and self._overlay.to_read(folder) is folder:
            return original(path)
        prefix = "" if isinstance(path, int) else os.fspath(path or ".")
        return _Entries(_Entry(seen, prefix, name) for name in self._overlay.entries(seen))


def _open(actual: Any, named: Any, flags: int) -> int:
    try:
        return posix.open(actual, flags, 0o666)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(named)) from None


def _folder(path: Any) -> Any:
    return posix.readlink(f"/proc/self/fd/{path}") if isinstance(path, int) else path or "."


class _Entry:
    """What `os.scandir` gives, for a folder that has changes on top."""

    def __init__(self, folder: str, prefix: Any, name: str) -> None:
        self._seen = os.path.join(folder, name)
        self.name = os.fsencode(name) if isinstance(prefix, bytes) else name
        self.path = os.path.join(prefix, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._seen, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._seen)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._seen) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._seen) and (follow_symlinks or not self.is_symlink())


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> Iterator[_Entry]:
        return self._entries

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
