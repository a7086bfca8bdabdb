"""Read the user's config files, and notice those that Hydra would pass over."""

import io
import os
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweep.base.errors import BadInput
from sweep.base.text import read_text
from sweep.records.defaults import BUILT_IN


def parse_yaml(text: str, path: Path | str) -> Any:
    try:
        return OmegaConf.load(io.StringIO(text))
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply, or refers to itself.") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        reason = " ".join(str(error).replace('"<file>"', "the file").split())
        raise BadInput(f"{path} is not a valid config: {reason}") from None


def read_yaml(path: Path | str) -> dict[str, Any]:
    text, script = _without_script(read_text(path))
    data: Any = OmegaConf.to_container(parse_yaml(text, path))
    if not isinstance(data, dict):
        raise BadInput(f"{path} must hold keys and values, not a list.")
    return data | script


def _without_script(text: str) -> tuple[str, dict[str, Any]]:
    """Take the `script` part out. OmegaConf would read its words `1e-4` and `${HOME}` as more."""
    try:
        data = yaml.load(text, yaml.BaseLoader)  # every value stays text
    except (yaml.YAMLError, RecursionError):  # OmegaConf reports it
        return text, {}
    if not (isinstance(data, dict) and isinstance(data.get("script"), dict)):
        return text, {}
    rest = yaml.safe_load(text)
    words = {key: data["script"][key] for key in ("command", "values") if key in data["script"]}
    script = rest.pop("script") | words
    return yaml.safe_dump(rest, sort_keys=False), {"script": script}


def shadowed_files(config_dirs: tuple[str, ...]) -> list[str]:
    """A warning for each of the user's group files that a built-in one hides."""
    warnings = []
    for ours in sorted(BUILT_IN.glob("*/*.yaml")):
        for folder in config_dirs:
            theirs = Path(folder) / ours.relative_to(BUILT_IN)
            if theirs.exists() and not theirs.samefile(ours):
                warnings.append(
                    f"{theirs} is ignored, because a built-in option has the same name; rename it."
                )
    return warnings


def yml_hint(config_dirs: tuple[str, ...], name: str) -> str:
    """Advice if the config `name`, such as model/wide, was saved with the wrong ending."""
    for folder in config_dirs:
        path = Path(folder, f"{name}.yml")
        if os.path.isfile(path) and not path.with_suffix(".yaml").exists():
            return f"Hydra reads only .yaml files; rename {path} to {path.stem}.yaml."
    return ""
