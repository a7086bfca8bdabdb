"""Wait until the script calls its model. Then change it, and hand its steps to an observer.

Once an order has its result, the changes are taken back, and the script waits for the next order.
A plain loop waits at the end of a step. A trainer is left by an exception, and begins again.
"""

import atexit
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.data import IterableDataset

from sweep.base.errors import Unsupported
from sweep.script import link
from sweep.script.finding import Found, find_model, holds
from sweep.script.loaders.watching import LOADER_KEYS, LOADERS
from sweep.script.patching import around
from sweep.script.probe.data import make_data_repeatable
from sweep.script.probe.steps import follow_steps
from sweep.script.script_model import Observing, ScriptEnded, ScriptModel
from sweep.script.seeing.watcher import Step, Watcher
from sweep.script.stages import STAGES
from sweep.script.steps.epoch_ends import time_epoch_ends
from sweep.script.steps.real_run import follow_real_run
from sweep.script.steps.trial import run_trial
from sweep.speed.update.fused import can_fuse, fuse
from sweep.trial.failures import spares_the_process
from sweep.trial.memory.meters import release_memory

T = TypeVar("T")
_OBSERVERS: dict[str, Callable[[ScriptModel], Observing]] = {
    "trial": run_trial,
    "train": follow_real_run,
    "epochs": time_epoch_ends,
    "gradients": follow_steps,
    "noise": follow_steps,
}


class _OrderDone(BaseException):
    """It unwinds a trainer, which would catch an `Exception`."""


class Training:
    def __init__(self) -> None:
        self._optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._waiting: list[weakref.ref[torch.optim.Optimizer]] = []
        self._stop_waiting: Callable[[], None] | None = None
        self._watcher, self._device = Watcher(self._backward, self._tell), torch.device("cpu")
        self._is_in_trainer = False
        self._awaits_lazy_weights = self._has_awaited_them = False
        self._begin_order()
        # A script that compiles its whole step calls its model only inside the compiler.
        torch._dynamo.on_compile_start(lambda *_: self._attach(None, compiles_a_function=True))
        atexit.register(self._script_ended)

    def _begin_order(self) -> None:
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._left_alone: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers of later models
        self._unverified: ScriptModel | None = None  # until its first backward pass
        self._switchable: ScriptModel | None = None  # the model, if another order may follow on it
        self._observing: Observing | None = None
        STAGES.steps, self._is_done = 0, False
        self._watcher.begin_order()
        link.channel().enter("the script's start, before its first optimizer step")

    def add(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizers[optimizer] = None
        self._waiting.append(weakref.ref(optimizer))
        self._wait_for_a_call()

    def _wait_for_a_call(self) -> None:
        if self._stop_waiting is None:
            self._stop_waiting = around(nn.Module, "__call__", self._call)

    def _new_optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for reference in self._waiting if (optimizer := reference()) is not None]

    def _parameters(self) -> list[torch.Tensor]:
        groups = (group for optimizer in self._new_optimizers() for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]]

    def _call(
        self, original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        if self._stop_waiting and holds(module, set(map(id, self._parameters()))):
            self._attach(module)
        return original(module, *args, **kwargs)

    def _attach(self, called: nn.Module | None, compiles_a_function: bool = False) -> None:
        if self._stop_waiting is None or self._is_done:
            return
        self._stop_waiting()
        if not self._has_awaited_them and any(map(nn.parameter.is_lazy, self._parameters())):
            # Lazy layers make their weights in their first call, so that step runs untouched.
            self._stop_waiting, self._awaits_lazy_weights = None, True
            return
        self._has_awaited_them = False
        is_first = not self._seen
        if is_first and link.order().number:
            release_memory(self._device)
        optimizers, parameters = self._new_optimizers(), self._parameters()
        self._stop_waiting, self._waiting = None, []
        if not parameters:
            return
        with self._our_own_work(), torch.inference_mode(False):
            found = find_model(parameters, called)
            if any(entry in self._seen for entry in found.entries):  # only its optimizer is new
                _fuse_if_asked(optimizers)
                return
            if not STAGES.gets_the_settings(_kind_of(found, optimizers), compiles_a_function):
                self._leave_alone(found, optimizers)
                return
            self._seen.update([found.model, *found.entries])
            subject = self._unverified = ScriptModel(
                found,
                optimizers,
                self._watcher,
                compiles_a_function=compiles_a_function,
                is_first=is_first,
            )
            if link.order().may_go_on and subject.totals.ranks == 1 and not compiles_a_function:
                self._switchable, self._device = subject, subject.device
            subject.change()
            if is_first:  # a later model, as in cross-validation, is only changed
                self._observing = _OBSERVERS[link.order().kind](subject)
                next(self._observing)

    def _leave_alone(self, found: Found, optimizers: Sequence[Any]) -> None:
        """The settings may not suit a later model, such as a linear probe, and were not proved."""
        self._left_alone.update(optimizers)
        if link.spec().turned_on or not link.spec().leaves("precision"):
            message = f"A later model of the script ({found.name}) is left as it is."
            link.channel().warn("unused_setting", message)

    def _backward(self, losses: Any) -> None:
        self._attach(None)
        if subject := self._unverified:
            self._unverified = None
            # A real run must not end because a later model has no use for a setting.
            is_late = link.order().kind == "train" and STAGES.has_begun
            with self._our_own_work(), contextlib.suppress(*[Unsupported] * is_late):
                subject.verify(losses)

    def _tell(self, step: Step) -> None:
        STAGES.step_ended()
        if link.order().kind == "train" and self._watcher.optimizer in self._left_alone:
            step.is_usual, step.activities = False, {"another model"}
        if self._awaits_lazy_weights:
            self._awaits_lazy_weights, self._has_awaited_them = False, True
            torch._dynamo.reset_code_caches()  # what it has compiled would not notice our changes
            self._wait_for_a_call()
        if self._observing is not None and self._resume(self._observing.send, step):
            self._finish({"status": "ok"})
        if self._is_done:
            loader = list(map(link.given, LOADER_KEYS))
            self._next_order()
            if _trains_on_a_stream() and loader != list(map(link.given, LOADER_KEYS)):
                link.give_up(RuntimeError("A stream cannot get other loader settings in mid-run."))
            LOADERS.repeat()

    def _resume(self, resume: Callable[[Any], None], value: Any) -> bool:
        """Whether the observer has ended with a result."""
        with self._our_own_work():
            try:
                resume(value)
            except (StopIteration, ScriptEnded) as end:
                self._observing = None
                return bool(getattr(end, "value", False))
        return False

    def _script_ended(self) -> None:
        """The status is left to the exit status, since the script may have failed."""
        self._switchable = None
        has_result = self._observing and self._resume(self._observing.throw, ScriptEnded())
        if link.order().kind in ("trial", "train"):
            if STAGES.steps:
                link.channel().send(all_steps_seen=STAGES.steps)
        elif has_result:
            link.channel().send(has_result=True)

    @contextlib.contextmanager
    def _our_own_work(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (self._can_go_on() and spares_the_process(fields := link.failure(error))):
                link.give_up(error)
            self._finish(fields)

    def _restarts_its_trainer(self) -> bool:
        return bool(self._is_in_trainer and self._switchable and self._switchable.trainer)

    def _can_go_on(self) -> bool:
        """Where lengths vary, a plain loop's next trial needs the same batches again."""
        if not self._switchable or self._restarts_its_trainer():
            return bool(self._switchable)
        order = link.order()
        if self._watcher.rhythm.has_grown or order.ragged_epoch:
            return False
        script = self._switchable.facts.script
        lengths_vary = script and script.untimed_steps
        can_repeat = LOADERS.training and not _trains_on_a_stream()
        return not _trains_on_a_stream() if order.is_probe else bool(can_repeat or not lengths_vary)

    def _finish(self, fields: dict[str, Any]) -> None:
        link.channel().send(**fields, goes_on=(goes_on := self._can_go_on()))
        if not goes_on:
            return
        restarts = self._restarts_its_trainer()
        self._observing = self._unverified = self._switchable = None
        self._watcher.timeline = self._watcher.listener = None
        self._is_done = True
        if restarts:
            raise _OrderDone
        link.undo.close()

    def _next_order(self) -> None:
        link.undo.close()
        link.await_order()
        counters.clear()
        self._begin_order()
        if link.order().is_probe:
            make_data_repeatable()
        self._waiting = []
        for optimizer in list(self._optimizers):
            self.add(optimizer)

    def repeat(self, train: Callable[[], T], begin_again: Callable[[], None]) -> T:
        """Run a trainer's `train` once for each order, with `begin_again` before each later one."""
        while True:
            self._is_in_trainer = True
            try:
                with contextlib.suppress(_OrderDone):
                    return self._train(train)
            finally:
                self._is_in_trainer = False
            self._next_order()
            self._watcher.reset()
            LOADERS.reset()
            begin_again()

    def _train(self, train: Callable[[], T]) -> T:
        try:
            result = train()
        except Exception as error:
            if self._restarts_its_trainer() and spares_the_process(fields := link.failure(error)):
                self._finish(fields)
            raise
        is_long = self._restarts_its_trainer() and STAGES.has_begun
        if is_long and self._observing and self._resume(self._observing.throw, ScriptEnded()):
            self._finish({"status": "ok"})
        return result


def _fuse_if_asked(optimizers: Sequence[Any]) -> None:
    if "optimizer.fused" in link.spec().turned_on and all(map(can_fuse, optimizers)):
        for optimizer in optimizers:
            fuse(optimizer, True, link.undo_of_settings())


def _kind_of(found: Found, optimizers: Sequence[Any]) -> object:
    """Settings that apply to one model apply to all of its kind, as in cross-validation."""
    return found.signature(), tuple(map(type, found.roots)), all(map(can_fuse, optimizers))


def _trains_on_a_stream() -> bool:
    return bool(LOADERS.training and isinstance(LOADERS.training.dataset, IterableDataset))


training = functools.cache(Training)
