"""Libraries that open files in their own C, C++ or Rust code."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from sweep.script.guard.patched.overlay import Overlay
from sweep.script.patching import patch_after_import

Function = Callable[..., Any]


class _PathArgument(NamedTuple):
    module: str
    function: str
    place: int
    name: str
    use: str  # "read", "write" (anew), "update", "database", or "by mode" if the next one says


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
        ("sqlite3.dbapi2", "connect", 0, "database", "database"),
        ("h5py", "File.__init__", 1, "name", "by mode"),
        ("cv2", "imwrite", 0, "filename", "write"),
        ("cv2", "imread", 0, "filename", "read"),
        ("pyarrow", "memory_map", 0, "path", "by mode"),
        ("cv2", "VideoWriter", 0, "filename", "write"),
        ("pyarrow", "OSFile", 0, "path", "by mode"),
        ("pyarrow", "output_stream", 0, "source", "write"),
        ("pyarrow.ipc", "RecordBatchFileWriter.__init__", 1, "sink", "write"),
        ("pyarrow.ipc", "RecordBatchStreamWriter.__init__", 1, "sink", "write"),
        ("pyarrow.feather", "write_feather", 1, "dest", "write"),
        ("pyarrow.csv", "write_csv", 1, "output_file", "write"),
        ("pyarrow.dataset", "write_dataset", 1, "base_dir", "update"),
        ("soundfile", "SoundFile.__init__", 1, "file", "by mode"),
        ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", "write"),
        ("pyarrow.parquet", "read_table", 0, "source", "read"),
        ("torchvision.io.image", "write_file", 0, "filename", "write"),
    )
]


def redirect_libraries(overlay: Overlay) -> None:
    for each in _PATHS:
        wrapper = functools.partial(_redirected, overlay, each)
        patch_after_import(each.module, each.function, wrapper)


def _redirected(
    overlay: Overlay, argument: _PathArgument, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    place, use = argument.place, argument.use
    path = args[place] if place < len(args) else kwargs.get(argument.name)
    if not isinstance(path, str | os.PathLike):
        return original(*args, **kwargs)
    uri = urlsplit(path) if isinstance(path, str) and path.startswith("file:") else None
    path = unquote(uri.path) if uri else path
    if _is_no_file(os.fspath(path)) or (uri and "mode=memory" in uri.query):
        return original(*args, **kwargs)
    if use == "by mode":
        mode = args[place + 1] if place + 1 < len(args) else kwargs.get("mode", "r")
        use = {"r": "read", "w": "write"}.get(mode.rstrip("b") if mode else "r", "update")
    if use == "database":  # what was committed last may still be in its log
        for log in filter(os.path.exists, (f"{path}-wal", f"{path}-journal")):
            overlay.to_write(log)
        use = "update"
    actual = (
        overlay.to_read(path) if use == "read" else overlay.to_write(path, keep=use == "update")
    )
    if uri:
        actual = uri._replace(path=quote(os.path.abspath(actual))).geturl()
    if place < len(args):
        return original(*args[:place], actual, *args[place + 1 :], **kwargs)
    return original(*args, **kwargs | {argument.name: actual})


def _is_no_file(name: str) -> bool:
    return name in ("", ":memory:") or "://" in name
