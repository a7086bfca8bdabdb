"""Wait until the script calls its model. Then change it, and hand its steps to an observer."""

import atexit
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from sweep.script import link
from sweep.script.adopted import Adopted, Observing, ScriptEnded
from sweep.script.finding import find_model, holds
from sweep.script.patching import around
from sweep.script.probe.steps import follow_steps
from sweep.script.steps.real_run import follow_real_run
from sweep.script.steps.trial import run_trial
from sweep.script.steps.watcher import Step, Watcher

_OBSERVERS: dict[str, Callable[[Adopted], Observing]] = {
    "trial": run_trial,
    "train": follow_real_run,
    "gradients": follow_steps,
    "noise": follow_steps,
}


def optimizer_made(optimizer: torch.optim.Optimizer) -> None:
    _training().add(optimizer)


@contextlib.contextmanager
def _our_own_work() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        link.give_up(error)


class _Training:
    def __init__(self) -> None:
        self._waiting: list[weakref.ref[torch.optim.Optimizer]] = []
        self._stop_waiting: Callable[[], None] | None = None
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._adopted: Adopted | None = None  # until its first backward pass
        self._observing: Observing | None = None
        self._watcher = Watcher(self._backward, self._tell)
        link.channel().enter("the script's start, before its first optimizer step")
        # A script that compiles its whole step calls its model only inside the compiler.
        torch._dynamo.on_compile_start(lambda *_: self._adopt(None, compiles_a_function=True))
        atexit.register(self._script_ended)

    def add(self, optimizer: torch.optim.Optimizer) -> None:
        self._waiting.append(weakref.ref(optimizer))
        if self._stop_waiting is None:
            self._stop_waiting = around(nn.Module, "__call__", self._call)

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for reference in self._waiting if (optimizer := reference()) is not None]

    def _parameters(self) -> list[torch.Tensor]:
        groups = (group for optimizer in self._optimizers() for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]]

    def _call(
        self, original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        if self._stop_waiting and holds(module, set(map(id, self._parameters()))):
            self._adopt(module)
        return original(module, *args, **kwargs)

    def _adopt(self, called: nn.Module | None, compiles_a_function: bool = False) -> None:
        if self._stop_waiting is None:
            return
        self._stop_waiting()
        optimizers, parameters = self._optimizers(), self._parameters()
        self._stop_waiting, self._waiting = None, []
        if not parameters:
            return
        with _our_own_work(), torch.inference_mode(False):
            found = find_model(parameters, called)
            if any(entry in self._seen for entry in found.entries):  # only its optimizer is new
                return
            self._seen.update(found.entries)
            self._adopted = Adopted(
                found,
                optimizers,
                self._watcher,
                compiles_a_function=compiles_a_function,
                is_first=self._observing is None,
            )
            if self._observing is None:  # a later model, as in cross-validation, is only changed
                self._observing = _OBSERVERS[link.order().kind](self._adopted)
                next(self._observing)

    def _backward(self, losses: Any) -> None:
        self._adopt(None)
        if self._adopted is not None:
            with _our_own_work():
                self._adopted.verify(losses)
            self._adopted = None

    def _tell(self, step: Step) -> None:
        if self._observing is not None:
            with _our_own_work(), contextlib.suppress(StopIteration):
                self._observing.send(step)

    def _script_ended(self) -> None:
        if self._observing is not None:
            with _our_own_work(), contextlib.suppress(StopIteration, ScriptEnded):
                self._observing.throw(ScriptEnded())


_training = functools.cache(_Training)
