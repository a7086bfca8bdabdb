"""The user's files that a configuration names."""

from collections.abc import Iterable
from pathlib import Path

from sweep.base.fingerprint import fingerprint
from sweep.catalog.spec import TrialSpec


def named_files(specs: Iterable[TrialSpec]) -> dict[str, str]:
    """The files that the settings name. A worker adds those that the user's code imports."""
    names = set()
    for spec in specs:
        model = getattr(spec.model, "name", None)
        names |= {model, model and f"{model}/config.json"}
        names.add(getattr(spec.model, "factory", "").rpartition(":")[0])
        names |= {getattr(spec.data, key, None) for key in ("path", "eval_path", "tokenizer")}
    paths = (Path(name).expanduser().resolve() for name in sorted(filter(None, names)))
    return {str(path): fingerprint(path) for path in paths if path.is_file()}
