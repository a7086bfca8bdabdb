"""Compose one configuration. Hydra picks the files; values are then set on plain dictionaries.

Hydra takes a tenth of a second for each composition, so it runs once for each choice of groups,
not once for each point of a grid.
"""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweep.base.errors import BadInput, install_hint, nearest
from sweep.base.tree import flatten, lookup
from sweep.catalog.groups import GROUPS
from sweep.catalog.spec import KEYS
from sweep.config.overrides import Setting
from sweep.config.sources import make_loader, read_yaml
from sweep.records.defaults import BUILT_IN, SCRIPT, filled_group

# Keys below these are passed on to other libraries, so they need no `+`.
_OPEN = ("model.config.", "model.args.", "model.lora.", "compile.options.", "tune.start.")
_ABSENT = object()
Config = dict[str, Any]


class Composer:
    def __init__(self, config_dirs: tuple[str, ...] = (), config_file: str | None = None) -> None:
        self.loader = make_loader(config_dirs)
        self._composed: dict[tuple[str, ...], Config] = {}
        self._options: dict[str, list[str]] = {}
        self._primary: str | None = None
        self._overlay: Config = {}
        self.script: Config = {}  # the file's own part of that name
        if config_file is not None:
            content = read_yaml(config_file)
            if isinstance(content.get("script"), dict):
                self.script = content.pop("script")
                content = {key: value for key, value in content.items() if value != SCRIPT}
            if "defaults" in content:
                self._primary = self._primary_name(Path(config_file))
            else:
                self._overlay = content

    @staticmethod
    def _primary_name(path: Path) -> str:
        if (BUILT_IN / path.name).exists():
            raise BadInput(f"{path} has a defaults list and a built-in file's name; rename it.")
        return path.stem

    def file_keys(self) -> set[str]:
        """The keys that the user's own config file sets."""
        if self._primary is None:
            return {*self._overlay, *flatten(self._overlay)}
        ours, theirs = flatten(self._hydra(None, ())), flatten(self._hydra(self._primary, ()))
        changed = {key for key in theirs if ours.get(key, _ABSENT) != theirs[key]}
        return {key.removesuffix(".preset") for key in changed}

    def options(self, group: str) -> list[str]:
        if group not in self._options:
            self._options[group] = self.loader.get_group_options(group)
        return self._options[group]

    def is_group(self, key: str) -> bool:
        return (
            key in GROUPS or key == "hydra/launcher" or bool(key not in KEYS and self.options(key))
        )

    def check_option(self, setting: Setting) -> None:
        options = self.options(setting.key)
        if setting.prefix == "~":
            raise BadInput(f"{setting} removes a group that every trial needs; choose an option.")
        if _option(setting) in options:
            return
        if setting.text.startswith("submitit"):
            raise BadInput(f"{setting}: {install_hint('hydra-submitit-launcher', 'slurm')}")
        raise BadInput(f"{setting} is not an option. {nearest(setting.text, options)}")

    def compose(self, settings: Sequence[Setting]) -> Config:
        """The config with `settings` applied in order and interpolations resolved."""
        ours = [setting for setting in settings if not setting.key.startswith("hydra")]
        chosen = {s.key: s for s in self._file_choices() + ours if self.is_group(s.key)}
        config = copy.deepcopy(self._hydra(self._primary, self._group_lines(chosen)))
        self._lay_over(config, {s.key for s in ours})
        if any(setting.key == "optimizer._target_" for setting in ours):
            _keep_common_arguments(config)
        for setting in ours:
            if setting.key not in chosen:
                self._assign(config, setting)
        return _resolve(config)

    def hydra_node(self, settings: Sequence[Setting]) -> Config:
        """Hydra's own part of the config, unresolved."""
        lines = tuple(str(setting) for setting in settings if setting.key.startswith("hydra"))
        node: Any = OmegaConf.to_container(self._load(self._primary or "config", lines).hydra)
        return dict(node)

    def _file_choices(self) -> list[Setting]:
        """A file may say `model: llama-50m`, as the command line does."""
        return [
            Setting.of(group, self._overlay[group])
            for group in GROUPS
            if isinstance(self._overlay.get(group), str | bool)
        ]

    def _group_lines(self, chosen: dict[str, Setting]) -> tuple[str, ...]:
        for setting in chosen.values():
            self.check_option(setting)
        # Quoted, or Hydra would read compile=true as a boolean and refuse it.
        return tuple(
            f"{'' if key in GROUPS else setting.prefix}{key}='{_option(setting)}'"
            for key, setting in sorted(chosen.items())
        )

    def _load(self, name: str, lines: tuple[str, ...]) -> Any:
        try:
            return self.loader.load_configuration(name, list(lines), RunMode.RUN)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            reason = str(error.__cause__ or error).split("\nConfig search path")[0]
            raise BadInput(" ".join(reason.split())) from None

    def _hydra(self, primary: str | None, lines: tuple[str, ...]) -> Config:
        cache_key = (primary or "", *lines)
        if cache_key not in self._composed:
            composed = self._load(primary or "config", lines)
            config: Any = OmegaConf.to_container(composed)
            choices = config.pop("hydra")["runtime"]["choices"]
            for group in GROUPS:
                if not isinstance(config.get(group), dict):
                    raise BadInput(f"{primary}.yaml has no {group}; add `config` to its defaults.")
                config[group] = {"preset": choices.get(group, group), **config[group]}
            self._composed[cache_key] = config
        return self._composed[cache_key]

    def _lay_over(self, config: Config, overridden: set[str]) -> None:
        """Add a plain file such as best.yaml. A group chosen on the command line replaces its."""
        for key, value in copy.deepcopy(self._overlay).items():
            if key in GROUPS and (key in overridden or not isinstance(value, dict)):
                continue
            if key in GROUPS and "preset" in value:
                config[key] = filled_group(key, value)
            else:
                saved_run = bool(self.script) or "preset" in str(self._overlay.get("model"))
                self._assign(config, Setting(key, value, "", "++" if saved_run else ""))

    def _assign(self, config: Config, setting: Setting) -> None:
        key = setting.key
        current = lookup(config, key, _ABSENT)
        may_add = setting.prefix in ("+", "++") or key.startswith((*_OPEN, "optimizer."))
        if current is _ABSENT and not may_add:
            raise BadInput(self._unknown_key(key, config))
        if isinstance(current, dict) and isinstance(setting.value, dict):
            for name, value in setting.value.items():
                self._assign(config, Setting(f"{key}.{name}", value, "", setting.prefix))
            return
        *parents, leaf = key.split(".")
        node = config
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise BadInput(f"{key} is not a setting, because {parent} has no parts.")
        if setting.prefix == "~":
            node.pop(leaf, None)
        else:
            node[leaf] = copy.deepcopy(setting.value)

    def _unknown_key(self, key: str, config: Config) -> str:
        group, _, rest = key.partition(".")
        if group in GROUPS:
            part = rest.partition(".")[0]
            owners = [
                f"{group}={path.stem}"
                for path in sorted((BUILT_IN / group).glob("*.yaml"))
                if f"\n{part}:" in path.read_text() and part not in config[group]
            ]
            if owners:
                return (
                    f"{key} is not a setting of {group}={config[group]['preset']}; "
                    f"add {' or '.join(owners)}."
                )
        known = {*config, *flatten(config)} - {f"{group}.preset" for group in GROUPS}
        same_leaf = [name for name in sorted(known) if name.endswith(f".{key}")]
        advice = f"Did you mean {' or '.join(same_leaf)}?" if same_leaf else nearest(key, known)
        return f"{key} is not a setting. {advice or '`--cfg job` lists them all.'}"


def _option(setting: Setting) -> str:
    return str(setting.value).lower() if isinstance(setting.value, bool) else setting.label


def _keep_common_arguments(config: Config) -> None:
    """A preset's other arguments belong to its own optimizer class."""
    node = config["optimizer"]
    config["optimizer"] = {key: node[key] for key in ("lr", "weight_decay") if key in node}
    config["optimizer"]["preset"] = "custom"


def _resolve(config: Config) -> Config:
    text = json.dumps(config, default=str)
    if "${" not in text and '"???"' not in text:
        return config
    try:
        resolved: Any = OmegaConf.to_container(
            OmegaConf.create(config), resolve=True, throw_on_missing=True
        )
    except OmegaConfBaseException as error:
        raise BadInput(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None
    return dict(resolved)
