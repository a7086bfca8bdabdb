"""The user's own training command, and the placeholders in its words."""

import itertools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from sweep.base.checking import Count, Flag

BATCH_KEYS = ("batch_size", "accumulation", "global_batch_size")
_PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")
# In a config file, a placeholder is a whole value. `run-{batch_size}` is the script's own business.
_WHOLE_VALUE = re.compile(
    rb"""(?<=[:=])([ \t]*)(["']?)\{([\w.-]+)\}\2(?=[ \t]*(?:[,;#}\]\r\n]|\Z))"""
    rb"""|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""  # any other quoted text is passed over
)
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin")
_BARE_VALUE = re.compile(r"-?\d[\d.eE+-]*|true|false|null")
_MOST_CONFIG_BYTES = 2**20  # a larger file is data
# A word with one of these endings is code or a config. Other files may be the script's output.
_SOURCE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml")
# Python ignores PYTHONPATH or sitecustomize under -E, -I and -S, alone or among other letters.
_ISOLATING_FLAG = re.compile(r"-[A-VYZabd-ln-z]*[EIS][A-Za-z]*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_LAUNCHERS = ("env", "nice", "numactl", "taskset", "srun", "uv")  # they only start what follows
_FIRST_LINE_BYTES = 512


@dataclass(frozen=True, kw_only=True)
class Checked:
    """What a study's answer was checked for. `train` checks again if the script has changed."""

    files: dict[str, str] = field(default_factory=dict)  # the script's code, by its hash
    model: str | None = None  # as `ScriptFacts.model_signature`
    own_global_batch: int | None = None  # that the script gave its trainer
    has_indexed_data: bool = False  # its loader settings are then not for an IterableDataset
    # The batch settings that the answer must train as. None: the user has freed the batch size.
    start_batch: dict[str, int | str] | None = None
    token_limit: int | None = None  # as in `ScriptFacts`
    own: tuple[str, ...] = ()  # the settings that the script turns on itself
    probe: dict[str, Any] = field(default_factory=dict)  # the parts of a new check's `WorkOrder`


@dataclass(frozen=True, kw_only=True)
class Script:
    command: tuple[str, ...]
    samples_per_batch: Count | Literal["{batch_size}"] | None = None
    values: dict[str, str] = field(default_factory=dict)  # of its placeholders, spelt as typed
    # The config files in the command that have placeholders, and the names of those.
    templates: dict[str, tuple[str, ...]] = field(default_factory=dict)
    allow: tuple[str, ...] = ()  # folders and hosts that trials may write to, or `programs`
    restart: Flag = False  # start it anew for every trial
    checked: Checked | None = None  # only in a study's best.yaml

    @property
    def placeholders(self) -> set[str]:
        return placeholders_in(self.command).union(*self.templates.values())

    def takes(self, key: str) -> bool:
        """Whether the command, or a config file in it, has a placeholder for `key`."""
        return key in self.placeholders

    def given(self, config: Mapping[str, object]) -> dict[str, str]:
        """The value of each placeholder that has one."""
        return self.values | {key: str(config[key]) for key in BATCH_KEYS if self.takes(key)}

    def words(self, config: Mapping[str, object]) -> list[str]:
        """The command to run. Braces around anything but a given key stay as they are."""
        values, sets_variables = self.given(config), _ASSIGNMENT.fullmatch(self.command[0])
        return [
            _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), word)
            for word in (("env", *self.command) if sets_variables else self.command)
        ]

    def filled(self, template: bytes, config: Mapping[str, object]) -> bytes:
        """A number loses its placeholder's quotes, which JSON needs and YAML's tools add."""
        values = self.given(config)

        def fill(match: re.Match[bytes]) -> bytes:
            space, quote, name = match.groups()
            if not name or (value := values.get(name.decode())) is None:
                return match[0]
            quote = b"" if _BARE_VALUE.fullmatch(value) else quote
            return space + quote + value.encode() + quote

        return _WHOLE_VALUE.sub(fill, template)

    def possible_files(self) -> list[str]:
        words = (word for word in self.command if Path(word).suffix in _SOURCE_SUFFIXES)
        return [*words, *self.templates]

    def named_files(self) -> list[str]:
        """Also those in words such as `--config=base.json`."""
        values = (word.rpartition("=")[2] for word in self.command)
        return [each for each in values if each.endswith((*_SOURCE_SUFFIXES, *_CONFIG_SUFFIXES))]


def placeholders_in(command: Sequence[str]) -> set[str]:
    return {name for word in command for name in _PLACEHOLDER.findall(word)}


def templates_in(command: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """As `Script.templates`."""
    found = {}
    for path in (word.rpartition("=")[2] for word in command):
        is_config = path.lower().endswith(_CONFIG_SUFFIXES) and os.path.isfile(path)
        if is_config and os.access(path, os.R_OK) and os.path.getsize(path) <= _MOST_CONFIG_BYTES:
            matches = _WHOLE_VALUE.finditer(Path(path).read_bytes())
            found[path] = tuple(sorted({match[3].decode() for match in matches if match[3]}))
    return {path: names for path, names in found.items() if names}


def split_variables(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The variables that `A=1 python x.py` or `env A=1 python x.py` sets, and what it runs."""
    after_env = words[1:] if Path(words[0]).name == "env" else words
    matches = list(itertools.takewhile(bool, map(_ASSIGNMENT.fullmatch, after_env)))
    if not matches:
        return {}, list(words)
    return {each[1]: each[2] for each in matches if each}, list(after_env[len(matches) :])


def is_python(program: str) -> bool:
    return Path(program).name.startswith("python")


def starts_only_python(words: Sequence[str]) -> bool:
    """Whether the command's program is Python, or a Python script, maybe behind a launcher."""
    programs = (path for word in words if (path := shutil.which(word)))
    program = next((each for each in programs if os.path.basename(each) not in _LAUNCHERS), "")
    if is_python(program) or not program:
        return bool(program)
    with open(program, "rb") as file:
        first_line = file.readline(_FIRST_LINE_BYTES)
    return first_line.startswith(b"#!") and b"python" in first_line


def isolating_flag(words: Sequence[str]) -> str | None:
    for word in words[1:]:
        if not word.startswith("-") or word in ("-m", "-c"):
            return None
        if _ISOLATING_FLAG.fullmatch(word):
            return word
    return None
