"""Sample which line of the user's code the main thread is in, and what it does there."""

import contextlib
import signal
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

import torch

from sweep.trial.state.references import is_users_code

Line = tuple[str, int]
_INTERVAL_SECONDS = 0.001
# What a call from the user's line into a library means, by the library's file or its function.
_TRAINING = ("torch/nn/modules/module.py", "torch/autograd/", "torch/optim/", "torch/amp/")
_ALSO_TRAINING = ("clip_grad_norm_", "clip_grad_value_")
_LOADING = ("torch/utils/data/",)
_BY_FUNCTION = {"synchronize": "wait", "empty_cache": "empty_cache"}


class Place(NamedTuple):
    """`doing` is one of these:

    data: the line makes an example or a batch for a loader.
    loader: it waits for a loader, or runs a library's data set.
    training: it calls a module, a backward pass or an optimizer.
    model: it is part of one of those.
    loss: it runs between a call of the model and its backward pass.
    wait, empty_cache: it calls that function of torch's.
    other: none of these.
    """

    line: Line
    doing: str


class Sampler:
    """A signal's handler runs only once a call into native code has returned.

    So each sample stands for the time since the one before.

    Attributes:
        seconds: By place.
        idle_seconds: Of those, the seconds in which the device had nothing left to do.
        below: For each line, the seconds in which it was anywhere on the stack.
        steps_with: For each place, how many of the added steps had it.
    """

    def __init__(
        self,
        idle_part: Callable[[float], float] = lambda seconds: seconds,
        in_loss: Callable[[], bool] = lambda: False,
    ) -> None:
        self._idle_part, self._in_loss = idle_part, in_loss
        self.steps_with: Counter[Place] = Counter()
        self.restart()

    def restart(self) -> None:
        self.seconds: Counter[Place] = Counter()
        self.idle_seconds: Counter[Place] = Counter()
        self.below: Counter[Line] = Counter()
        self._latest, self._is_sampling = time.perf_counter(), False

    def add(self, other: "Sampler") -> None:
        """`other` has sampled one step."""
        self.steps_with.update(list(other.seconds))
        for name in ("seconds", "idle_seconds", "below"):
            getattr(self, name).update(dict(getattr(other, name)))  # it may be sampling

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # A signal may arrive within compiled code, and the compiler would trace its handler too.
        handler = signal.signal(signal.SIGALRM, torch.compiler.disable(self._sample))
        signal.siginterrupt(signal.SIGALRM, False)
        timer = signal.setitimer(signal.ITIMER_REAL, _INTERVAL_SECONDS, _INTERVAL_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)

    def _sample(self, _: int, frame: FrameType | None) -> None:
        if self._is_sampling:
            return
        self._is_sampling, seconds = True, time.perf_counter() - self._latest
        stack = [each for each, _ in traceback.walk_stack(frame)]
        own = [place for place, each in enumerate(stack) if is_users_code(each.f_code)]
        if own:
            inner, outer = stack[: own[0]], stack[own[0] + 1 :]
            place = Place(line_of(stack[own[0]]), self._doing(inner, outer))
            self.seconds.update({place: seconds})
            self.idle_seconds.update({place: self._idle_part(seconds)})
            self.below.update(dict.fromkeys((line_of(stack[each]) for each in own), seconds))
        self._latest, self._is_sampling = time.perf_counter(), False

    def _doing(self, inner: list[FrameType], outer: list[FrameType]) -> str:
        names = [each.f_code.co_name for each in inner]
        if _any_in(outer, _LOADING):
            return "data"
        if _any_in(inner, _LOADING):
            return "loader"
        if names and names[-1] in _BY_FUNCTION:
            return _BY_FUNCTION[names[-1]]
        if _any_in(inner, _TRAINING) or set(names) & set(_ALSO_TRAINING):
            return "training"
        # Lightning runs the user's whole step inside the optimizer's.
        if _any_in(outer, _TRAINING[:2]) or _any_in(outer[:1], _TRAINING):
            return "model"
        return "loss" if self._in_loss() else "other"


def line_of(frame: FrameType) -> Line:
    return frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno


def _any_in(frames: list[FrameType], files: tuple[str, ...]) -> bool:
    return any(part in each.f_code.co_filename for each in frames for part in files)
