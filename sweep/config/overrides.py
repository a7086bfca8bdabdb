"""Hydra's override grammar, keeping each value's spelling."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep, Transformer, ValueType
from hydra.errors import HydraException

from sweep.base.checking import spell
from sweep.base.errors import BadInput

MAX_GRID = 10_000  # trials; a larger grid is refused before it is spelt out in memory
# Values that are always text, even where they look like a number or trip Hydra's lexer.
TEXT_KEYS = {
    "out",
    "model.name",
    "model.factory",
    "model._target_",
    "tune.storage",
    "data.path",
    "data.eval_path",
    "data.tokenizer",
    "data.field",
    "data.label_field",
    "script.samples_per_batch",
}
# Hydra's own keys for the output folder mean the same as `out`.
_ALIASES = {"hydra.run.dir": "out", "hydra.sweep.dir": "out"}
# A quoted string, an escaped character, or any other single character.
_TOKEN = re.compile(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|\\.|.""")


@dataclass(frozen=True)
class Setting:
    """One value for one key."""

    key: str
    value: Any
    text: str  # as the user spelt it
    prefix: str = ""  # "+", "++" or "~"

    @classmethod
    def of(cls, key: str, value: Any) -> "Setting":
        return cls(key, value, spell(value))

    def __str__(self) -> str:
        return f"~{self.key}" if self.prefix == "~" else f"{self.prefix}{self.key}={self.text}"

    @property
    def label(self) -> str:
        return self.value if isinstance(self.value, str) else self.text


def parse_override(line: str, loader: ConfigLoader) -> list[Setting]:
    """The values of one override: several if it is a list to sweep."""
    head, equals, text = line.partition("=")
    key = head.lstrip("+~")
    prefix = head[: len(head) - len(key)]
    key = _ALIASES.get(key, key)
    if not equals and prefix != "~":
        raise BadInput(f"{line} is not an override; write key=value.")
    parser = OverridesParser.create(loader)
    try:
        override = parser.parse_override(line)
    except HydraException as error:
        if key in TEXT_KEYS and "," not in text and not text.startswith(("'", '"')):
            return [Setting(key, text, text, prefix)]
        reason = str(error).splitlines()[0]
        raise BadInput(
            f"Cannot read {line}: {reason}. Put quotes around a value with special characters."
        ) from None
    try:
        pairs = _values(override, text, parser)
    except (HydraException, ValueError, OverflowError) as error:
        if isinstance(error, BadInput):
            raise
        raise BadInput(f"Cannot read {line}: {error}") from None
    if not pairs:
        raise BadInput(f"{line} has no values; give at least one.")
    if key in TEXT_KEYS:
        pairs = [(_as_text(value, spelling), spelling) for value, spelling in pairs]
    return [Setting(key, value, spelling, prefix) for value, spelling in pairs]


def _as_text(value: Any, text: str) -> Any:
    return text if isinstance(value, int | float) else value


def _values(override: Override, text: str, parser: OverridesParser) -> list[tuple[Any, str]]:
    """Each value of an override, together with its spelling."""
    if override.is_interval_sweep():
        raise BadInput(f"{override.input_line} is not a list; use a,b,c or range(start,stop).")
    if not override.is_sweep_override():
        return [(override.value(), text)]
    # glob() needs the loader, and Hydra's parser does not pass it on to the override.
    override.config_loader = parser.config_loader
    sweep = override.value()
    if isinstance(sweep, RangeSweep):
        if not sweep.step:
            raise BadInput(f"{override.input_line} has a step of 0; use another step.")
        refuse_large_grid(int(((sweep.stop or 0) - (sweep.start or 0)) / sweep.step))
    if override.value_type is ValueType.SIMPLE_CHOICE_SWEEP:
        texts = _split(text)
    else:
        values = list(itertools.islice(override.sweep_iterator(Transformer.encode), MAX_GRID + 1))
        if all(isinstance(value, int | float) for value in values):
            return [(value, spell(value)) for value in values]
        texts = list(override.sweep_string_iterator())
    return [(parser.parse_override(f"key={text}").value(), text) for text in texts]


def _split(text: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        if token in ("[", "{", "("):
            depth += 1
        elif token in ("]", "}", ")"):
            depth -= 1
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def refuse_large_grid(trials: int) -> None:
    if trials > MAX_GRID:
        raise BadInput(
            f"The grid has {trials:,} trials, and the limit is {MAX_GRID:,}; "
            "sweep fewer values, or let `tune` search them."
        )
