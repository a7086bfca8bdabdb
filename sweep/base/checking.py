"""Turn plain data into frozen dataclasses, checking each value against its annotation."""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from sweep.base.errors import BadInput, nearest

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Rule:
    holds: Callable[[Any], bool]
    wording: str


Count = Annotated[int, Rule(lambda n: n >= 1, "a whole number of at least 1")]
Natural = Annotated[int, Rule(lambda n: n >= 0, "a whole number of at least 0")]
Positive = Annotated[float, Rule(lambda x: x > 0, "a number above 0")]
NonNegative = Annotated[float, Rule(lambda x: x >= 0, "a number of at least 0")]
Seconds = Annotated[float, Rule(lambda x: x > 0, "a number of seconds above 0")]
Share = Annotated[float, Rule(lambda x: 0 <= x <= 1, "a share from 0 to 1")]

_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "a mapping",
    tuple: "a list",
    type(None): "null",
}


class _Mismatch(Exception):
    pass


def spell(value: Any) -> str:
    """A value as it is written on the command line."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), default=str)


def build(cls: type[T], data: Any, key: str = "") -> T:
    """An instance of the dataclass `cls`. `key` is where `data` stands, for messages."""
    if not isinstance(data, dict):
        raise BadInput(f"{key or 'The top level'} must be a mapping, not {spell(data)}.")
    hints, required = _fields(cls)  # type: ignore[arg-type]
    prefix = f"{key}." if key else ""
    for name in data:
        if name not in hints:
            raise BadInput(f"{prefix}{name} is not a setting. {nearest(str(name), hints)}")
    for name in required:
        if name not in data:
            raise BadInput(f"{prefix}{name} is missing; give it a value.")
    return cls(**{name: check(hints[name], value, prefix + name) for name, value in data.items()})


def check(hint: Any, value: Any, key: str) -> Any:
    try:
        return _convert(hint, value, key)
    except _Mismatch:
        if value is None:
            raise BadInput(f"{key} needs a value: {_describe(hint)}.") from None
        words = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        advice = f" {nearest(spell(value), words)}" if words else ""
        if isinstance(value, str) and value.replace(".", "").isdigit():
            advice = " It is text here; remove its quotes."
        raise BadInput(f"{key}={spell(value)} must be {_describe(hint)}.{advice}") from None


@functools.cache
def _fields(cls: type) -> tuple[dict[str, Any], list[str]]:
    hints = typing.get_type_hints(cls, include_extras=True)
    required = [
        field.name
        for field in dataclasses.fields(cls)
        if field.default is field.default_factory is dataclasses.MISSING
    ]
    return hints, required


def _convert(hint: Any, value: Any, key: str) -> Any:
    if hint in _WORDS:
        return _scalar(hint, value)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any or (origin is Literal and value in arguments):
        return value
    if origin is Annotated:
        value = _convert(arguments[0], value, key)
        if arguments[1].holds(value):
            return value
    elif origin in (typing.Union, types.UnionType):
        return _first_match(arguments, value, key)
    elif origin is tuple and isinstance(value, list | tuple):
        return tuple(check(arguments[0], item, key) for item in value)
    elif origin is dict and isinstance(value, dict):
        if arguments[1] is Any:
            return value
        return {name: check(arguments[1], item, f"{key}.{name}") for name, item in value.items()}
    elif isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return build(hint, value, key)
    raise _Mismatch


def _scalar(hint: type, value: Any) -> Any:
    if hint in (int, float) and type(value) in (int, float):
        if math.isfinite(value) and (hint is float or value == int(value)):
            return hint(value)
    elif type(value) is hint:
        return value
    raise _Mismatch


def _first_match(options: tuple[Any, ...], value: Any, key: str) -> Any:
    if value is None and type(None) in options:
        return None
    if len(options) > 1 and all(dataclasses.is_dataclass(option) for option in options):
        by_kind = {typing.get_args(_fields(option)[0]["kind"])[0]: option for option in options}
        kind = value.get("kind") if isinstance(value, dict) else None
        if kind not in by_kind:
            raise BadInput(f"{key}.kind must be one of {', '.join(by_kind)}.")
        return build(by_kind[kind], value, key)
    for option in options:
        try:
            return _convert(option, value, key)
        except _Mismatch:
            continue
    raise _Mismatch


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return str(arguments[1].wording)
    if origin is Literal:
        return " or ".join(arguments)
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(_describe(option) for option in arguments)
    return _WORDS.get(origin or hint, "a mapping")
