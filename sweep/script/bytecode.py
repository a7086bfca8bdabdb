"""Keep the bytecode of libraries that have none, as in many containers and under uv.

Compiling torch and transformers anew would take most of each start. Python's own cache cannot
help, because a trial may not write to the script's environment.
"""

import contextlib
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import source_hash
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "STEPSWEEP_BYTECODE"
_OTHER_LIBRARIES = (f"{Path(os.__file__).parent}/", f"{Path(__file__).parents[1]}/")


def keep_bytecode() -> None:
    """Python asks for a file to be compiled only if it has found no bytecode for it."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return
    original = SourceFileLoader.source_to_code

    def source_to_code(loader: Any, source: Any, path: Any, *args: Any, **options: Any) -> Any:
        is_a_librarys = "-packages/" in str(path) or str(path).startswith(_OTHER_LIBRARIES)
        if not (is_a_librarys and isinstance(source, bytes)):
            return original(loader, source, path, *args, **options)
        # This hash differs between versions of Python.
        name = source_hash(repr((path, args, options, sys.flags.optimize)).encode()).hex()
        file, version = Path(folder, name), source_hash(source)
        with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
            kept_version, code = marshal.loads(file.read_bytes())
            if kept_version == version:
                return code
        code = original(loader, source, path, *args, **options)
        with contextlib.suppress(OSError):
            new = file.with_suffix(f".{os.getpid()}")
            new.write_bytes(marshal.dumps((version, code)))
            new.replace(file)
        return code

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign, assignment]
