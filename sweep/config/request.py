"""What the user asked for: flags and overrides, and the checked trials that they describe."""

import dataclasses
import itertools
import math
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sweep.base.checking import Count, check
from sweep.base.errors import BadInput, nearest
from sweep.base.tree import lookup
from sweep.catalog.files import check_files
from sweep.catalog.script import BATCH_KEYS
from sweep.catalog.spec import KEYS, TrialSpec, parse_spec
from sweep.config.batches import BatchPlan, plan_batch
from sweep.config.compose import Composer, Config
from sweep.config.overrides import Setting, parse_override, refuse_large_grid
from sweep.config.script import ScriptRequest, check_command
from sweep.config.sources import shadowed_files
from sweep.records.defaults import SCRIPT

# These describe a whole run, so a list makes no sense for them.
RUN_KEYS = ("out", "time_budget", "devices", "repeats", "report.", "hydra")
_NOT_OF_A_TRIAL = ("out", "time_budget", "devices", "tune.")
_BATCH_KEYS = (*BATCH_KEYS, "token_budget")


@dataclass(frozen=True, kw_only=True)
class Trial:
    config: Config
    spec: TrialSpec
    varied: dict[str, str]
    command: str  # measures this configuration alone


class Request:
    def __init__(
        self,
        overrides: Sequence[str],
        *,
        multirun: bool = False,
        config_dirs: Sequence[str] = (),
        config_file: str | None = None,
        script_command: Sequence[str] = (),
    ) -> None:
        self.multirun = multirun
        self.stay_local = False  # set inside a cluster job, which must not submit others
        self.config_dirs, self.config_file = tuple(config_dirs), config_file
        self.flags = [word for folder in config_dirs for word in ("--config-dir", folder)]
        self.flags += [config_file] if config_file else []
        folders = (*config_dirs, *([str(Path(config_file).parent)] if config_file else []))
        self.overrides = tuple(overrides)
        if config_file and not Path(config_file).is_file():
            if Path(config_file).is_dir():
                raise BadInput(f"{config_file} is a folder; name a config, such as its best.yaml.")
            raise BadInput(f"{config_file} does not exist; check the path.")
        if config_file and Path(config_file).name == "best.json":
            raise BadInput(f"{config_file} holds figures; the settings are in best.yaml beside it.")
        self.composer = Composer(folders, config_file)
        self.warnings = shadowed_files(folders)
        self._file_keys = self.composer.file_keys()
        self.script_command = tuple(script_command)
        self.script: ScriptRequest | None = None
        if script_command or self.composer.script:
            self.script = ScriptRequest(script_command, self.composer.script)
            for key in sorted(self._file_keys):
                if not any(other.startswith(f"{key}.") for other in self._file_keys):
                    self.script.check_key(key)
        for key in sorted({str(key).split(".")[0] for key in self._file_keys} - KEYS):
            self._note_label(key)
        self.axes: dict[str, list[Setting]] = {}
        for line in overrides:
            self._add(parse_override(line, self.composer.loader))
        if self.script:
            self.warnings += self.script.unfilled(self.axes)

    def _add(self, values: list[Setting]) -> None:
        key = values[0].key
        if key in self.axes and [s.value for s in self.axes[key]] != [s.value for s in values]:
            self.warnings.append(f"{key} is given twice; the last one counts.")
        self.axes[key] = values
        if len(values) > 1 and key.startswith(RUN_KEYS):
            raise BadInput(f"{key} holds for the whole run; give it one value.")
        if key.startswith("hydra") and not key.startswith(("hydra/launcher", "hydra.launcher.")):
            raise BadInput(f"{key} has no effect here; of Hydra's settings only the launcher has.")
        if not (values := self._for_hydra(values)):
            return
        if self.script:
            self.script.check_key(key)
        elif key.split(".")[0] == "script":
            raise BadInput(f"{key} is for your own script; give its command after `--`.")
        if self.composer.is_group(key):
            for setting in values:
                self.composer.check_option(setting)
        elif values[0].prefix in ("+", "++") and key.split(".")[0] not in {*KEYS, "hydra"}:
            self._note_label(key)

    def _for_hydra(self, settings: Iterable[Setting]) -> list[Setting]:
        return [each for each in settings if not (self.script and self.script.withholds(each))]

    def compose(self, settings: Sequence[Setting]) -> Config:
        """Hydra's config for `settings`, before the batch is planned or a script's part is cut."""
        return self.composer.compose(self._for_hydra(settings))

    def _note_label(self, key: str) -> None:
        advice = nearest(key, KEYS)
        advice = f" {advice}" if advice.startswith("Did") else ""
        self.warnings.append(f"{key} is not a setting, so it only labels the trials.{advice}")

    @property
    def swept(self) -> list[str]:
        return [key for key, values in self.axes.items() if len(values) > 1]

    @property
    def first(self) -> list[Setting]:
        return [values[0] for values in self.axes.values()]

    def gives(self, key: str) -> bool:
        """Whether the user set `key`, or a part of it."""
        return any(
            given == key or given.startswith(f"{key}.") for given in (*self.axes, *self._file_keys)
        )

    def only_file_gives(self, key: str) -> bool:
        return self.gives(key) and not any(given.split(".")[0] == key for given in self.axes)

    def refuse_lists(self, allowed: Collection[str] = ()) -> None:
        for key in self.swept:
            if key not in allowed:
                values = ",".join(setting.text for setting in self.axes[key][:8])
                raise BadInput(
                    f"{key}={values} is a list; add -m to run each value, "
                    "or put quotes around it if it is one value."
                )

    def combinations(self) -> Iterator[tuple[Setting, ...]]:
        refuse_large_grid(math.prod(len(values) for values in self.axes.values()))
        return itertools.product(*self.axes.values())

    def grid(self) -> list[Trial]:
        combinations = self.combinations()
        # Each value once first, so that a bad one is found without composing the whole grid.
        if len(self.swept) > 1:
            for key in self.swept:
                for setting in self.axes[key][1:]:
                    self.trial([*self.first, setting])
        return [self.trial(settings, self.swept) for settings in combinations]

    def command(self, verb: str = "") -> str:
        return self._command(verb, self.multirun, self.overrides)

    def command_with(self, verb: str, settings: Sequence[Setting]) -> str:
        """The command for a new run, in which `settings` replace what was given for their keys."""
        keys = {"out", *(each.key for each in settings)}
        keys |= {f"tune.start.{key}" for key in keys}
        kept = [
            str(each) for key, (each, *more) in self.axes.items() if key not in keys and not more
        ]
        lists = [
            line for line in self.overrides if line.partition("=")[0].lstrip("+") in self.swept
        ]
        lists = [line for line in lists if line.partition("=")[0] not in keys]
        return self._command(verb, self.multirun, [*kept, *lists, *map(str, settings)])

    def _command(self, verb: str, multirun: bool, overrides: Sequence[str]) -> str:
        words = ["python", "-m", "sweep"]
        if verb:
            words.append(verb)
        if multirun:
            words.append("-m")
        script = ["--", *self.script_command] if self.script_command else []
        return shlex.join([*words, *self.flags, *overrides, *script])

    def config(self, settings: Sequence[Setting]) -> Config:
        """The resolved config. Of two settings for one key, the later counts."""
        by_key = {setting.key: setting for setting in settings}
        config = self.compose(list(by_key.values()))
        _name_compile(config, by_key)
        if self.script:
            return self._script_config(self.script, config, by_key)
        self._plan_batch(config, by_key)
        return config

    def _script_config(
        self, script: ScriptRequest, composed: Config, by_key: dict[str, Setting]
    ) -> Config:
        ours = {setting.key: setting for setting in self._for_hydra(by_key.values())}
        withheld = by_key.keys() - ours.keys()
        given = {*ours, *(key for key in self._file_keys if key.split(".")[0] not in withheld)}
        config = script.config(composed, by_key, given - withheld)
        # One of the three says nothing about the others, which then stay the script's own.
        known = [key for key in BATCH_KEYS if config[key] not in (SCRIPT, None)]
        if len(known) > 1 or (known == ["batch_size"] and "accumulation" in script.placeholders):
            batch = {key: config[key] if key in known else None for key in BATCH_KEYS}
            batch["parallel"] = {"world_size": lookup(config, "parallel.world_size", 1)}
            self._plan_batch(batch, ours)
            config |= {key: batch[key] for key in BATCH_KEYS}
        else:
            config |= {key: SCRIPT for key in BATCH_KEYS if key not in known}
        script.check_batch(config)
        return config

    def trial(
        self, settings: Sequence[Setting], varied: Sequence[str] = (), verb: str = ""
    ) -> Trial:
        by_key = {setting.key: setting for setting in settings}
        config = self.config(settings)
        spec = parse_spec(config)
        check_files(spec)
        if spec.script:
            check_command(spec.script.words(config))
        words = [str(s) for key, s in by_key.items() if not key.startswith(_NOT_OF_A_TRIAL)]
        return Trial(
            config=config,
            spec=spec,
            varied={key: by_key[key].label for key in varied if key in by_key},
            command=self._command(verb, False, words),
        )

    def _plan_batch(self, config: Config, given: dict[str, Setting]) -> None:
        if config.get("token_budget") == "auto" or isinstance(
            config.get("global_batch_size"), list
        ):
            raise BadInput(
                "token_budget=auto and a range for global_batch_size are for `tune`; "
                "give one number."
            )
        size, accumulation, total, budget = (
            check(Count | None, config.get(key), key) for key in _BATCH_KEYS
        )
        # A file's values yield to the command line: a new batch size keeps the file's global batch.
        if given.keys() & {*_BATCH_KEYS, "parallel", "parallel.world_size"}:
            if "accumulation" in given and "global_batch_size" not in given:
                total = None
            elif "accumulation" not in given and total is not None:
                accumulation = None
            if "batch_size" in given and "token_budget" not in given:
                budget = None
        plan = plan_batch(
            BatchPlan(batch_size=size, accumulation=accumulation, global_batch_size=total),
            token_budget=budget,
            world_size=check(Count, config["parallel"].get("world_size"), "parallel.world_size"),
            size_is_given="batch_size" in given
            or ("batch_size" in self._file_keys and not given.keys() & set(_BATCH_KEYS)),
        )
        config.update(dataclasses.asdict(plan), token_budget=budget)


def read_spec(config_file: str) -> TrialSpec:
    """A saved config, whose model and data files need not be on this machine."""
    request = Request([], config_file=config_file)
    if request.script:
        raise BadInput(f"{config_file} is a script's; run it with `sweep train {config_file}`.")
    return parse_spec(request.config([]))


def _name_compile(config: Config, given: dict[str, Setting]) -> None:
    """Keep the `compile` column true to what runs, whichever keys turned it on or off."""
    node = config["compile"]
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
    if node["preset"] == "false" or given.keys() & {"compile.scope", "compile.mode"}:
        parts = ["blocks"] if scope == "blocks" else []
        if node["mode"] != "default":
            parts.append(str(mode))
        node["preset"] = "-".join(parts) or "true"
