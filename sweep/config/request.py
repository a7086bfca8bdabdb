"""What the user asked for: flags and overrides, and the checked trials that they describe."""

import copy
import dataclasses
import itertools
import math
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sweep.base.checking import Count, check
from sweep.base.errors import BadInput, nearest
from sweep.base.host import own_command
from sweep.base.secrets import MASK
from sweep.base.tree import flatten, is_under, lookup
from sweep.catalog.files import check_files
from sweep.catalog.script import BATCH_KEYS, Checked
from sweep.catalog.spec import TrialSpec
from sweep.config import hydra_keys
from sweep.config.batches import BatchPlan, plan_batch
from sweep.config.compose import Composer, Config
from sweep.config.overrides import Setting, parse_override, refuse_large_grid
from sweep.config.script import ScriptRequest, check_command
from sweep.config.sources import shadowed_files
from sweep.config.spec import KEYS, parse_spec
from sweep.records.defaults import SCRIPT

# These describe a whole run, so a list makes no sense for them.
RUN_KEYS = (
    *("out", "time_budget", "devices", "repeats", "report", "hydra"),
    *("tune.storage", "script.allow", "script.restart"),
)
_NOT_OF_A_TRIAL = ("out", "time_budget", "devices", "tune", "hydra.mode")
# These say how a study measures, so each value needs a study of its own. So do `model` and `data`.
_NOT_COMPARABLE = ("device", "memory_cap", "memory_margin", "measure", "tune", "train", "timeout")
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
        searches: bool = False,
    ) -> None:
        self.multirun, self._searches = multirun, searches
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
        self.script_command = tuple(script_command)
        self.script: ScriptRequest | None = None
        if script_command or self.composer.script:
            self.script = ScriptRequest(script_command, self.composer.script)
        self.axes: dict[str, list[Setting]] = {}
        for line in overrides:
            self._add(parse_override(line, self.composer.loader))
        self._follow_hydra(searches)
        self._check_files()
        if self.script:
            self.warnings += self.script.unfilled(self.axes)

    def _follow_hydra(self, searches: bool) -> None:
        """As in Hydra, the command line beats the sweeper's parameters."""
        node = self.hydra_node()
        self.multirun |= hydra_keys.asks_for_multirun(node)
        lines = hydra_keys.sweeper_overrides(node)
        if lines and not (self.multirun or searches):
            self.warnings.append("hydra.sweeper.params has no effect without -m or `tune`.")
            return
        for line in lines:
            values = parse_override(line, self.composer.loader)
            if values[0].key not in self.axes:
                self._add(values)

    def _check_files(self) -> None:
        for key in hydra_keys.without_effect(keys := self.file_keys()):
            self.warnings.append(f"{key} in your config has no effect here.")
        keys = {key for key in keys if not is_under(key, "hydra")}
        if self.script:
            for key in sorted(keys):
                if not any(other.startswith(f"{key}.") for other in keys):
                    self.script.check_key(key)
        self.compose(self.first)  # a plain file's unknown key is an error, and no label
        for key in sorted({str(key).split(".")[0] for key in keys} - KEYS):
            self._note_label(key)

    def file_keys(self, settings: Sequence[Setting] | None = None) -> set[str]:
        """What the user's files set under `settings`, or else under any value of any list."""
        if settings is not None:
            return self.composer.file_keys(self._for_hydra(settings))
        groups = (values for key, values in self.axes.items() if self.composer.is_group(key))
        choices = [self.first, *([*self.first, each] for values in groups for each in values[1:])]
        return set().union(*map(self.file_keys, choices))

    def narrowed(self, settings: Sequence[Setting]) -> "Request":
        """This request with one value of each list, for one of the studies of `tune -m`."""
        one = copy.copy(self)
        one.axes = {setting.key: [setting] for setting in settings}
        return one

    def hydra_node(self) -> Config:
        return self.composer.hydra_node(self._for_hydra(self.first))

    def launcher(self) -> Config:
        """Hydra's `hydra.launcher`, in which only Hydra's own defaults stay unresolved."""
        hydra, prefix = self.hydra_node(), "hydra.launcher."
        node, unused = dict(hydra["launcher"]), hydra_keys.without_effect(self.file_keys())
        for key in [key for key in unused if key.startswith(prefix) and key not in self.axes]:
            del node[key.removeprefix(prefix)]
        given = {
            key.split(".")[2] for key in (*self.axes, *self.file_keys()) if key.startswith(prefix)
        }
        own = {"launcher": {key: node[key] for key in given if key in node}}
        return node | hydra_keys.resolved(own, hydra, self.compose(self.first))["launcher"]

    def _add(self, values: list[Setting]) -> None:
        key = values[0].key
        if key in self.axes and [s.value for s in self.axes[key]] != [s.value for s in values]:
            self.warnings.append(f"{key} is given twice; the last one counts.")
        self.axes[key] = values
        if len(values) > 1 and is_under(key, *RUN_KEYS):
            raise BadInput(f"{key} holds for the whole run; give it one value.")
        if is_under(key, "hydra"):
            hydra_keys.refuse_without_effect(key)
        if not (values := self._for_hydra(values)):
            return
        if self.script:
            self.script.check_key(key)
        elif key.split(".")[0] == "script":
            raise BadInput(f"{key} is for your own script; give its command after `--`.")
        for setting in values:
            self.composer.check_option(setting)
        is_added = values[0].prefix in ("+", "++") and not self.composer.is_group(key)
        if is_added and not is_under(key, *KEYS, "hydra"):
            self._note_label(key)

    def _for_hydra(self, settings: Iterable[Setting]) -> list[Setting]:
        return [each for each in settings if not (self.script and self.script.withholds(each))]

    def compose(self, settings: Sequence[Setting]) -> Config:
        """Hydra's config for `settings`, before the batch is planned or a script's part is cut."""
        return self.composer.compose(self._for_hydra(settings), multirun=self.multirun)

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
        return any(is_under(given, key) for given in (*self.axes, *self.file_keys()))

    def only_file_gives(self, key: str) -> bool:
        return self.gives(key) and not any(given.split(".")[0] == key for given in self.axes)

    def can_search(self, key: str) -> bool:
        """Whether one study can choose among the values of `key`."""
        if self.script and key in ("accumulation", "global_batch_size", "parallel.world_size"):
            return False  # they follow from the script's own batch
        if self.script and key in self.script.placeholders and key not in _NOT_COMPARABLE:
            return True
        return key not in ("model", "data") and not is_under(key, *_NOT_COMPARABLE)

    @property
    def placeholders(self) -> Collection[str]:
        return self.script.placeholders if self.script else ()

    @property
    def checked(self) -> Checked | None:
        """What the study that wrote the config file has checked."""
        return self.script.checked if self.script else None

    def is_stored_command(self) -> bool:
        has_values = self.axes.keys() & {*self.placeholders} - {*BATCH_KEYS}
        return not self.script or (self.script.is_stored_command and not has_values)

    def check_as_rank(self, ranks: int, command: str) -> None:
        """This process is one of several that torchrun or srun has started."""
        if self.script:
            raise BadInput(
                f"This is one of {ranks} ranks. Start one stepsweep, and put the launcher in "
                "the script's command, as in sweep -- torchrun --nproc-per-node 2 train.py."
            )
        has_many_runs = command == "tune" and self.multirun and self.swept
        if has_many_runs or self.compose(self.first)["out"] is None:
            raise BadInput(
                f"This is one of {ranks} ranks, so it needs one run and `out`: "
                "a folder that all of them see."
            )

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
            f"{values[0]}{''.join(f',{each.text}' for each in values[1:])}"
            for key, values in self.axes.items()
            if key not in keys
        ]
        return self._command(verb, False, [*kept, *map(str, settings)])

    def _command(self, verb: str, multirun: bool, overrides: Sequence[str]) -> str:
        words = own_command()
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
        if self.script:
            return self._script_config(self.script, config, by_key)
        self._plan_batch(config, by_key)
        return config

    def _script_config(
        self, script: ScriptRequest, composed: Config, by_key: dict[str, Setting]
    ) -> Config:
        ours = {setting.key: setting for setting in self._for_hydra(by_key.values())}
        withheld = by_key.keys() - ours.keys()
        in_files = self.file_keys(list(by_key.values()))
        given = {*ours, *(key for key in in_files if key.split(".")[0] not in withheld)}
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
        for key, value in flatten(config).items():
            is_masked = isinstance(value, str) and MASK in value
            if is_masked and (key != "tune.storage" or self._searches):
                name = key.removeprefix("script.values.")
                raise BadInput(f"{name} was saved with its secret masked; give {name}=... again.")
        spec = parse_spec(config)
        check_files(spec)
        if spec.script:
            check_command(spec.script.words(config))
        words = [str(s) for key, s in by_key.items() if not is_under(key, *_NOT_OF_A_TRIAL)]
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
            or (
                "batch_size" in self.file_keys(list(given.values()))
                and not given.keys() & set(_BATCH_KEYS)
            ),
        )
        config.update(dataclasses.asdict(plan), token_budget=budget)
