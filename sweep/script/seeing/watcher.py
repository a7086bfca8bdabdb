"""See the script's steps: its calls of the model, its backward passes and its optimizers."""

import math
import statistics
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from sweep.script import saving
from sweep.script.loaders.counts import Counted, count, first_tensor
from sweep.script.loaders.watching import LOADERS, Stream
from sweep.script.patching import around
from sweep.script.seeing.rhythm import Inference, Rhythm
from sweep.speed.structure import Forward, wrap_forward
from sweep.trial.stopwatch import compiled_graphs
from sweep.trial.timeline import Moment, Timeline

# Evaluating or saving counts as a part of training if this many steps before had it too.
_STEPS_BEFORE_ROUTINE = 2
# If another optimizer steps this often while the first does not, a new training has begun.
_STEPS_TO_TAKE_OVER = 16
# An activity. For a new shape, kernels are loaded, timed or compiled once.
FIRST_SHORT_BATCH = "the first short batch"
# Workers start anew with each epoch. Every trial times some starts of epochs shorter than this.
# Those of longer ones would fall into a few trials by chance, so they are timed apart.
_LONG_EPOCH_SECONDS = 1.0
_RECENT_STEPS = 9  # their median is the time of a step


@dataclass(eq=False)
class Step:
    """From the end of one update to the end of the next."""

    start: Moment
    end: Moment | None = None
    batches: list[list[Counted]] = field(default_factory=list)  # from each training data set
    inputs: list[Counted] = field(default_factory=list)  # of the model, for each backward pass
    calls: int = 0  # of the model, in training
    inference: Inference = field(default_factory=Inference)
    backward_passes: int = 0
    losses: list[Tensor] = field(default_factory=list)
    activities: set[str] = field(default_factory=set)  # such as "evaluation" or "saving"
    is_usual: bool = True  # False: it has an activity that other steps lack, and is not timed
    compiled: bool = False
    learning_rate: float = 0.0

    @property
    def seconds(self) -> float:
        assert self.end is not None
        return self.end.since(self.start)

    @property
    def loss(self) -> float | None:
        """The sum of what the script passed to `backward`, before any loss scaling."""
        return sum(float(loss) for loss in self.losses) if self.losses else None


def _kept(loss: Tensor) -> Tensor:
    """The mean from `mse_loss` and its kin still holds the memory of every element's loss."""
    loss = loss.detach()
    is_plain = type(loss) is Tensor and torch._C._has_storage(loss)
    return loss.clone() if is_plain and loss.untyped_storage().nbytes() > loss.nbytes else loss


class Listener:
    def before_backward(self) -> None: ...
    def after_backward(self) -> None: ...
    def before_update(self, optimizer: Any) -> None: ...
    def after_update(self, optimizer: Any) -> None: ...


class Watcher:
    """It calls `on_backward` with each loss before its pass, and `on_step` after each update.

    Attributes:
        timeline: If set, it is told of each phase.
        listener: If set, it is told before and after each backward pass and each update.
        steps: How many have ended in this process.
        rhythm: How its steps differ from each other.
        scaler: The loss scaler that the script last used.
        optimizer: The first optimizer to step. Others belong to its step, as in a GAN.
    """

    def __init__(self, on_backward: Callable[[Any], None], on_step: Callable[[Step], None]) -> None:
        self._on_backward, self._on_step = on_backward, on_step
        self._device = torch.device("cpu")
        self._updates = self.steps = 0
        self._has_had_a_short_batch = False  # under the present settings
        self.scaler: Any = None
        self.reset()
        # In a training step that the script compiles, the compiler must pass these by.
        hidden = torch.compiler.disable
        register_optimizer_step_pre_hook(hidden(self._before_update))
        register_optimizer_step_post_hook(hidden(self._after_update))
        around(torch.autograd, "backward", hidden(self._backward))
        around(torch.amp.GradScaler, "scale", hidden(self._scale))
        around(torch.amp.GradScaler, "step", hidden(self._scaled_update))
        saving.listeners.append(lambda: self._step.activities.add("saving"))

    def reset(self) -> None:
        """Forget the steps so far, of which the last may have been cut off."""
        self._step, self._graphs = Step(Moment(self._device)), compiled_graphs()
        self._earlier: deque[set[str]] = deque(maxlen=_STEPS_BEFORE_ROUTINE)
        self._host_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._depth: Counter[str] = Counter()  # of calls that may nest; the outermost counts
        self._lead: Callable[[], Any] = lambda: None
        self._others: Counter[int] = Counter()
        self._first_called: int | None = None  # the id of a module, since the last backward pass
        self._unscaled, self.rhythm = list[Tensor](), Rhythm()
        self.timeline: Timeline | None = None
        self.listener: Listener | None = None
        if self.scaler:
            self.scaler._per_optimizer_states.clear()

    def begin_order(self) -> None:
        """Under other settings, a short batch needs its kernels anew."""
        self._has_had_a_short_batch = False

    @property
    def optimizer(self) -> Any:
        return self._lead()

    @property
    def unfinished_step(self) -> Step:
        return self._step

    @property
    def awaits_backward(self) -> bool:
        """Whether the model has been called since the latest backward pass."""
        return self._first_called is not None

    def restart(self, device: torch.device | None = None) -> None:
        """Have the current step start now, so that our own work before it is not timed."""
        self._device = device or self._device
        self._step.start, self._graphs = Moment(self._device), compiled_graphs()

    def listen(self, listener: Listener) -> None:
        """Lightning first calls its model within an update, which has begun by then."""
        self.listener = listener
        if self._depth["update"]:
            listener.before_update(self._updating())

    def forget_activities(self) -> None:
        """Leave out of the current step what we did ourselves."""
        self._step.activities.clear()
        LOADERS.forget_evaluation()

    def watch(self, modules: Iterable[nn.Module], *, eager_evaluation: bool) -> None:
        for module in modules:
            has_embedding = any(isinstance(part, nn.Embedding) for part in module.modules())
            wrap_forward(module, self._watching(has_embedding, eager_evaluation))

    def _watching(self, holds_tokens: bool, eager_evaluation: bool) -> Callable[[Forward], Forward]:
        def wrap(forward: Forward) -> Forward:
            def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling() or self._depth["model"] or self._depth["backward"]:
                    return forward(module, *args, **kwargs)
                self._called(module, [*args, kwargs], holds_tokens)
                self._depth["model"] += 1
                try:
                    if eager_evaluation and not self._suits_the_compiler([*args, *kwargs.values()]):
                        with torch.compiler.set_stance("force_eager"):
                            return forward(module, *args, **kwargs)
                    return forward(module, *args, **kwargs)
                finally:
                    self._depth["model"] -= 1

            return call

        return wrap

    def _suits_the_compiler(self, inputs: list[Any]) -> bool:
        """Compiling for evaluation and generation would cost more than it saves.

        An input that asks for its gradient is for a penalty, which needs a second backward pass.
        Compiled code has none.
        """
        tensors = (each for each in inputs if type(each) is Tensor)
        asks = any(each.requires_grad and each.is_leaf for each in tensors)
        return torch.is_grad_enabled() and not (asks and self._updates)

    def _called(self, module: nn.Module, inputs: list[Any], holds_tokens: bool) -> None:
        if not torch.is_grad_enabled() or not module.training:
            self._step.activities.add("evaluation")
        if not torch.is_grad_enabled():
            if not module.training:
                LOADERS.evaluation_ran()
            seen, first = self._step.inference, first_tensor(inputs)
            seen.calls += 1
            seen.largest = max(seen.largest, math.inf if first is None else first.numel())
            return
        self._step.calls += 1
        if self._first_called is None:
            self._first_called = id(module)
            self._step.inputs.append(count(inputs, None, holds_tokens=holds_tokens))
            self._mark("forward")
        elif self._first_called == id(module) and self._step.inputs:
            # An agent may act on a single state before it learns from a batch of them.
            calls = self._step.inputs[-1], count(inputs, None, holds_tokens=holds_tokens)
            self._step.inputs[-1] = max(calls, key=lambda each: each.samples or 0)

    def _mark(self, phase: str) -> None:
        if self.timeline is not None:
            self.timeline.mark(phase)

    def _scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        if isinstance(outputs, Tensor) and outputs.requires_grad:
            self._unscaled, self.scaler = [_kept(outputs)], scaler
        return original(scaler, outputs)

    def _backward(
        self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._depth["backward"]:  # reentrant checkpointing runs passes of its own
            return original(tensors, *args, **kwargs)
        self._on_backward(tensors)
        if isinstance(tensors, Tensor) and tensors.numel() == 1:
            self._step.losses += self._unscaled or [_kept(tensors)]
        self._unscaled, self._first_called = [], None
        self._step.backward_passes += 1
        LOADERS.backward_ran()
        if self.listener:
            self.listener.before_backward()
        self._mark("backward")
        self._depth["backward"] += 1
        try:
            result = original(tensors, *args, **kwargs)
        finally:
            self._depth["backward"] -= 1
        self._mark("data")  # unless an update follows
        if self.listener:
            self.listener.after_backward()
        return result

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if not self._depth["update"]:
            self._updating = weakref.ref(optimizer)
            if self.listener:
                self.listener.before_update(optimizer)
        self._depth["update"] += 1

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        self._depth["update"] -= 1
        if not self._depth["update"]:  # a subclass's step may call that of its parent
            if self.listener:
                self.listener.after_update(optimizer)
            self._updated(optimizer)

    def _scaled_update(
        self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Where gradients overflow, the scaler does not call the optimizer at all."""
        updates = self._updates
        result = original(scaler, optimizer, *args, **kwargs)
        if self._updates == updates:
            self._step.activities.add("skipped update")
            self._updated(optimizer)
        return result

    def _updated(self, optimizer: Any) -> None:
        self._updates += 1
        if self.timeline is not None and self.timeline.names[-1] == "data":
            self.timeline.names[-1] = "optimizer"
        self._others[id(optimizer)] += 1
        if self.optimizer is None or self._others[id(optimizer)] >= _STEPS_TO_TAKE_OVER:
            self._lead = weakref.ref(optimizer)
        if optimizer is self.optimizer:
            self._others.clear()
            self._end_step(optimizer)
        self._mark("data")

    def _end_step(self, optimizer: Any) -> None:
        step, self.steps = self._step, self.steps + 1
        step.end, stream = Moment(self._device), LOADERS.training
        self._host_seconds.append(step.end.host_seconds - step.start.host_seconds)
        step.batches, drew_from_others = LOADERS.take(step.backward_passes)
        if self.rhythm.step_ended(step.inference.is_rollout(step.inputs) and not drew_from_others):
            step.activities.discard("evaluation")
        elif drew_from_others:
            step.activities.add("evaluation")
        if not self._has_had_a_short_batch and LOADERS.has_a_short_one(step.batches):
            self._has_had_a_short_batch = True
            step.activities.add(FIRST_SHORT_BATCH)
        if stream and not step.activities and self._turns_a_long_epoch(stream, step):
            step.activities.add("the turn of an epoch")
        rate = optimizer.param_groups[0].get("lr")
        step.learning_rate = rate if isinstance(rate, float) else 0.0  # a tensor would wait
        step.is_usual = all(step.activities <= earlier for earlier in self._earlier)
        step.compiled = compiled_graphs() > self._graphs
        self._earlier.append(step.activities)
        self._step, self._graphs = Step(step.end), compiled_graphs()
        self._on_step(step)

    def _turns_a_long_epoch(self, stream: Stream, step: Step) -> bool:
        """`stream` fed the step before. If the script reads ahead, two steps in a row do."""
        if not (stream.has_ended and stream.settings["data.workers"] and step.batches):
            return False
        steps = stream.count / len(step.batches[-1])
        return steps * statistics.median(self._host_seconds) > _LONG_EPOCH_SECONDS
