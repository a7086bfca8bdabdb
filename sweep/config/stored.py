"""Stored configs, filled up with today's defaults, so that a new key blocks no old run."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sweep.catalog.groups import GROUPS
from sweep.records.defaults import filled_group, top_level_defaults
from sweep.records.folder import record_paths, without_secrets
from sweep.records.format import NewerFormat, parse_record
from sweep.records.record import Record


def filled(stored: dict[str, Any]) -> dict[str, Any]:
    """`stored` with today's default for each key that it lacks."""
    config = dict(stored)
    for key, default in top_level_defaults().items():
        if isinstance(default, dict) and isinstance(config.get(key), dict):
            config[key] = copy.deepcopy(default) | config[key]
        elif "script" not in config:  # our defaults never reach a script
            config.setdefault(key, copy.deepcopy(default))
    for group in GROUPS:
        if isinstance(config.get(group), dict) and "preset" in config[group]:
            config[group] = filled_group(group, config[group])
    return config


def read_records(folder: Path, warn: Callable[[str], None]) -> Iterator[Record]:
    """Every whole record. Each damaged one is named to `warn`."""
    for path in record_paths(folder):
        try:
            record = parse_record(path.read_text(encoding="utf-8"), str(path))
            yield without_secrets(dataclasses.replace(record, config=filled(record.config)))
        except NewerFormat:
            raise
        except (ValueError, OSError, RecursionError) as error:
            warn(
                f"{path} is damaged and left out ({error}). "
                "The run's command with the same `out` measures that trial again."
            )
