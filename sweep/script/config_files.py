"""Have the script read its config files with their placeholders filled in.

The file keeps its path, since a script may look for other files beside it, or write there. What
the script writes to the file itself goes to the filled copy, so that the placeholders stay.
"""

import builtins
import os
from typing import Any

from sweep.script import link
from sweep.script.patching import replace_open


def fill_config_files() -> None:
    if not (copies := link.asked().filled_files):
        return
    original, names = builtins.open, tuple(map(os.path.basename, copies))

    def open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and os.fsdecode(file).endswith(names):
            real = os.path.realpath(file)
            file = next((copies[each] for each in copies if os.path.realpath(each) == real), file)
        return original(file, mode, *args, **kwargs)

    replace_open(open)
