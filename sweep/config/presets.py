"""Keep each group's name true to what runs, whichever file or override changed its values."""

from collections.abc import Collection
from typing import Any

from sweep.base.errors import BadInput
from sweep.records.defaults import BUILT_IN, option_of

Config = dict[str, Any]
# The keys that make an option what it is. Others, such as optimizer.lr, only adjust it.
DEFINING = {
    "compile": ("scope", "mode"),
    "precision": ("compute", "weights", "fp8_width"),
    "optimizer": ("_target_",),
    "parallel": ("kind",),
    "scheduler": ("kind",),
}


def name_compile(node: Config, given: Collection[str], in_files: Collection[str]) -> None:
    """`given` are the keys of the command line."""
    scope, mode = node.get("scope"), node.get("mode")
    if scope is None and mode is None:
        node["preset"] = "false"
        return
    if node["preset"] == "false" and "compile" in given:
        raise BadInput(
            "compile=false contradicts compile.scope and compile.mode; sweep presets "
            "instead, as in compile=false,blocks,reduce-overhead."
        )
    node.update(scope=scope or "model", mode=mode or "default")
    parts = {"compile.scope", "compile.mode"}
    # A saved config and an option of the user's own have their names already.
    is_built_in = (BUILT_IN / f"compile/{node['preset']}.yaml").is_file()
    is_named = "compile" in given or "compile.preset" in in_files or not is_built_in
    if node["preset"] == "false" or parts & {*given} or (parts & {*in_files} and not is_named):
        words = ["blocks"] if scope == "blocks" else []
        if node["mode"] != "default":
            words.append(str(mode))
        node["preset"] = "-".join(words) or "true"


def keep_common_arguments(config: Config, kept: Collection[str] = ()) -> None:
    """A preset's other arguments belong to its own optimizer class."""
    names = {"lr", "weight_decay", *(key.removeprefix("optimizer.") for key in kept)}
    config["optimizer"] = {key: value for key, value in config["optimizer"].items() if key in names}
    config["optimizer"]["preset"] = "custom"


def take_target(model: Config) -> None:
    """Turn Hydra's way to name a factory, with its arguments beside it, into ours."""
    if "_target_" not in model:
        return
    if model.get("kind", "custom") != "custom":
        raise BadInput("model._target_ names your own workload; add model=custom.")
    if model.get("factory"):
        raise BadInput("model._target_ and model.factory both name the workload; give one of them.")
    ours = option_of("model", "custom") | {"preset": "custom"}
    arguments = {key: model.pop(key) for key in list(model) if key not in ours}
    model.update(ours | model, factory=arguments.pop("_target_"))
    model["args"] = model["args"] | arguments
