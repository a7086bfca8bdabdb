"""The user's files that a configuration names."""

import os
from collections.abc import Iterable
from pathlib import Path

from sweep.base.errors import BadInput
from sweep.base.fingerprint import fingerprint
from sweep.catalog.spec import TrialSpec


def check_files(spec: TrialSpec) -> None:
    missing = []
    for key in ("path", "eval_path"):
        path = getattr(spec.data, key, None)
        if path is not None and not Path(path).expanduser().is_file():
            missing.append(f"data.{key}: {path} is not a file")
    missing += spec.model.missing_files()
    if missing:
        raise BadInput(f"{missing[0]}; check the path from {Path.cwd()}.")


def named_files(specs: Iterable[TrialSpec]) -> dict[str, str]:
    """The version of each. A worker adds the files that the user's code imports."""
    names: set[str | None] = set()
    for spec in specs:
        names.update((spec.script or spec.model).possible_files())
        names.update(getattr(spec.data, key, None) for key in ("path", "eval_path", "tokenizer"))
    paths = (Path(name).expanduser().resolve() for name in sorted(filter(None, names)))
    return {str(path): fingerprint(path) for path in paths if os.path.isfile(path)}
