"""A trial is a rehearsal: what the script writes goes to a scratch folder, and trackers are off.

This guards against accidents, and is no sandbox. It imports only the standard library.
"""

import os
from pathlib import Path

from sweep.worker.drivers.script.guard.files import redirect_files
from sweep.worker.drivers.script.guard.libraries import keep_downloads, redirect_libraries
from sweep.worker.drivers.script.guard.overlay import Overlay
from sweep.worker.drivers.script.guard.trackers import turn_off_trackers

_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE"),
    *("TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
    *("MPLCONFIGDIR", "TIKTOKEN_CACHE_DIR"),
)
_CACHES = ("huggingface", "torch", "torch_extensions", "matplotlib", "kagglehub", "clip", "whisper")


def install(scratch: Path, also_writable: str | None) -> None:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    overlay = Overlay(str(scratch))
    caches = [os.path.join(home, name) for name in _CACHES]
    for path in (
        *caches,
        *map(os.environ.get, _CACHE_VARIABLES),
        os.path.expanduser("~/.triton"),
        also_writable,
    ):
        if path:
            overlay.let_through(path)
    redirect_files(overlay)
    redirect_libraries(overlay)
    keep_downloads(overlay)
    turn_off_trackers(scratch)
