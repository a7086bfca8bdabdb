"""Libraries that open files in their own C, C++ or Rust code, and those that download."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from sweep.worker.drivers.script.guard.overlay import Overlay
from sweep.worker.drivers.script.patching import after_import, around

Function = Callable[..., Any]


class _PathArgument(NamedTuple):
    module: str
    function: str
    place: int
    name: str
    use: str  # "read", "write" (anew), "update", or "by mode" if its next argument says which


_PATHS = [
    _PathArgument(*row)
    for row in (
        ("torch", "save", 1, "f", "write"),
        ("torch", "load", 0, "f", "read"),
        ("torch.jit", "save", 1, "f", "write"),
        ("torch.jit", "load", 0, "f", "read"),
        ("torch.jit", "RecursiveScriptModule.save", 1, "f", "write"),
        ("torch.jit", "ScriptModule.save", 1, "f", "write"),
        ("torch.export", "save", 1, "f", "write"),
        ("torch.export", "load", 0, "f", "read"),
        ("torch.profiler", "profile.export_chrome_trace", 1, "path", "write"),
        ("safetensors", "serialize_file", 1, "filename", "write"),
        ("safetensors", "safe_open", 0, "filename", "read"),
        ("tokenizers", "Tokenizer.save", 1, "path", "write"),
        ("tokenizers", "Tokenizer.from_file", 0, "path", "read"),
        ("tokenizers.models", "Model.save", 1, "folder", "update"),
        ("sqlite3", "connect", 0, "database", "update"),
        ("sqlite3.dbapi2", "connect", 0, "database", "update"),
        ("h5py", "File.__init__", 1, "name", "by mode"),
        ("cv2", "imwrite", 0, "filename", "write"),
        ("cv2", "imread", 0, "filename", "read"),
        ("pyarrow", "memory_map", 0, "path", "read"),
        ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", "write"),
        ("pyarrow.parquet", "read_table", 0, "source", "read"),
        ("torchvision.io.image", "write_file", 0, "filename", "write"),
    )
]
# What these add to the user's folders is kept, so that each trial need not fetch it again.
_DOWNLOADERS = {
    "torch.hub": ("download_url_to_file",),
    "torchvision.datasets.utils": ("download_url", "extract_archive"),
    "urllib.request": ("urlretrieve",),
}
_WITH_CACHE_DIR = {
    "huggingface_hub.file_download": "hf_hub_download",
    "huggingface_hub._snapshot_download": "snapshot_download",
    "datasets.builder": "DatasetBuilder.__init__",
}


def patch(name: str, wrapper: Function, module: ModuleType) -> None:
    *parents, leaf = name.split(".")
    owner: Any = module
    for part in parents:
        owner = getattr(owner, part, None)
    if hasattr(owner, leaf):  # versions of a library differ
        is_static = isinstance(vars(owner).get(leaf), staticmethod)
        around(owner, leaf, wrapper)
        if is_static:
            setattr(owner, leaf, staticmethod(getattr(owner, leaf)))


def redirect_libraries(overlay: Overlay) -> None:
    for each in _PATHS:
        wrapper = functools.partial(_redirected, overlay, each)
        after_import(each.module, functools.partial(patch, each.function, wrapper))


def _redirected(
    overlay: Overlay, argument: _PathArgument, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    place, use = argument.place, argument.use
    path = args[place] if place < len(args) else kwargs.get(argument.name)
    if not isinstance(path, str | os.PathLike) or _is_no_file(os.fspath(path)):
        return original(*args, **kwargs)
    if use == "by mode":
        mode = args[place + 1] if place + 1 < len(args) else kwargs.get("mode", "r")
        use = {"r": "read", "w": "write"}.get(mode, "update")
    actual = (
        overlay.to_read(path) if use == "read" else overlay.to_write(path, keep=use == "update")
    )
    if place < len(args):
        return original(*args[:place], actual, *args[place + 1 :], **kwargs)
    return original(*args, **kwargs | {argument.name: actual})


def _is_no_file(name: str) -> bool:
    return name in ("", ":memory:") or name.startswith("file:") or "://" in name


def keep_downloads(overlay: Overlay) -> None:
    def download(original: Function, *args: Any, **kwargs: Any) -> Any:
        before = overlay.new_files()
        result = original(*args, **kwargs)
        for path in overlay.new_files() - before:
            overlay.make_real(path)
        return result

    def use_cache(original: Function, *args: Any, **kwargs: Any) -> Any:
        if folder := kwargs.get("cache_dir"):
            overlay.let_through(folder)
        return download(original, *args, **kwargs)

    for module, names in _DOWNLOADERS.items():
        for name in names:
            after_import(module, functools.partial(patch, name, download))
    for module, name in _WITH_CACHE_DIR.items():
        after_import(module, functools.partial(patch, name, use_cache))
