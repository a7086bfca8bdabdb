"""Overlays, and Landlock before Linux 5.19, refuse some ordinary renames. Those copy instead."""

import errno
import os
from collections.abc import Callable
from typing import Any

from sweep.script.patching import around_builtin


def allow_every_rename() -> None:
    for name in ("rename", "replace"):
        around_builtin(os, name, _rename)


def _rename(original: Callable[..., None], src: Any, dst: Any, **folders: Any) -> None:
    try:
        return original(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or any(folders.values()):
            raise
    import shutil

    draft = f"{os.fsdecode(dst).rstrip('/')}.stepsweep.tmp"
    if is_folder := os.path.isdir(src) and not os.path.islink(src):
        shutil.copytree(src, draft, symlinks=True)
    else:
        shutil.copy2(src, draft, follow_symlinks=False)
    original(draft, dst)
    return shutil.rmtree(src) if is_folder else os.unlink(src)
