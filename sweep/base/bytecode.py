"""Keep the bytecode of libraries that have none, as in many containers and under uv.

Compiling torch and transformers anew would take most of each start. Python's own cache is often
turned off there, and a trial may not write to the script's environment.
"""

import contextlib
import functools
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import source_hash
from pathlib import Path
from typing import Any

from sweep.base.files import cache_home

_OTHER_LIBRARIES = (f"{Path(os.__file__).parent}/", f"{Path(__file__).parents[1]}/")


@functools.cache
def keep_bytecode() -> None:
    """Python asks for a file to be compiled only if it has found no bytecode for it."""
    folder, original = cache_home().absolute() / "bytecode", SourceFileLoader.source_to_code
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # a home folder may be read-only
        return
    if folder.stat().st_uid != os.geteuid():  # another user could put code there
        return

    def source_to_code(loader: Any, data: Any, path: Any, *args: Any, **options: Any) -> Any:
        is_a_librarys = "-packages/" in str(path) or str(path).startswith(_OTHER_LIBRARIES)
        if not (is_a_librarys and isinstance(data, bytes)):
            return original(loader, data, path, *args, **options)
        # This hash differs between versions of Python.
        name = source_hash(repr((path, args, options, sys.flags.optimize)).encode()).hex()
        file, version = folder / name, source_hash(data)
        with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
            kept_version, code = marshal.loads(file.read_bytes())
            if kept_version == version:
                return code
        code = original(loader, data, path, *args, **options)
        with contextlib.suppress(OSError):
            new = file.with_suffix(f".{os.getpid()}")
            new.write_bytes(marshal.dumps((version, code)))
            new.replace(file)
        return code

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign, assignment]
