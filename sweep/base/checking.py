"""Check plain data against annotations with pydantic, and say what is wrong in one sentence.

pydantic is imported only to check, since a script's own process uses the annotations without it.
"""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from sweep.base.errors import BadInput, nearest
from sweep.base.tree import lookup

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Rule:
    """A condition for `Annotated`, and the words that ask for it in a message."""

    holds: Callable[[Any], bool]
    wording: str

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        import pydantic

        return pydantic.WrapValidator(self._check).__get_pydantic_core_schema__(source, handler)

    def _check(self, given: Any, convert: Callable[[Any], Any]) -> Any:
        value = convert(given)
        # pydantic would take true for 1 and "4" for 4. Only 1e3 may stand for a whole number.
        is_strict = isinstance(given, bool | str) or isinstance(value, bool)
        changed_kind = is_strict and type(value) is not type(given)
        if changed_kind or not self.holds(value):
            raise ValueError(self.wording)
        return value


class ByKind:
    """For `Annotated`: the field `kind` says which of a union's dataclasses is meant."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        import pydantic

        return handler(Annotated[source, pydantic.Field(discriminator="kind")])


Flag = Annotated[bool, Rule(lambda _: True, "true or false")]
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
    type(None): "null",
}


def spell(value: Any) -> str:
    """A value as it is written on the command line."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), default=str)


def build(cls: type[T], data: Any, key: str = "") -> T:
    """An instance of the dataclass `cls`. `key` is where `data` stands, for messages."""
    return typing.cast(T, check(cls, data, key))


def check(hint: Any, value: Any, key: str) -> Any:
    import pydantic

    try:
        return _adapter(hint).validate_python((value,))[0]
    except pydantic.ValidationError as error:
        # A misspelt key also leaves the right one missing, and the misspelling says more.
        first = min(error.errors(), key=lambda each: each["type"] != "unexpected_keyword_argument")
        raise BadInput(_explain(first, hint, value, key)) from None


@functools.cache
def _adapter(hint: Any) -> Any:
    import pydantic

    # A plain dataclass takes its pydantic config only from what holds it, hence the tuple.
    return pydantic.TypeAdapter(tuple[hint], config={"extra": "forbid", "allow_inf_nan": False})


def _explain(error: Any, hint: Any, value: Any, key: str) -> str:
    """Follow the error's location down the dataclasses, to the annotation that was not met."""
    for part in error["loc"][1:]:
        fields = _fields_of(hint, value)
        inner = f"{key}.{part}".lstrip(".")
        if part in fields:
            hint, value, key = fields[part], lookup(value, part), inner
        elif error["type"] == "unexpected_keyword_argument" and part == error["loc"][-1]:
            return f"{inner} is not a setting. {nearest(str(part), fields)}"
    if error["type"] == "missing":
        return f"{key} is missing; give it a value."
    if error["type"].startswith("union_tag"):
        return f"{key}.kind must be one of {', '.join(kinds_in(hint))}."
    wanted = ", or ".join(map(_describe, _options(hint)))
    if value is None:
        return f"{key} needs a value: {wanted}."
    advice = ""
    if isinstance(value, str) and value.replace(".", "").isdigit():
        advice = " It is text here; remove its quotes."
    elif typing.get_origin(hint) is Literal:
        advice = f" {nearest(spell(value), typing.get_args(hint))}"
    return f"{key or 'The top level'}={spell(value)[:200]} must be {wanted}.{advice}"


def _options(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated and not isinstance(arguments[-1], Rule):
        return _options(arguments[0])
    return arguments if origin in (typing.Union, types.UnionType) else (hint,)


def kinds_in(union: Any) -> list[str]:
    """The values of `kind` that tell a union's dataclasses apart."""
    return [_kind_of(option) for option in _options(union)]


def _kind_of(cls: type) -> str:
    return str(typing.get_args(typing.get_type_hints(cls)["kind"])[0])


def _fields_of(hint: Any, value: Any) -> dict[str, Any]:
    """The annotations of the dataclass that `value` is meant to be, if it is meant to be one."""
    classes: list[Any] = [each for each in _options(hint) if dataclasses.is_dataclass(each)]
    if len(classes) > 1:
        classes = [cls for cls in classes if _kind_of(cls) == lookup(value, "kind")]
    if not classes:
        return {}
    hints = typing.get_type_hints(classes[0], include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(classes[0])}


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return str(arguments[-1].wording)
    if origin is Literal:
        return " or ".join(arguments)
    if origin is tuple:
        return f"a list in which each item is {_describe(arguments[0])}"
    return _WORDS.get(hint, "a mapping")
