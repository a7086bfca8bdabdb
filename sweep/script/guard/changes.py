"""Where a trial's changes lie in its scratch folder: in layers, each over one real folder."""

import os
import posix
from collections.abc import Iterator
from pathlib import Path

DEVICES = ("/dev", "/proc", "/sys")  # never redirected: CUDA, NCCL and loader workers write there
REAL_VIEW = "real"  # under the kernel's overlays, this shows all files as they are, read-only


def new_layer(scratch: Path, over: str) -> tuple[Path, Path]:
    """The folder for the changes, and a second that overlayfs needs for itself."""
    (layers := scratch / "layers").mkdir(exist_ok=True)
    layer = layers / str(len(os.listdir(layers)))
    for name in ("upper", "work"):
        (layer / name).mkdir(parents=True)
    (layer / "over").write_bytes(os.fsencode(over))
    return layer / "upper", layer / "work"


def only_layer(scratch: str) -> str:
    """Where Python's patches redirect, there is one, over the root."""
    return f"{scratch}/layers/0/upper"


def layers(scratch: Path) -> dict[str, str]:
    """Each real folder, without a slash at its end, and the folder that has its changes."""
    return {
        os.fsdecode((layer / "over").read_bytes()).rstrip("/"): str(layer / "upper")
        for layer in scratch.glob("layers/*")
    }


def written_files(scratch: Path) -> dict[str, str]:
    """The files and links that the trial has written: as it names them, and where they are."""
    found: dict[str, str] = {}
    for over, upper in layers(scratch).items():
        found |= {over + path.removeprefix(upper): path for path in _files_in(upper)}
    return found


def _files_in(folder: str) -> Iterator[str]:
    """`posix` has the real functions, where `os` may have patched ones."""
    if posix.access(folder, os.R_OK):
        for entry in list(posix.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                yield from _files_in(entry.path)
            elif entry.is_symlink() or entry.is_file():
                yield entry.path
