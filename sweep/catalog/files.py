"""The user's files that a configuration names."""

import os
from collections.abc import Iterable
from pathlib import Path

from sweep.base.errors import BadInput
from sweep.base.fingerprint import fingerprint
from sweep.catalog.data_files import data_files
from sweep.catalog.spec import TrialSpec

_DATA_KEYS = ("path", "eval_path")


def check_files(spec: TrialSpec) -> None:
    for key in _DATA_KEYS:
        data_files(spec.data, key)
    if missing := next(spec.model.missing_files(), None):
        raise BadInput(f"{missing}; check the path from {Path.cwd()}.")


def named_files(specs: Iterable[TrialSpec]) -> dict[str, str]:
    """The version of each. A worker adds the files that the user's code imports."""
    names: set[str | None] = set()
    for spec in specs:
        names.update(spec.source.possible_files())
        names.update(str(file) for key in _DATA_KEYS for file in data_files(spec.data, key))
        names.add(getattr(spec.data, "tokenizer", None))
    paths = (Path(name).expanduser().resolve() for name in sorted(filter(None, names)))
    return {str(path): fingerprint(path) for path in paths if os.path.isfile(path)}
