"""Find what a model's forward pass reads beside its inputs, and tell when any of it has changed.

A graph keeps the Python values and the tensors' addresses that it was recorded with. Those are
found by name: one call is traced, and each attribute and global that its code names is watched.
If the user's code may work a name out, every attribute is.
"""

import contextlib
import ctypes
import functools
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import GlobalStateGuard

import sweep
from sweep.trial.state.random_state import global_generators, is_generator
from sweep.trial.state.references import (
    contents_of_cell,
    globals_in,
    is_users_code,
    is_users_module,
    own_attributes,
)

_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)
_MOST_VALUES = 200_000  # comparing more before each call would take longer than a graph saves
_OF_THE_HOST = ("print", "time", "time_ns", "perf_counter", "monotonic")  # built-ins
_BY_ANY_NAME = {"getattr", "vars", "__dict__", "attrgetter", "asdict"}
_SHARED = (ctypes._SimpleCData, ctypes.Array)  # as behind multiprocessing's values


def is_plain(value: Any) -> bool:
    return type(value) in _PLAIN


class Trace:
    """The code that ran within `running`."""

    def __init__(self) -> None:
        self.globals_of: dict[types.CodeType, dict[str, Any]] = {}
        self.host_call: str | None = None  # one that a replay would leave out

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        def note(frame: types.FrameType, event: str, called: Any) -> None:
            if event == "call":
                self.globals_of[frame.f_code] = frame.f_globals
            name = getattr(called, "__name__", "") if event == "c_call" else ""
            if name == "urandom" or (name in _OF_THE_HOST and is_users_code(frame.f_code)):
                self.host_call = name

        with torch.compiler.set_stance("force_eager"):  # compiled code would hide its source
            before = sys.getprofile()
            sys.setprofile(note)
            try:
                yield
            finally:
                sys.setprofile(before)


class _Slots(Mapping[str, Any]):
    """The attributes of an object that has no `__dict__` for them."""

    def __init__(self, owner: Any, names: set[str]) -> None:
        self._owner, self._names = owner, names

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Reads:
    """The state that a traced call may have read, with the values that it has now.

    Attributes:
        tensors: Those on the device. A graph reads their values anew.
        generators: Those of the host, which a graph would not draw from again.
        obstacle: Why no graph can stand for such a call.
    """

    def __init__(self, model: nn.Module, trace: Trace, device: torch.device) -> None:
        self._codes, self._device = set(trace.globals_of), device
        self._names = {
            name
            for code in self._codes
            for name in (*code.co_names, *code.co_consts)
            if type(name) is str
        }
        own_names = {name for code in filter(is_users_code, self._codes) for name in code.co_names}
        self._reads_any_name = bool(own_names & _BY_ANY_NAME)
        self.tensors: list[Tensor] = []
        self.generators = global_generators()
        # Each watched name, and its namespace.
        self._spaces, self._keys = list[Any](), list[str]()
        self._sized: list[Any] = []  # namespaces, in which a name may appear later
        self._whole: list[Any] = []  # lists, sets, and views of dicts' values
        self._cells: list[types.CellType] = []
        self._by_value: list[Any] = []  # arrays on the host, and counters
        self._follow([model, *self._globals(trace), *_global_hooks()])
        self._dense = [each for each in self.tensors if not each.is_sparse]
        self._sized += self._whole
        self._whole = [each for each in self._whole if len(each)]  # most are a module's hooks
        self._state, self._values, self._facts = GlobalStateGuard(), *self._read()
        self.obstacle = trace.host_call and f"its forward calls `{trace.host_call}`"
        inner = (each for each in model.modules() if each is not model)
        has_tensor_hooks = Tensor.register_hook.__code__ in self._codes
        if (
            has_tensor_hooks
            or any(_global_hooks())
            or any(getattr(m, name) for m in inner for name in _HOOKS)
        ):
            self.obstacle = "the script has hooks inside it"
        if "grad" in own_names:
            self.obstacle = "its forward reads gradients"
        if len(self._values) > _MOST_VALUES:
            self.obstacle = "its forward reads too much of Python's state to watch"

    def _globals(self, trace: Trace) -> Iterator[Any]:
        for code, namespace in trace.globals_of.items():
            for name in code.co_names if is_users_code(code) else ():
                if name in namespace and name in globals_in(code):
                    yield from self._watch_names(namespace, [name])
                else:  # it may be imported within the function
                    yield from map(
                        sys.modules.get, (name, f"{namespace.get('__package__')}.{name}")
                    )

    def _follow(self, waiting: list[Any]) -> None:
        seen: dict[int, Any] = {}
        while waiting and len(seen) <= _MOST_VALUES:
            if not is_plain(value := waiting.pop()) and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._watch(value)

    def _watch(self, value: Any) -> list[Any]:
        """Gives what the value refers to."""
        kind = type(value)
        if issubclass(kind, Tensor):
            (self.tensors if value.device == self._device else self._by_value).append(value)
            return self._named_in(vars(value)) if vars(value).keys() & self._names else []
        if kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError):
                return [value.__repr__.__self__]
            return []
        if kind is weakref.ref:
            return [value()]
        if is_generator(value):
            self.generators.append(value)
        elif kind is itertools.count or kind.__name__ == "ndarray" or issubclass(kind, _SHARED):
            self._by_value.append(value)
        elif kind is types.MethodType:
            return [value.__self__, value.__func__]
        elif issubclass(kind, functools.partial):
            return [value.func, value.args, value.keywords]
        elif kind is types.FunctionType:
            return self._closure_of(value)
        elif issubclass(kind, type | types.ModuleType):
            name = value.__module__ if issubclass(kind, type) else value.__name__
            if is_users_module(name):
                return self._named_in(vars(value))
        elif not kind.__module__.startswith(f"{sweep.__name__}."):
            return [*self._items_of(value), *self._attributes_of(value)]
        return []

    def _items_of(self, value: Any) -> list[Any]:
        if issubclass(type(value), dict):
            value = dict.values(value)
        elif not issubclass(type(value), list | tuple | set) and type(value).__name__ != "deque":
            return []
        if not issubclass(type(value), tuple):
            self._whole.append(value)
        return list(value)

    def _attributes_of(self, value: Any) -> list[Any]:
        kinds = type(value).__mro__
        slots = _Slots(value, {name for kind in kinds for name in vars(kind).get("__slots__", ())})
        found = self._named_in(slots) if slots else []
        if type(value).__dictoffset__:
            found += self._named_in(own_attributes(value))
        return [*found, *kinds]

    def _named_in(self, namespace: Any) -> list[Any]:
        names = [name for name in namespace if self._reads_any_name or name in self._names]
        self._sized.append(namespace)
        return self._watch_names(namespace, names)

    def _watch_names(self, namespace: Any, names: list[str]) -> list[Any]:
        self._spaces += [namespace] * len(names)
        self._keys += names
        return [namespace[name] for name in names]

    def _closure_of(self, function: types.FunctionType) -> list[Any]:
        """A library's function is followed only to the functions that it wraps."""
        if function.__code__ not in self._codes:
            return []
        cells = function.__closure__ or ()
        values = list(map(contents_of_cell, cells))
        if not is_users_code(function.__code__):
            return [each for each in values if type(each) in _CALLABLES]
        self._cells += cells
        return [*values, function.__defaults__]

    def _read(self) -> tuple[list[Any], list[Any]]:
        """What must be the same objects, and what must be equal. The GPU may idle meanwhile."""
        values = list(map(operator.getitem, self._spaces, self._keys))
        values += map(contents_of_cell, self._cells)
        values += itertools.chain.from_iterable(self._whole)
        facts = [
            list(map(len, self._sized)),
            [(each.data_ptr(), each.requires_grad) for each in self._dense],
            list(map(_value_of, self._by_value)),
        ]
        return values, facts

    def are_unchanged(self) -> bool:
        try:
            values, facts = self._read()
        except KeyError:  # a name is gone
            return False
        if facts != self._facts or not self._state.check():
            return False
        return all(map(operator.is_, values, self._values)) or all(
            map(_is_same, values, self._values)
        )

    def first_change(self) -> str:
        """For a message."""
        watched = zip(self._spaces, self._keys, self._values, strict=False)
        names = (name for space, name, old in watched if not _is_same(space.get(name), old))
        return next((f"`{name}`" for name in names), "some state")


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (is_plain(new) and type(new) is type(old) and new == old)


def _value_of(each: Any) -> Any:
    if isinstance(each, Tensor):
        return each.tolist() if each.numel() == 1 else each._version
    if isinstance(each, _SHARED):
        return bytes(each)
    return repr(each) if type(each) is itertools.count else each.tobytes()


def _global_hooks() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
