"""Read how many steps a plain loop will make, from the `for` loops around its backward pass.

That is known only if each of them is over a range or a loader, and none can be left early.
"""

import ast
import contextlib
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from sweep.script.seeing.source import LOOPS, is_called_after, nodes_around
from sweep.script.seeing.watcher import Listener
from sweep.trial.state.references import is_users_code, locals_of

_KEEPING_THE_LENGTH = ("enumerate", "tqdm", "track", "iter")  # of their first argument
_HARMLESS = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.BinOp, ast.UnaryOp)
_HARMLESS_CALLS = ("len", "int", "min", "max")


class _Unknown(Exception):
    pass


class _Loop(NamedTuple):
    length: int
    is_loader: bool


class Length(Listener):
    """It listens to one usual step."""

    def __init__(self) -> None:
        self._place: list[tuple[Any, int]] = []  # the calls that led to its first backward pass
        self._passes = self._in_the_run = 0  # from that place
        self._batches = 0  # in the run, if one of the loops is over a loader
        self._is_conditional = False  # that place is under an `if` within its loop

    def before_backward(self) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        place = [(frame.f_code, frame.f_lineno) for frame in frames]
        if not self._place:
            self._place, self._is_conditional = place, any(map(_is_under_an_if, frames))
            with contextlib.suppress(_Unknown):
                loops = [loop for frame in reversed(frames) for loop in _loops_of(frame)]
                is_left_out = any(map(_depends_on_a_remainder, frames))
                if loops and not (is_left_out or any(map(_trains_again, frames[1:], frames))):
                    self._in_the_run = 1
                    for length, is_loader in loops:
                        self._in_the_run *= length
                        self._batches = self._in_the_run if is_loader else self._batches
        if place == self._place:
            self._passes += 1
        elif self._is_conditional:  # the two places may take turns
            self._in_the_run = 0

    def steps(self, batches: int) -> int | None:
        """`batches`: how many the step drew from its loader."""
        steps = self._in_the_run / self._passes if self._passes else 0
        if batches > 1 and 0 < self._batches < round(steps * batches):  # some have no pass
            return None
        return round(steps) or None


def _depends_on_a_remainder(frame: FrameType) -> bool:
    """Whether a test with `%` stands around its line, or may `continue` before it."""
    nodes = nodes_around(frame.f_code.co_filename, frame.f_lineno)
    tests = [node.test for node in nodes if isinstance(node, ast.If)]
    for loop in (node for node in nodes if isinstance(node, LOOPS)):
        earlier = (n for n in ast.walk(loop) if isinstance(n, ast.If) and n.lineno < frame.f_lineno)
        tests += [n.test for n in earlier if isinstance(n.body[-1], ast.Continue)]
    return any(isinstance(part, ast.Mod) for test in tests for part in ast.walk(test))


def _is_under_an_if(frame: FrameType) -> bool:
    nodes = nodes_around(frame.f_code.co_filename, frame.f_lineno)
    loops = [place for place, node in enumerate(nodes) if isinstance(node, LOOPS)]
    is_main = frame.f_code.co_name == "<module>"
    if not is_users_code(frame.f_code) or (is_main and not loops):
        return False
    return any(isinstance(node, ast.If) for node in nodes[max(loops, default=0) :])


def _trains_again(frame: FrameType, called: FrameType) -> bool:
    """Whether the user's code later makes the same call, as for a second phase of training."""
    file, name = frame.f_code.co_filename, called.f_code.co_name
    if not is_users_code(frame.f_code):
        return False
    loops = [node for node in nodes_around(file, frame.f_lineno) if isinstance(node, LOOPS)]
    is_a_pass = not is_users_code(called.f_code)  # a step may have several of those
    after = loops[0].end_lineno if loops and is_a_pass else frame.f_lineno
    return bool(loops or not is_a_pass) and is_called_after(file, after or 0, name)


def _loops_of(frame: FrameType) -> Iterator[_Loop]:
    """Outermost first."""
    if frame.f_code.co_filename == "<string>":
        raise _Unknown
    for loop in nodes_around(frame.f_code.co_filename, frame.f_lineno):
        if isinstance(loop, LOOPS):
            if not isinstance(loop, ast.For) or any(map(_leaves_early, loop.body)):
                raise _Unknown
            yield _length_of(loop.iter, frame)


def _leaves_early(node: ast.AST, in_a_loop: bool = False) -> bool:
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        return False
    exits = isinstance(node, ast.Call) and _called(node) in ("exit", "_exit", "quit")
    if exits or isinstance(node, ast.Return) or (isinstance(node, ast.Break) and not in_a_loop):
        return True
    in_a_loop |= isinstance(node, LOOPS)
    return any(_leaves_early(each, in_a_loop) for each in ast.iter_child_nodes(node))


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _length_of(node: ast.expr, frame: FrameType) -> _Loop:
    if isinstance(node, ast.NamedExpr):
        return _length_of(node.value, frame)
    if isinstance(node, ast.Call) and _called(node) in _KEEPING_THE_LENGTH and node.args:
        return _length_of(node.args[0], frame)
    try:
        if isinstance(node, ast.Call) and _called(node) in ("range", "trange"):
            return _Loop(len(range(*(_value_of(each, frame) for each in node.args))), False)
        value = _value_of(node, frame)
        value = getattr(value, "iterable", value)  # of a progress bar
        if isinstance(value, range) or not isinstance(value.dataset, IterableDataset):
            return _Loop(len(value), is_loader=not isinstance(value, range))
    except Exception:  # a name may be gone, or a loader may have no length
        raise _Unknown from None
    raise _Unknown


def _value_of(node: ast.expr, frame: FrameType) -> Any:
    """Only arithmetic on names is worked out again, since that has no effect."""
    for part in ast.walk(node):
        is_harmless = isinstance(part, ast.Call) and _called(part) in _HARMLESS_CALLS
        if isinstance(part, ast.expr) and not (is_harmless or isinstance(part, _HARMLESS)):
            raise _Unknown
    code = compile(ast.Expression(node), "<length>", "eval")
    return eval(code, frame.f_globals, locals_of(frame))
