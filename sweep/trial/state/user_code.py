"""Tell the user's own code from that of libraries."""

import functools
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import torch

import sweep
from sweep.base.fingerprint import fingerprint
from sweep.records.defaults import BUILT_IN

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *(
        f"{folder}/"
        for folder in (Path(torch.__file__).parent, Path(__file__).parents[2], BUILT_IN)
    ),
)


def is_users_file(path: object) -> bool:
    if not isinstance(path, str) or "-packages/" in path or path.startswith(_LIBRARIES):
        return False
    file = Path(path).absolute()
    return file.is_file() and _installed(*sys.path).isdisjoint([file, *file.parents])


@functools.cache
def _installed(*folders: str) -> set[Path]:
    """What `pip install --target` has put into these folders, by each package's list of files."""
    return {
        Path(folder, name).absolute()
        for folder in folders
        if "-packages" not in str(folder)
        for listing in Path(folder).glob("*.dist-info/RECORD")
        for name in {re.split("[/,]", line)[0] for line in listing.read_text().splitlines()}
        if name.strip(".")
    }


def short_path(file: str) -> Path:
    """Relative if the file is in the current folder, and absolute otherwise."""
    path, here = Path(file).resolve(), Path.cwd().resolve()
    return path.relative_to(here) if path.is_relative_to(here) else path


def code_files(named: Iterable[str]) -> dict[str, str]:
    """The version of each file in `named`, and of each of the user's modules that is loaded.

    Paths in the current folder are relative, so that they also stand for a copy of the project.
    """
    return {str(name): fingerprint(name) for name in sorted(_users_files(named))}


def _users_files(named: Iterable[str] = ()) -> set[Path]:
    modules = (
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and name.partition(".")[0] != sweep.__name__
    )
    loaded = (object.__getattribute__(each, "__dict__").get("__file__") for each in modules)
    return {short_path(each) for each in (*named, *loaded) if is_users_file(each)}


def users_code_has(pattern: re.Pattern[bytes]) -> bool:
    """Anywhere in the modules that are loaded."""
    return any(pattern.search(path.read_bytes()) for path in _users_files())
