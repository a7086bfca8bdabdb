"""Compose one configuration. Hydra picks the files; values are then set on plain dictionaries.

Hydra takes a tenth of a second for each composition, so it runs once for each choice of groups,
not once for each point of a grid.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from sweep.base.errors import BadInput, install_hint, nearest
from sweep.base.tree import flatten, is_under, lookup, without
from sweep.catalog.groups import GROUPS
from sweep.config import hydra_keys, presets
from sweep.config.loader import composed_files, make_loader
from sweep.config.overrides import Setting
from sweep.config.sources import read_yaml, yml_hint
from sweep.config.spec import KEYS
from sweep.records.defaults import BUILT_IN, SCRIPT, filled_group, option_of

# Keys below these are passed on to other libraries, so they need no `+`.
_OPEN = ("model.config.", "model.args.", "model.lora.", "compile.options.", "tune.start.")
_ABSENT = object()
Config = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class _Composed:
    """What Hydra makes of one choice of groups."""

    config: Config
    hydra: Config  # Hydra's own part, unresolved
    files: list[str]
    file_keys: set[str]  # those that the user's files set, groups among them


class Composer:
    def __init__(self, config_dirs: tuple[str, ...] = (), config_file: str | None = None) -> None:
        self.loader, self._folders = make_loader(config_dirs), config_dirs
        self._composed: dict[tuple[str, ...], _Composed] = {}
        self._options: dict[str, list[str]] = {}
        self._primary = "config"
        self._overlay: Config = {}
        self._own_hydra: Config = {}  # the overlay's part of that name
        self.script: Config = {}  # the file's own part of that name
        self.promise: Config = {}  # likewise; a study's figures for these settings
        if config_file is not None:
            content = read_yaml(config_file)
            if lookup(content, "promise.samples_per_second") is not None:
                self.promise = content.pop("promise")
            if isinstance(content.get("script"), dict):
                self.script = content.pop("script")
                content = {key: value for key, value in content.items() if value != SCRIPT}
            if "defaults" in content:
                self._primary = self._primary_name(Path(config_file))
            else:
                if isinstance(content.get("hydra"), dict):
                    self._own_hydra = content.pop("hydra")
                self._overlay = content

    def _primary_name(self, path: Path) -> str:
        if (BUILT_IN / path.name).exists():
            raise BadInput(f"{path} has a defaults list and a built-in file's name; rename it.")
        if path.suffix == ".yml":
            raise BadInput(f"Hydra reads only .yaml files; rename {path} to {path.stem}.yaml.")
        return path.stem

    def file_keys(self, settings: Sequence[Setting]) -> set[str]:
        """The keys that the user's own files set, with the groups that `settings` choose."""
        own = {*self._overlay, *flatten(self._overlay), *flatten(self._own_hydra, "hydra.")}
        return own | self._for(settings).file_keys

    def files(self, settings: Sequence[Setting]) -> list[str]:
        return self._for(settings).files

    def options(self, group: str) -> list[str]:
        if group not in self._options:
            self._options[group] = self.loader.get_group_options(group, config_name=self._primary)
        return self._options[group]

    def is_group(self, key: str) -> bool:
        return (
            key in GROUPS or key == "hydra/launcher" or bool(key not in KEYS and self.options(key))
        )

    def check_option(self, setting: Setting) -> None:
        """Pass over a setting whose key is no group."""
        hint = yml_hint(self._folders, f"{setting.key}/{_option(setting)}")
        if hint and _option(setting) not in self.options(setting.key):
            raise BadInput(f"{setting} is not an option. {hint}")
        if not self.is_group(setting.key):
            return
        options = self.options(setting.key)
        if setting.prefix == "~":
            raise BadInput(f"{setting} removes a group that every trial needs; choose an option.")
        if _option(setting) in options:
            return
        if setting.text.startswith("submitit"):
            raise BadInput(f"{setting}: {install_hint('hydra-submitit-launcher', 'slurm')}")
        raise BadInput(f"{setting} is not an option. {nearest(setting.text, options)}")

    def compose(self, settings: Sequence[Setting], *, multirun: bool = False) -> Config:
        """The config with `settings` applied in order and interpolations resolved."""
        ours = [setting for setting in settings if not is_under(setting.key, "hydra")]
        given, composed = {setting.key for setting in ours}, self._for(settings)
        config, hydra = copy.deepcopy(composed.config), self.hydra_node(settings)
        self._lay_over(config, given)
        if "optimizer._target_" in given:
            presets.keep_common_arguments(config)
        for setting in ours:
            if not self.is_group(setting.key):
                self._assign(config, setting)
        file_keys = self.file_keys(settings)
        for kind in ("sweep", "run") if multirun else ("run", "sweep"):
            if f"hydra.{kind}.dir" in file_keys and config.get("out") is None:
                config["out"] = hydra[kind]["dir"]
        config = hydra_keys.resolved(config, hydra)
        presets.take_target(config["model"])
        presets.name_compile(config["compile"], given, file_keys)
        return config

    def hydra_node(self, settings: Sequence[Setting]) -> Config:
        """Hydra's own part of the config, unresolved."""
        node = self._for(settings).hydra
        lines = [str(each) for each in settings if not is_under(each.key, "hydra")]
        job = node["job"] | {"override_dirname": ",".join(sorted(lines))}
        return node | {"job": job, "overrides": node["overrides"] | {"task": lines}}

    def _for(self, settings: Sequence[Setting]) -> _Composed:
        # A file may say `model: llama-50m`, as the command line does.
        named = [Setting.of(g, self._overlay[g]) for g in GROUPS if _is_name(self._overlay.get(g))]
        chosen = {each.key: each for each in (*named, *settings) if self.is_group(each.key)}
        # Quoted, or Hydra would read compile=true as a boolean and refuse it.
        lines = tuple(
            f"{'' if key in GROUPS else setting.prefix}{key}='{_option(setting)}'"
            for key, setting in sorted(chosen.items())
        )
        own = [s for s in settings if is_under(s.key, "hydra") and s.key not in chosen]
        lines += tuple(map(str, own))
        if lines not in self._composed:
            for setting in chosen.values():
                self.check_option(setting)
            self._composed[lines] = self._with_hydra(lines, chosen, {each.key for each in own})
        return self._composed[lines]

    def _with_hydra(
        self, lines: tuple[str, ...], chosen: dict[str, Setting], overridden: set[str]
    ) -> _Composed:
        try:
            loaded = self.loader.load_configuration(self._primary, list(lines), RunMode.RUN)
            unspoken = without(self._own_hydra, {key.removeprefix("hydra.") for key in overridden})
            with open_dict(loaded.hydra):
                loaded.hydra.merge_with(unspoken)
            files = composed_files(self.loader, self._primary, lines)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise BadInput(self._explain(error)) from None
        config: Any = OmegaConf.to_container(loaded, enum_to_str=True)
        hydra, keys = config.pop("hydra"), _keys_of(files)
        for group in GROUPS:
            preset = hydra["runtime"]["choices"].get(group, group)
            if _is_name(node := config.get(group)):  # a file names an option, in place of the group
                setting = chosen.get(group) or Setting.of(group, node)
                self.check_option(setting)
                preset = _option(setting)
                config[group] = self._option_alone(group, preset)
            elif not isinstance(node, dict):
                raise BadInput(
                    f"{self._primary}.yaml has no {group}; add `config` to its defaults."
                )
            config[group] = {"preset": preset, **config[group]}
            self._settle_group(config, group, keys, is_chosen=group in chosen)
        names = [name for name, _, _ in files if not name.startswith("hydra/")]
        return _Composed(config=config, hydra=hydra, files=names, file_keys=keys)

    def _option_alone(self, group: str, name: str) -> Config:
        loaded = self.loader.load_configuration("config", [f"{group}='{name}'"], RunMode.RUN)
        content: Any = OmegaConf.to_container(loaded[group])
        return dict(content)

    def _settle_group(self, config: Config, group: str, keys: set[str], is_chosen: bool) -> None:
        """A file may have changed what makes an option that option. The command line beats it."""
        node = config[group]
        defining = [key for key in presets.DEFINING.get(group, ()) if f"{group}.{key}" in keys]
        if not (defining and (BUILT_IN / group / f"{node['preset']}.yaml").is_file()):
            return
        own = option_of(group, node["preset"])
        if all(node[key] == own.get(key) for key in defining):
            return
        if is_chosen and group == "optimizer":  # the file's arguments are for its own class
            common = {key: node[key] for key in ("preset", "lr", "weight_decay") if key in node}
            config[group] = own | common
        elif is_chosen:
            node.update({key: own.get(key) for key in defining})
        elif group == "optimizer":
            presets.keep_common_arguments(config, keys)

    def _explain(self, error: Exception) -> str:
        reason = " ".join(str(error.__cause__ or error).split("\nConfig search path")[0].split())
        missing = getattr(error, "missing_cfg_file", None) or ""
        if missing.startswith("hydra/sweeper/"):
            return f"{missing} is not needed: `sweep tune` searches hydra.sweeper.params itself."
        if missing.startswith("hydra/launcher/submitit"):
            return f"{missing}: {install_hint('hydra-submitit-launcher', 'slurm')}"
        return f"{reason} {yml_hint(self._folders, missing)}".strip()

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
        may_add |= key == "model._target_" or (
            is_under(key, "model") and "_target_" in config["model"]
        )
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


def _is_name(value: Any) -> bool:
    return isinstance(value, str | bool)


def _keys_of(files: list[tuple[str, str, Config | None]]) -> set[str]:
    keys: set[str] = set()
    for _, package, content in files:
        values = dict(content or {})
        for choice in values.pop("defaults", []):
            if isinstance(choice, dict):  # such as `override /compile: blocks`
                groups = (name.split()[-1].lstrip("/") for name in choice)
                keys.update(name for name in groups if name in GROUPS or name.startswith("hydra/"))
        keys.update(flatten(values, f"{package}." if package else ""))
    return keys
