"""What Hydra's own settings mean here, and interpolations that refer to them."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweep.base.checking import spell
from sweep.base.errors import BadInput
from sweep.base.tree import flatten, is_under

Node = dict[str, Any]
_ON_THE_COMMAND_LINE = (
    "hydra/launcher",
    "hydra.launcher",
    "hydra.mode",
    "hydra.output_subdir",
    "hydra.job.name",
)
_IN_A_FILE = (
    *_ON_THE_COMMAND_LINE,
    *("hydra.sweeper.params", "hydra.run.dir", "hydra.sweep.dir", "hydra.searchpath"),
)
# Slurm's files go into the run folder, and a run resumes by its own command.
_NOT_OF_OUR_LAUNCHER = ("hydra.launcher.submitit_folder", "hydra.launcher.max_num_timeout")


def refuse_without_effect(key: str) -> None:
    if not is_under(key, *_ON_THE_COMMAND_LINE):
        raise BadInput(
            f"{key} has no effect here. Of Hydra's settings, these have: the launcher, "
            "hydra.mode, hydra.run.dir, hydra.sweep.dir and hydra.output_subdir."
        )


def without_effect(file_keys: Iterable[str]) -> list[str]:
    keys = (key for key in file_keys if is_under(key, "hydra") and key != "hydra")
    return sorted(
        key for key in keys if key in _NOT_OF_OUR_LAUNCHER or not is_under(key, *_IN_A_FILE)
    )


def asks_for_multirun(node: Node) -> bool:
    return str(node["mode"]).upper().endswith("MULTIRUN")


def sweeper_overrides(node: Node) -> list[str]:
    params = flatten(node["sweeper"].get("params") or {})
    return [f"{key}={spell(value)}" for key, value in params.items()]


def resolved(config: Node, hydra: Node, also: Node | None = None) -> Node:
    """`config` without interpolations. `also` is what they may refer to beside itself and Hydra."""
    text = json.dumps(config, default=str)
    if "${" not in text and '"???"' not in text:
        return config
    whole = {**(also or {}), **config, "hydra": hydra}
    if "runtime.output_dir" in text and whole.get("out") is None:
        raise BadInput("${hydra:runtime.output_dir} needs the run folder's name; give `out`.")
    whole["hydra"] = hydra | {"runtime": hydra["runtime"] | {"output_dir": "${out}"}}
    if isinstance(whole.get("out"), str) and "${" not in whole["out"]:
        whole["hydra"]["runtime"]["output_dir"] = os.path.abspath(whole["out"])
    try:
        # Hydra's own resolver would look at the global config, which may be another app's.
        root = OmegaConf.create(_with_plain_references(whole))
        return {key: _value(root, key) for key in config}
    except OmegaConfBaseException as error:
        raise BadInput(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise BadInput("Cannot resolve the config: a value refers to what holds it.") from None


def _value(root: Any, key: str) -> Any:
    value = root[key]
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    return value


def _with_plain_references(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_plain_references(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_plain_references(item) for item in value]
    return re.sub(r"\$\{hydra:\s*", "${hydra.", value) if isinstance(value, str) else value
