"""Records and other versioned files as JSON."""

import dataclasses
import json
import math
from typing import Any

from sweep.base.checking import build
from sweep.base.errors import BadInput
from sweep.records.record import Record
from sweep.records.upgrade import upgraded_record

FORMAT_VERSION = 3  # a field that an earlier version lacks has a default


def to_json(data: Any, indent: int | None = None) -> str:
    """Strict JSON: dataclasses become objects, and what is not finite becomes null."""
    return json.dumps(_plain(data), indent=indent, allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _plain(vars(value)) if dataclasses.is_dataclass(value) else value


class NewerFormat(BadInput):
    """A file that a later version of stepsweep wrote."""


def without_version(data: Any, name: str) -> dict[str, Any]:
    """The content of a versioned file, if this release can read it."""
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise BadInput("it has no format_version")
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{name} has format version {version}, and this stepsweep reads up to version "
            f"{FORMAT_VERSION}; upgrade stepsweep."
        )
    return {key: value for key, value in data.items() if key != "format_version"}


def dump_record(record: Record) -> str:
    return to_json({"format_version": FORMAT_VERSION, **vars(record)}, indent=1) + "\n"


def parse_record(text: str, name: str = "The record") -> Record:
    return build(Record, upgraded_record(without_version(json.loads(text), name)))
