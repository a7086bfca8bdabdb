"""The configuration of a user's own script: what the user gave, and none of our defaults."""

import dataclasses
import os
import re
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from sweep.base.checking import Count, build, check
from sweep.base.errors import BadInput, nearest
from sweep.base.secrets import MASK, masked
from sweep.base.tree import lookup
from sweep.catalog.script import (
    BATCH_KEYS,
    Script,
    is_python,
    isolating_flag,
    placeholders_in,
    split_variables,
    templates_in,
)
from sweep.catalog.settings import SCRIPT_SETTINGS
from sweep.config.overrides import Setting
from sweep.config.spec import KEYS
from sweep.records.defaults import SCRIPT

# These say how a script is measured. They never reach it, except through a placeholder.
_MEASURING = (
    *("device", "memory_cap", "memory_margin", "repeats", "profile", "timeout", "time_budget"),
    *("out", "measure", "tune", "report"),
)
_WHOLE_GROUPS = ("compile", "precision")  # a script takes these, with all their parts
_PARTS = (
    "optimizer.fused",
    "data.workers",
    "data.pin_memory",
    "data.prefetch",
    "data.persistent_workers",
    "data.non_blocking",
    "parallel.world_size",
)
_OWN_KEYS = _SAMPLES, _ALLOW, _RESTART = (
    "script.samples_per_batch",
    "script.allow",
    "script.restart",
)
_RANKS_FLAG = re.compile(r"--(?:nproc[-_]per[-_]node|num[-_]processes)[= ](\d+)\b")
_SHELLS = ("sh", "bash", "zsh", "dash")
_FIRST_BYTES = 2**16  # of a file, enough to hold a shell script
_OWN_PYTHONPATH = re.compile(r"^[^#\n]*\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)", re.MULTILINE)


class ScriptRequest:
    """The command, and which of the user's keys go to it.

    `stored` is the `script` part of a config file. A `command` replaces the one in there.
    """

    def __init__(self, command: Sequence[str], stored: Mapping[str, Any]) -> None:
        given = {**stored, "command": list(command)} if command else stored
        built = build(Script, given, "script")
        self._stored = dataclasses.replace(built, templates=templates_in(built.command))
        self.command, self.placeholders = built.command, self._stored.placeholders
        self.checked = self._stored.checked
        self.is_stored_command = masked(list(self.command)) == masked(stored.get("command"))
        if not command and any(MASK in word for word in self.command):
            raise BadInput(
                "The saved command has its secrets masked. Give it again, with them, after `--`: "
                f"{shlex.join(self.command)}"
            )
        if not self.command:
            raise BadInput("script.command is empty; give the command that trains your model.")
        for key, text in self._stored.values.items():
            if key not in self.placeholders:
                raise BadInput(
                    f"The settings have {key}={text}, but the command has no {{{key}}} to take it."
                )

    def withholds(self, setting: Setting) -> bool:
        """Whether a setting is the script's own business, and none of Hydra's."""
        if setting.key in _OWN_KEYS or (setting.value == SCRIPT and setting.key != "out"):
            return True
        is_ours = setting.key.split(".")[0] in (*_MEASURING, *BATCH_KEYS)
        return setting.key in self.placeholders and not is_ours

    def check_key(self, key: str) -> None:
        """Refuse the keys of the built-in loop."""
        top = key.split(".")[0]
        allowed = (*_MEASURING, *BATCH_KEYS, *_WHOLE_GROUPS)
        is_switch = key in SCRIPT_SETTINGS and not SCRIPT_SETTINGS[key].changes_state
        if top not in KEYS or top in allowed or is_switch or key in (*_PARTS, *_OWN_KEYS):
            return
        if key == "devices":
            raise BadInput(
                "A script's trials run one at a time; choose GPUs with CUDA_VISIBLE_DEVICES."
            )
        if top == "script":
            raise BadInput(
                f"{key} is not a setting; the command follows `--`. {nearest(key, _OWN_KEYS)}"
            )
        raise BadInput(
            f"{key} is a setting of the built-in loop, and a script has its own. "
            f"To pass a value to the script, put {{{key}}} in its command."
        )

    def config(
        self, composed: dict[str, Any], settings: Mapping[str, Setting], given: Collection[str]
    ) -> dict[str, Any]:
        """Keep of `composed` what measures the script, and what the keys in `given` set."""
        config: dict[str, Any] = {"script": self._section(settings)}
        whole = (key.split(".")[0] for key in SCRIPT_SETTINGS)
        config |= dict.fromkeys(("model", "data", *whole, *BATCH_KEYS), SCRIPT)
        tops = {key.split(".")[0] for key in given}
        parts_only = {key.split(".")[0] for key in _PARTS}
        for key, value in composed.items():
            if key in _MEASURING or (key in tops and key not in parts_only):
                config[key] = value
        for key in _PARTS:
            if key in given:
                group, part = key.split(".")
                others = config[group] if isinstance(config[group], dict) else {}
                config[group] = others | {part: lookup(composed, key)}
        if (ranks := self.ranks(composed)) != 1:
            config["parallel"] = {"world_size": ranks}
        return config

    def ranks(self, composed: dict[str, Any]) -> int:
        """How many processes train, as far as parallel.world_size or the command says."""
        given = check(Count, lookup(composed, "parallel.world_size"), "parallel.world_size")
        flag = _RANKS_FLAG.search(" ".join(self.command))
        return int(flag[1] if flag and given == 1 else given)

    def _section(self, settings: Mapping[str, Setting]) -> dict[str, Any]:
        typed = {key: settings[key].label for key in self.placeholders if key in settings}
        values = self._stored.values | typed
        samples: Any = self._stored.samples_per_batch
        if _SAMPLES in settings:
            samples = settings[_SAMPLES].value
            samples = int(samples) if str(samples).isdigit() else samples
        allow = settings[_ALLOW].value if _ALLOW in settings else self._stored.allow
        allow = list(map(str, allow if isinstance(allow, list | tuple) else filter(None, [allow])))
        restart = settings[_RESTART].value if _RESTART in settings else self._stored.restart
        templates = {path: list(names) for path, names in self._stored.templates.items()}
        return {
            "command": list(self.command),
            **({"templates": templates} if templates else {}),
            **({"allow": allow} if allow else {}),
            **({} if restart is False else {"restart": restart}),
            "samples_per_batch": samples,
            "values": {key: values[key] for key in sorted(values) if key not in BATCH_KEYS},
        }

    def check_batch(self, config: Mapping[str, Any]) -> None:
        wanted = {
            *self.placeholders,
            *placeholders_in([str(config["script"]["samples_per_batch"])]),
        }
        for key in BATCH_KEYS:
            if key in wanted and config[key] == SCRIPT:
                raise BadInput(f"{{{key}}} needs a value; give one, as in {key}=8.")

    def unfilled(self, given: Collection[str]) -> list[str]:
        """Warnings for braces that hold the name of a setting, but get no value."""
        names = placeholders_in(self.command) & {*KEYS, *SCRIPT_SETTINGS}
        return [
            f"{{{name}}} stays in the command as it is, because {name} has no value."
            for name in sorted(names - {*given, *BATCH_KEYS, *self._stored.values})
        ]


def check_command(words: Sequence[str]) -> None:
    """Refuse a command that cannot start, or that stepsweep could not get into."""
    variables, words = split_variables(words)
    if not words:
        raise BadInput("The command only sets variables; add the program that trains your model.")
    if shutil.which(words[0], path=variables.get("PATH")) is None:
        if os.path.isfile(words[0]):
            runner = "python" if words[0].endswith(".py") else "bash"
            raise BadInput(f"{words[0]} cannot be run by itself; write `{runner} {words[0]}`.")
        raise BadInput(f"The command {words[0]} was not found; check its name and PATH.")
    if is_python(words[0]):
        if flag := isolating_flag(words):
            raise BadInput(f"`python {flag}` keeps stepsweep out of the script; leave {flag} out.")
        if len(words) > 1 and words[1].endswith(".py") and not os.path.isfile(words[1]):
            raise BadInput(f"{words[1]} is not a file; check the path from {Path.cwd()}.")
    if _OWN_PYTHONPATH.search(_shell_code(words) or " ".join(words)):
        raise BadInput(
            "The command replaces PYTHONPATH, which is how stepsweep gets into the script. "
            "Add to it instead, as in PYTHONPATH=.:$PYTHONPATH."
        )


def _shell_code(words: Sequence[str]) -> str | None:
    """What a shell would run, if the command is a shell script."""
    if Path(words[0]).name in _SHELLS:
        return "\n".join(_start_of(word) or word for word in words[1:])
    code = _start_of(shutil.which(words[0]) or "")
    first_line = code.partition("\n")[0]
    is_shell = first_line.startswith("#!") and re.search(rf"\b({'|'.join(_SHELLS)})\b", first_line)
    # Version managers such as pyenv put a shell script in front of each Python.
    return code if is_shell and not is_python(words[0]) else None


def _start_of(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, errors="replace") as file:
        return file.read(_FIRST_BYTES)
