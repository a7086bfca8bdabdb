"""Today's defaults, as `conf/` has them."""

import copy
import functools
from importlib import resources
from pathlib import Path
from typing import Any

import sweep
from sweep.records.upgrade import upgraded_optimizer

BUILT_IN = Path(str(resources.files(f"{sweep.__name__}.conf")))
SCRIPT = "script"  # the value of a setting that is left to the user's own script


@functools.cache
def _read(name: str) -> dict[str, Any]:
    from omegaconf import OmegaConf  # deferred: a script's own process may lack it

    content: Any = OmegaConf.to_container(OmegaConf.load(BUILT_IN / f"{name}.yaml"))
    return dict(content)


@functools.cache
def _default_options() -> dict[str, str]:
    """Each group's option, from the `defaults` list of config.yaml."""
    choices = [choice for choice in _read("config")["defaults"] if isinstance(choice, dict)]
    return {group: option for choice in choices for group, option in choice.items()}


@functools.cache
def default_of(key: str) -> Any:
    """A top-level key's value, the name of a group's option, or the value of a group's part."""
    group, _, part = key.partition(".")
    if part:
        options = (option_of(group, path.stem) for path in sorted(BUILT_IN.glob(f"{group}/*.yaml")))
        return next(option[part] for option in options if part in option)
    return _default_options().get(key) or _read("config")[key]


def option_of(group: str, name: str) -> dict[str, Any]:
    """A built-in option, over the options that it extends."""
    own = dict(_read(f"{group}/{name}"))
    values: dict[str, Any] = {}
    for parent in own.pop("defaults", []):
        if parent != "_self_":
            values |= option_of(group, parent)
    return values | own


def top_level_defaults() -> dict[str, Any]:
    return {key: value for key, value in _read("config").items() if key != "defaults"}


def built_in_config() -> dict[str, Any]:
    """What Hydra composes when nothing is overridden."""
    config = top_level_defaults()
    for group, name in _default_options().items():
        config[group] = {"preset": name, **option_of(group, name)}
    return copy.deepcopy(config)


def filled_group(group: str, stored: dict[str, Any]) -> dict[str, Any]:
    """A stored group, with the keys that the option for its kind has gained since."""
    if group == "optimizer":  # its keys are the arguments of whichever class it names
        return upgraded_optimizer(stored)
    name = stored.get("kind")
    if not (BUILT_IN / group / f"{name}.yaml").is_file():
        name = default_of(group)
    defaults = option_of(group, str(name))
    if defaults.get("kind") != stored.get("kind"):
        return stored
    return stored | {key: copy.deepcopy(defaults[key]) for key in defaults if key not in stored}
