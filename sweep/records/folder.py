"""A run folder on disk. Reading one parses JSON and executes nothing."""

import dataclasses
import itertools
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from sweep.base.errors import BadInput
from sweep.base.files import write_atomically, writing
from sweep.base.secrets import masked, masked_text, secrets_in
from sweep.records.format import (
    FORMAT_VERSION,
    NewerFormat,
    dump_record,
    to_json,
    without_version,
)
from sweep.records.record import Record
from sweep.records.upgrade import upgraded


def new_folder(kind: str) -> Path:
    stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{kind}"
    with writing(Path("outputs")):
        for number in itertools.count(1):
            folder = Path("outputs", stamp if number == 1 else f"{stamp}-{number}")
            try:
                folder.mkdir(parents=True)
            except FileExistsError:
                if not folder.is_dir():
                    raise
            else:
                return folder
    raise AssertionError


def attempt_path(folder: Path, trial: int, attempt: int, suffix: str) -> Path:
    return folder / "trials" / f"{trial:04d}-{attempt}{suffix}"


def save_record(folder: Path, record: Record) -> None:
    path = attempt_path(folder, record.trial, record.attempt, ".json")
    write_atomically(path, dump_record(record))


def without_secrets(record: Record) -> Record:
    """For a new record, and for one of a release that did not mask them."""
    known = secrets_in(record.config)

    def text(value: str) -> str:
        return masked_text(value, known)

    note = record.study
    if note:
        fallback = note.fallback and dataclasses.replace(
            note.fallback, command=text(note.fallback.command)
        )
        note = dataclasses.replace(note, real_command=text(note.real_command), fallback=fallback)
    return dataclasses.replace(
        record,
        config=masked(record.config),
        varied=masked(record.varied),
        command=text(record.command),
        message=text(record.message),
        traceback=text(record.traceback),
        warnings={name: text(warning) for name, warning in record.warnings.items()},
        study=note,
    )


def record_paths(folder: Path) -> list[Path]:
    """By trial and attempt."""
    paths = (folder / "trials").glob("[0-9]*-*[0-9].json")
    return sorted(paths, key=lambda path: [(len(part), part) for part in path.stem.split("-")])


def runs_inside(folder: Path) -> list[Path]:
    """The studies that `tune -m` put in `folder`, as far as they have records."""
    return sorted(path.parent for path in folder.glob("*/trials") if record_paths(path.parent))


def save_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    text = to_json({"format_version": FORMAT_VERSION, **masked(manifest)}, indent=1)
    write_atomically(folder / "run.json", text + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    """What the run was asked to do, and on which machine. Empty if there is no run.json."""
    path = folder / "run.json"
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        return masked(upgraded(without_version(stored, str(path)), stored["format_version"]))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except NewerFormat:
        raise
    except (ValueError, OSError) as error:
        raise BadInput(
            f"{path} is damaged ({error}). Delete it to report on the trials, "
            "and use a new `out` to measure more."
        ) from None


def existing_folders(names: list[str]) -> list[Path]:
    for name in names:
        if not Path(name).is_dir():
            raise BadInput(f"{name} is not a folder; name a run folder, such as one in outputs/.")
    return [Path(name) for name in names]
