"""Notice when the script changes its data set, which loader workers would not see."""

import ctypes
import itertools
import operator
import os
import pickle
import types
import zlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from sweep.trial.state.references import (
    AROUND_A_METHOD,
    codes_in,
    contents_of_cell,
    globals_in,
    is_users_function,
    is_users_module,
    own_attributes,
    reachable,
)

_OF_LIBRARIES = {"dataset", "datasets", "indices", "transform", "transforms", "target_transform"}
_PLAIN = (bool, int, float, str, type(None))
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, *AROUND_A_METHOD)
_MOST_BYTES = 2**30  # reading more in each epoch would take longer than starting workers does
_SAMPLED = 64  # of a list's or an array's items, so many are looked at before each batch
_MOST_MARKED = 32  # lists, arrays and tensors, nearest first; further ones are single examples
_MOST_OPEN = 4  # of the user's objects, so many are also watched for attributes that they gain


class Snapshot:
    """It holds what the user's code reads by name, and the settings of a library's transforms."""

    def __init__(self, *roots: Any) -> None:
        found, functions, names = _read_from(roots)
        slots = {
            (id(each.__globals__), name): each.__globals__
            for each in functions
            for name in globals_in(each.__code__)
            if name in each.__globals__
        }
        for each in found:
            owner = each if type(each) is dict else _attributes(each)
            is_transform = callable(each) and "transforms" in type(each).__module__
            keys = list(owner) if is_transform else [name for name in names if name in owner]
            if issubclass(type(each), Dataset) and not is_users_module(type(each).__module__):
                keys += [key for key in owner if not key.startswith("_")]
            slots |= {(id(owner), key): owner for key in keys}
        own = (each for each in found if is_users_module(type(each).__module__))
        for owner in map(_attributes, itertools.islice(own, _MOST_OPEN)):
            slots |= {(id(owner), name): owner for name in sorted(names)}
        self._slots = [(owner, key) for (_, key), owner in slots.items()]
        self._cells = [cell for each in functions for cell in each.__closure__ or ()]
        self._defaults = [value for each in functions for value in each.__defaults__ or ()]
        self.renew()

    def renew(self) -> None:
        """Take the present values as the unchanged ones."""
        self._values = self._read()
        parts = (each if type(each) is tuple else [each] for each in self._values)
        mutable = (each for part in parts for each in part[:_SAMPLED] if _mark_of(each))
        self._mutable = list(itertools.islice(mutable, _MOST_MARKED))
        self._lists = [each for each in self._values if type(each) is list]
        self._marks = self._marks_now()

    def _marks_now(self) -> list[Any]:
        return [*map(len, self._lists), *map(_mark_of, self._mutable)]

    def _read(self) -> list[Any]:
        values = [owner.get(key) for owner, key in self._slots]
        return [*map(contents_of_cell, self._cells), *self._defaults, *values]

    def has_changed(self) -> bool:
        now = self._read()
        if self._marks_now() != self._marks:
            return True
        return not all(map(operator.is_, now, self._values)) and any(
            new is not old and not (type(new) in _PLAIN and type(old) in _PLAIN and new == old)
            for new, old in zip(now, self._values, strict=True)
        )


def _mark_of(value: Any) -> tuple[Any, ...] | None:
    """It shows a change in place, and is quick enough to take before each batch."""
    kind = type(value)
    if issubclass(kind, Tensor) and not value.is_inference():
        return (value._version,)
    if kind is list:
        return len(value), *map(id, value[:: len(value) // _SAMPLED + 1])
    if kind.__name__ == "ndarray":
        return (value.flat[:: value.size // _SAMPLED + 1].tobytes(),)
    return None


def _read_from(roots: tuple[Any, ...]) -> tuple[list[Any], list[Any], set[str]]:
    """All that they refer to, the user's functions among that, and the names that those use."""
    found = [each for _, each in reachable(roots)]
    functions = [each for each in found if is_users_function(each) and each.__name__ != "__init__"]
    codes = [code for each in functions for code in codes_in(each.__code__)]
    words = (word for code in codes for word in (*code.co_names, *code.co_consts))
    names = {word for word in words if type(word) is str} | _OF_LIBRARIES
    modules = (vars(each) for each in found if _is_users_module(each))
    known = set(map(id, roots))
    more = [
        own[name]
        for own in modules
        for name in sorted(names & own.keys())
        if id(own[name]) not in known
    ]
    return _read_from((*roots, *more)) if more else (found, functions, names)


def _is_users_module(value: Any) -> bool:
    return type(value) is types.ModuleType and is_users_module(value.__name__)


def contents_of(*roots: Any) -> int | None:
    """A checksum, which also shows a change in place. None if they are too large, or unreadable."""
    pickler = _Checksum()
    try:
        pickler.dump((roots, Snapshot(*roots)._values, dict(os.environ)))
    except Exception:  # whatever the data set holds may refuse to be pickled
        return None
    return pickler.checksum


class _Checksum(pickle.Pickler):
    def __init__(self) -> None:
        self.checksum = self._bytes = 0
        sink = types.SimpleNamespace(write=self._add)
        super().__init__(sink, protocol=5, buffer_callback=lambda each: self._add(each.raw()))

    def _add(self, data: Any) -> None:
        self._bytes += memoryview(data).nbytes
        if self._bytes > _MOST_BYTES:
            raise OverflowError
        self.checksum = zlib.crc32(data, self.checksum)

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        if hasattr(type(value), "cache_info"):  # each new worker would begin with an empty cache
            self._add(repr(value.cache_info()).encode())
        elif isinstance(value, Tensor) and value.is_cpu:
            memory = value.untyped_storage()
            self._add((ctypes.c_char * memory.nbytes()).from_address(memory.data_ptr()))
        # Workers see a change in a mapped file, and one in code shows in the `Snapshot`.
        elif not isinstance(value, _CODE) and type(value).__name__ != "memmap":
            return NotImplemented
        return int, (id(value),)


def _attributes(value: Any) -> Mapping[str, Any]:
    kind = type(value)
    if issubclass(kind, type) or _is_users_module(value):
        return vars(value)
    if issubclass(kind, types.ModuleType | types.FunctionType) or not kind.__dictoffset__:
        return {}
    return own_attributes(value)
