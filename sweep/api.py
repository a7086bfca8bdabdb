"""Run sweeps and studies from Python. The calling process never imports torch."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sweep.analysis.answer import best_figures
from sweep.analysis.load import load_runs
from sweep.analysis.table import results_frame
from sweep.base.errors import BadInput, refuse_other_systems
from sweep.commands.grid import run_grid
from sweep.commands.tune import run_studies
from sweep.config.request import Request
from sweep.launch.progress import Progress

Folder = str | os.PathLike[str]
Command = Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
        folder: The run folder.
        table: One row for each attempt, as in results.csv.
        best: What best.json holds. None for a sweep, and for a study without a winner.
    """

    folder: Path
    table: pd.DataFrame
    best: dict[str, Any] | None

    @property
    def report(self) -> Path:
        return self.folder / "report.html"


def run(
    *overrides: str,
    command: Command | None = None,
    config_dir: Folder | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Measure one configuration or a grid: `run("model=llama-50m", batch_size=[8, 16])`.

    Overrides are written as on the command line. A list for a keyword is swept.
    `command` is your own training script, as in `["python", "train.py"]`.
    """
    progress = Progress(quiet)
    request = _request(overrides, settings, command, config_dir, progress, multirun=True)
    return _result(run_grid(request, progress))


def tune(
    *overrides: str,
    command: Command | None = None,
    config_dir: Folder | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Find the fastest settings that fit: `tune(memory_cap="16GiB", global_batch_size=512)`.

    A list for a keyword is searched. Two values for `global_batch_size` are a range.
    `command` is your own training script, as in `["python", "train.py"]`.
    """
    if isinstance(settings.get("global_batch_size"), list):
        settings["global_batch_size"] = tuple(settings["global_batch_size"])
    progress = Progress(quiet)
    request = _request(overrides, settings, command, config_dir, progress, multirun=False)
    return _result(run_studies(request, progress))


def load(*folders: Folder) -> pd.DataFrame:
    """The attempts of one or more run folders. The column `run` tells them apart."""
    if not folders:
        raise BadInput("load needs a run folder, such as one in outputs/.")
    runs = load_runs([Path(folder).expanduser() for folder in folders])
    for message in (message for each in runs for message in each.damage):
        warnings.warn(message, stacklevel=2)
    frames = [results_frame(each).assign(run=each.name) for each in runs]
    return pd.concat(frames, ignore_index=True)


def _request(
    overrides: Sequence[str],
    settings: Mapping[str, Any],
    command: Command | None,
    config_dir: Folder | None,
    progress: Progress,
    *,
    multirun: bool,
) -> Request:
    refuse_other_systems()
    if other := [each for each in overrides if not isinstance(each, str)]:
        raise BadInput(f"{other[0]!r} is not an override; give each as a string of its own.")
    lines = list(overrides)
    for key, value in settings.items():
        lines.append(f"{key}={_spelt(value, sweeps=True)}")
    folders = [os.fspath(config_dir)] if config_dir else []
    if command is not None and (isinstance(command, str | os.PathLike) or not command):
        raise BadInput('command must be a list of words, such as ["python", "train.py"].')
    words = [str(word) for word in command or ()]
    request = Request(
        lines, multirun=multirun, config_dirs=folders, script_command=words, searches=not multirun
    )
    for warning in request.warnings:
        progress.warn(warning)
    return request


def _spelt(value: Any, *, sweeps: bool = False) -> str:
    """A Python value in Hydra's override grammar.

    With `sweeps`, a list or a range becomes several values to sweep. A tuple stays one value.
    """
    from hydra.core.override_parser.types import Quote, QuotedString

    if hasattr(value, "tolist"):  # NumPy's arrays and numbers, as a DataFrame gives them
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        items = ",".join(map(_spelt, value))
        return items if sweeps and not isinstance(value, tuple) else f"[{items}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spelt(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str | os.PathLike):
        text = str(value)
        plain = text.replace("-", "").replace("_", "").isalnum() and text.isascii()
        return text if plain else QuotedString(text, Quote.single).with_quotes()
    return "null" if value is None else str(value).lower()


def _result(folder: Path) -> Result:
    (loaded,) = load_runs([folder])
    return Result(folder, results_frame(loaded), best_figures(loaded))
