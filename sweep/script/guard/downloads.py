"""Keep what a trial has downloaded or compiled, so that the next need not do it again."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sweep.script.guard.changes import written_files
from sweep.script.guard.rules import note, notes
from sweep.script.patching import patch_after_import

_COMPILE_CACHES = (
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH"),
)
_CACHE_VARIABLES = (
    *("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE"),
    *("MPLCONFIGDIR", "TIKTOKEN_CACHE_DIR", "UV_CACHE_DIR"),
)
_CACHES = ("torch", "torch_extensions", "matplotlib", "kagglehub", "clip", "whisper", "uv")
_HOME_CACHES = ("~/.triton", "~/.nv")
_HUGGING_FACE_CACHES = ("hub", "datasets", "modules", "xet")  # the rest there is the user's own
_DOWNLOADERS = {
    "torch.hub": ("download_url_to_file",),
    "torchvision.datasets.utils": ("download_url", "extract_archive"),
    "urllib.request": ("urlretrieve",),
    "huggingface_hub.file_download": ("hf_hub_download",),
    "huggingface_hub._snapshot_download": ("snapshot_download",),
    "datasets.builder": ("DatasetBuilder.download_and_prepare",),
}
_UNFINISHED = (".incomplete", ".lock", ".partial", ".tmp")


def cache_folders(variables: dict[str, str]) -> list[str]:
    """A folder in or around the working folder may hold the user's own files, and is left out."""
    home = variables.get("XDG_CACHE_HOME") or "~/.cache"
    hugging_face = variables.get("HF_HOME") or f"{home}/huggingface"
    dedicated = [
        *(f"{home}/{name}" for name in _CACHES),
        f"{home}/stepsweep/bytecode",
        *(f"{hugging_face}/{name}" for name in _HUGGING_FACE_CACHES),
        f"{variables.get('TORCH_HOME') or f'{home}/torch'}/hub",
        *filter(None, map(variables.get, _COMPILE_CACHES)),
        *_HOME_CACHES,
    ]
    chosen = (
        Path(each).expanduser().resolve()
        for each in filter(None, map(variables.get, _CACHE_VARIABLES))
    )
    folders = [Path(name).expanduser().resolve() for name in dedicated]
    folders += [each for each in chosen if not each.is_relative_to(Path.cwd())]
    return [str(folder) for folder in folders if not Path.cwd().is_relative_to(folder)]


def note_downloads(scratch: Path) -> None:
    """In the script's process: tell its parent which files came from a download."""

    def download(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = written_files(scratch)
        result = original(*args, **kwargs)
        for path in written_files(scratch).keys() - before.keys():
            note(scratch, "download", path)
        return result

    for module, names in _DOWNLOADERS.items():
        for name in names:
            patch_after_import(module, name, download)


def keep_downloads(scratch: Path, variables: dict[str, str]) -> None:
    """In the parent, once the script has ended. No file that exists is replaced."""
    downloads = set(notes(scratch, "download"))
    caches = tuple(f"{folder}/" for folder in cache_folders(variables))
    for path, written in written_files(scratch).items():
        is_wanted = path in downloads or path.startswith(caches)
        if is_wanted and not (os.path.lexists(path) or _is_unfinished(path)):
            with contextlib.suppress(OSError):  # the next trial will make it again
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.move(written, draft := f"{path}.stepsweep.tmp")
                os.rename(draft, path)


def _is_unfinished(path: str) -> bool:
    return path.endswith(_UNFINISHED) or "/.stepsweep-" in path
