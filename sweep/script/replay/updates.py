"""Replay the update of a small model's fused optimizer, as one graph for each parameter group.

The optimizer's `step` still runs, with its hooks and its closure. Where it collects a group's
tensors, the graph is replayed, and it finds none left to update.
"""

import inspect
import sys
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sweep.base.undo import Undo
from sweep.script.replay.cuda import Cuda
from sweep.trial.stopwatch import note_recording

_RECORDABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
# Gradients move from step to step, so a graph reads copies. For more weights than this, the copies
# would cost the GPU more than the host saves.
_MOST_BYTES = 2**25
_STEPS_BEFORE_RECORDING = 2  # with the same options; some schedules move the momentum in each step
_MOST_RECORDINGS = 32


class _Update:
    """It holds the memory that its graph uses, so that no other tensor can get that address."""

    def __init__(
        self, optimizer: Any, group: dict[str, Any], weights: list[Tensor], cuda: Cuda
    ) -> None:
        self._rate, self._rate_now = torch.zeros((), dtype=torch.float32, device=cuda.device), 0.0
        self._gradients = list(map(torch.zeros_like, weights))
        self._copy = copy = object.__new__(type(optimizer))
        copy.state, copy.defaults = {}, optimizer.defaults
        for weight, gradient in zip(weights, self._gradients, strict=True):
            (alias := weight.detach()).grad = gradient
            copy.state[alias] = {k: v.detach() for k, v in _state_of(optimizer, weight).items()}
        copy.param_groups = [
            group | {"params": [*copy.state], "lr": self._rate, "capturable": True}
        ]
        sizes = list(map(len, copy.state.values()))
        with cuda.recording_an_update() as self._graph:
            inspect.unwrap(type(optimizer).step)(copy)
        if sizes != list(map(len, copy.state.values())):
            raise RuntimeError("It makes the optimizer's state, which each replay would make anew.")

    def replay(self, gradients: list[Any], rate: float) -> None:
        if rate != self._rate_now:
            self._rate_now = rate
            self._rate.fill_(rate)
        torch._foreach_copy_(self._gradients, gradients)
        self._graph.replay()


@dataclass
class _Group:
    key: Any = None  # what a graph would keep: options, shapes and addresses
    steps: int = 0  # in a row with that key
    update: _Update | None = None


class UpdateReplayer:
    """It stands in for an optimizer's `_init_group`. `replays` counts the groups' updates."""

    def __init__(self, optimizer: Any, cuda: Cuda) -> None:
        self._optimizer, self._cuda = weakref.ref(optimizer), cuda
        self._step = inspect.unwrap(type(optimizer).step).__code__
        self._groups = defaultdict[int, _Group](_Group)  # by their places
        self._recorded = self.replays = 0

    def __call__(self, group: dict[str, Any], *lists: Any, **named: Any) -> Any:
        optimizer: Any = self._optimizer()
        # The compiler calls this too, when a script compiles its update.
        is_in_step = not torch.compiler.is_compiling() and sys._getframe(1).f_code is self._step
        if is_in_step and group.get("fused") and self._replay(optimizer, group):
            return False
        return type(optimizer)._init_group(optimizer, group, *lists, **named)

    def _replay(self, optimizer: Any, group: dict[str, Any]) -> bool:
        weights = [each for each in group["params"] if each.grad is not None]
        options = [group.get(name) for name in optimizer.defaults if name not in ("lr", "betas")]
        options += group.get("betas", ())
        # A loss scaler may hand the kernel its scale, in a new tensor for each step.
        varying = *options, group["lr"], getattr(optimizer, "found_inf", None)
        if any(isinstance(each, Tensor) for each in varying) or self._cuda.is_recording():
            return False
        states = [each for weight in weights for each in _state_of(optimizer, weight).values()]
        shapes = [each.shape for each in weights]
        key = options, shapes, list(map(Tensor.data_ptr, (*weights, *states)))
        place = next(place for place, each in enumerate(optimizer.param_groups) if each is group)
        if (own := self._groups[place]).key != key:
            own = self._groups[place] = _Group(key)
        own.steps += 1
        if own.steps == _STEPS_BEFORE_RECORDING + 1 and weights:
            own.update = self._record(optimizer, group, weights)
        if own.update:
            own.update.replay([each.grad for each in weights], float(group["lr"]))
            self.replays += 1
        return bool(own.update)

    def _record(
        self, optimizer: Any, group: dict[str, Any], weights: list[Tensor]
    ) -> _Update | None:
        if self._recorded >= _MOST_RECORDINGS or not _suits(optimizer, self._cuda.device):
            return None
        self._recorded += 1
        note_recording()
        try:
            return _Update(optimizer, group, weights, self._cuda)
        except RuntimeError:  # as when memory runs out; the eager update raises any other too
            return None


def _state_of(optimizer: Any, weight: Tensor) -> dict[str, Tensor]:
    """A script may keep notes of its own there."""
    return {k: v for k, v in optimizer.state.get(weight, {}).items() if type(v) is Tensor}


def _suits(optimizer: Any, device: torch.device) -> bool:
    """Not fp64, since a graph reads its learning rate in fp32."""
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    kinds = {(type(each), each.device, each.dtype is torch.float64) for each in weights}
    if type(optimizer) not in _RECORDABLE or kinds != {(nn.Parameter, device, False)}:
        return False
    return sum(each.nbytes for each in weights if each.requires_grad) <= _MOST_BYTES


def replay_updates(optimizer: Any, cuda: Cuda, undo: Undo) -> UpdateReplayer | None:
    if not _suits(optimizer, cuda.device):
        return None
    optimizer._init_group = replayer = UpdateReplayer(optimizer, cuda)
    undo.callback(delattr, optimizer, "_init_group")
    return replayer
