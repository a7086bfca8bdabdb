"""Keep what was learnt from a data file, so that a whole sweep reads it once."""

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from sweep.base.files import cache_home, write_atomically, writing
from sweep.base.fingerprint import fingerprint

_FORMAT = 2  # part of every entry's name, so that raising it sets all older entries aside
_NAME_CHARACTERS = 24  # how much of the hash names an entry


def cached_folder(
    paths: Sequence[Path], purpose: list[Any], fill: Callable[[Path], Any]
) -> tuple[Path, Any]:
    """A folder that `fill` wrote for this version of the files, and what `fill` returned.

    There is one folder for these paths and this purpose, so a changed file replaces its old entry.
    """
    home = cache_home()
    names = [str(path.resolve()) for path in paths]
    key = json.dumps([_FORMAT, names, purpose])
    name = hashlib.sha256(key.encode()).hexdigest()[:_NAME_CHARACTERS]
    folder, version = home / name, list(map(fingerprint, paths))
    summary = folder / "summary.json"
    with writing(folder):
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / f"{name}.lock"):
            stored = json.loads(summary.read_text()) if summary.exists() else {}
            if stored.get("version") != version:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                stored = {"paths": names, "version": version, "value": fill(folder)}
                write_atomically(summary, json.dumps(stored))
    return folder, stored["value"]


def cached_json(path: Path, purpose: list[Any], compute: Callable[[], Any]) -> Any:
    return cached_folder([path], purpose, lambda _: compute())[1]
