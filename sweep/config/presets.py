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


def name_presets(config: Config, given: Collection[str], in_files: Collection[str]) -> None:
    """`given` are the keys of the command line."""
    changed = {*given, *(key for key in in_files if key.partition(".")[0] not in given)}
    _name_compile(config["compile"], "compile" in given, changed)
    for group in ("precision", "parallel", "scheduler"):
        node, keys = config[group], DEFINING[group]
        options = {
            p.stem: option_of(group, p.stem) for p in sorted(BUILT_IN.glob(f"{group}/*.yaml"))
        }
        own = options.get(node["preset"]) or node
        differing = {key for key in keys if node.get(key) != own.get(key)}
        # Under `auto`, a record names the type that ran.
        if differing and (node["preset"], differing) != ("auto", {"compute"}):
            alike = (n for n, o in options.items() if all(node.get(k) == o.get(k) for k in keys))
            node["preset"] = next(alike, "custom")


def _name_compile(node: Config, is_chosen: bool, changed: Collection[str]) -> None:
    scope, mode = node.get("scope"), node.get("mode")
    if scope is None and mode is None:
        node["preset"] = "false"
        return
    if node["preset"] == "false" and is_chosen:
        raise BadInput(
            "compile=false contradicts compile.scope and compile.mode; sweep presets "
            "instead, as in compile=false,blocks,reduce-overhead."
        )
    node.update(scope=scope or "model", mode=mode or "default")
    is_changed = "compile.scope" in changed or "compile.mode" in changed
    is_built_in = (BUILT_IN / f"compile/{node['preset']}.yaml").is_file()
    if node["preset"] == "false" or (
        is_changed and is_built_in and "compile.preset" not in changed
    ):
        parts = ["blocks"] if scope == "blocks" else []
        if node["mode"] != "default":
            parts.append(str(mode))
        node["preset"] = "-".join(parts) or "true"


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
