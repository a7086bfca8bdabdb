"""Follow the references from the user's objects and functions, to find the state that they keep."""

import contextlib
import dis
import functools
import gc
import inspect
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from sweep.trial.state.user_code import is_users_file

T = TypeVar("T")
DEPTH = 12  # a data set's nested transforms need about eight
AROUND_A_METHOD = (property, staticmethod, classmethod, functools.cached_property)
_MOST_ITEMS = 64  # a longer list or dict is data, and only its first items are looked into
_MOST_OBJECTS = 50_000
_OF_A_FRAME_ALONE = 3  # references to its locals: its own, our variable, and `getrefcount`'s
_is_users_file = functools.cache(is_users_file)


def instances(kind: type[T]) -> list[T]:
    gc.unfreeze()  # frozen objects are not listed
    # Not isinstance, which would wake lazy objects and deprecated aliases.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def locals_of(frame: types.FrameType) -> dict[str, Any]:
    """Before Python 3.13, a function's frame would keep this copy, and so a step's old tensors."""
    values = dict(kept := frame.f_locals)
    is_a_copy = type(kept) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_a_copy and sys.getrefcount(kept) <= _OF_A_FRAME_ALONE:  # `locals()` gives the same dict
        kept.clear()
    return values


def counters_in(*roots: Any, kinds: tuple[type, ...] = (int,)) -> dict[str, str]:
    """The value of all that could count, by the path to it."""
    found = reachable(roots)
    return {path: repr(each) for path, each in found if type(each) in (*kinds, itertools.count)}


def reachable(roots: Iterable[Any], depth: int = DEPTH) -> Iterator[tuple[str, Any]]:
    """The objects that the roots refer to, nearest first, each with the path to it."""
    waiting = deque((str(place), root, depth) for place, root in enumerate(roots))
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value, left = waiting.popleft()
        yield path, value
        if left and id(value) not in seen:
            seen[id(value)] = value
            waiting += [(f"{path}.{name}", part, left - 1) for name, part in _parts(value)]


def _parts(value: Any) -> Iterator[tuple[object, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        yield from (item for item, _ in zip(dict.items(value), range(_MOST_ITEMS), strict=False))
    elif issubclass(kind, list | tuple):
        yield from zip(range(_MOST_ITEMS), value, strict=False)
    elif kind is types.MethodType:
        yield from (("self", value.__self__), ("function", value.__func__))
    elif kind is functools.partial:
        yield from (("function", value.func), ("args", value.args), ("keywords", value.keywords))
    elif kind is types.FunctionType:
        yield from _used_by(value)
    elif issubclass(kind, AROUND_A_METHOD):
        yield from ((name, getattr(value, name, None)) for name in ("fget", "__func__", "func"))
    elif issubclass(kind, type):
        if is_users_module(value.__module__):
            yield from (*vars(value).items(), ("bases", value.__bases__))
    elif not issubclass(kind, types.ModuleType | torch.Tensor) and kind.__dictoffset__:
        yield from (*own_attributes(value).items(), ("class", kind))


def own_attributes(value: Any) -> Any:
    """Read without waking a lazy object. Some hide theirs, as a TypeVar does in Python 3.12."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def is_users_function(value: Any) -> bool:
    return type(value) is types.FunctionType and is_users_code(value.__code__)


def is_users_code(code: types.CodeType) -> bool:
    return code.co_filename == "<string>" or _is_users_file(code.co_filename)


def _used_by(function: Any) -> Iterator[tuple[object, Any]]:
    """Its closure and defaults, and the globals that it names. A library's keep nothing of note."""
    code = function.__code__
    if not is_users_function(function):
        return
    yield from zip(code.co_freevars, map(contents_of_cell, function.__closure__ or ()), strict=True)
    yield from (("defaults", function.__defaults__), *vars(function).items())
    names = (name for name in globals_in(code) if name in function.__globals__)
    yield from ((name, function.__globals__[name]) for name in names)


def contents_of_cell(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # the variable has no value yet
        return cell.cell_contents
    return None


@functools.cache
def globals_in(code: types.CodeType) -> list[str]:
    """Without attributes: `self.data` does not read the `data` of `for data, target in loader`."""
    steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
    return [step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_NAME"))]


def codes_in(code: types.CodeType) -> list[types.CodeType]:
    """Itself, and its inner functions. Before Python 3.12, a comprehension is one too."""
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [code, *(part for each in inner for part in codes_in(each))]


@functools.cache
def is_users_module(module: str | None) -> bool:
    """A module that was loaded from a file by its path may not be listed."""
    loaded = sys.modules.get(module or "")
    return module == "__main__" or not loaded or is_users_file(getattr(loaded, "__file__", None))
