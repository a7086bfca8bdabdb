"""Time and memory by the parts of a model, for `profile=true`."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sweep.records.record import ModuleCost
from sweep.speed.structure import has_forward, is_in_a_backward_pass
from sweep.trial.memory.meters import tensor_bytes
from sweep.trial.stopwatch import synchronize
from sweep.trial.timeline import Timeline

_REST = "(the rest, with the loss and its gradient)"
_OUTSIDE = "outside"  # neither in the forward nor in the backward pass


def _parts(module: nn.Module, layers: set[nn.Module], path: str) -> Iterator[tuple[str, nn.Module]]:
    """The layers, and the largest modules beside them. The layers of one list share a name."""
    for name, child in module.named_children():
        if child in layers:
            yield f"{path}*", child
        elif layers & set(child.modules()) or not has_forward(child):
            yield from _parts(child, layers, f"{path}{name}.")
        elif not isinstance(child, torch.jit.ScriptModule):  # which takes no hooks
            yield f"{path}{name}", child


class ModuleCosts:
    """A part's backward pass lasts from the arrival of its output's gradient to the next part's."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], device: torch.device) -> None:
        self._model, self._device = model, device
        self._parts = list(_parts(model, set(layers), ""))
        self._timeline, self._current = Timeline(device), _REST
        self._saved: Counter[str] = Counter()
        self._known: set[int] = set()  # the storages that have been counted
        self._passes, self._is_in_backward = 0, False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._forget()
        with contextlib.ExitStack() as hooks:
            for name, part in self._parts:
                hooks.enter_context(
                    part.register_forward_pre_hook(functools.partial(self._in, name))
                )
                hooks.enter_context(part.register_forward_hook(functools.partial(self._out, name)))
            hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, lambda x: x))
            yield
        self._timeline.mark(_OUTSIDE)
        synchronize(self._device)

    def _forget(self) -> None:
        self._known = {each.data_ptr() for each in self._model.parameters() if _is_plain(each)}

    def _in(self, name: str, *_: Any) -> None:
        if not is_in_a_backward_pass():
            self._current = name
            self._timeline.mark(f"forward {name}")

    def _out(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        self._in(_REST)
        outputs = [each for each in tree_leaves(output) if _is_plain(each) and each.grad_fn]
        if outputs and not is_in_a_backward_pass():
            outputs[0].register_hook(functools.partial(self._backward, name))

    def _backward(self, name: str, gradient: Tensor) -> None:
        self._timeline.mark(f"backward {name}")
        if not self._is_in_backward:
            self._is_in_backward = True
            torch.autograd.Variable._execution_engine.queue_callback(self._backward_ended)

    def _backward_ended(self) -> None:
        self._timeline.mark(_OUTSIDE)
        self._passes, self._is_in_backward = self._passes + 1, False
        self._forget()

    def _save(self, tensor: Tensor) -> Tensor:
        if (
            _is_plain(tensor)
            and (storage := tensor.untyped_storage()).data_ptr() not in self._known
        ):
            self._known.add(storage.data_ptr())
            self._saved[self._current] += storage.nbytes()
        return tensor.detach()

    def costs(self) -> list[ModuleCost]:
        if not self._passes:
            return []
        seconds, weights = self._timeline.by_phase(self._passes), Counter[str]()
        counted: set[int] = set()  # a tied weight counts for the first part that has it
        for name, part in self._parts:
            weights[name] += tensor_bytes(p for p in part.parameters() if id(p) not in counted)
            counted.update(map(id, part.parameters()))
        return [
            ModuleCost(
                name=name,
                forward_seconds=seconds.get(f"forward {name}", 0.0),
                backward_seconds=seconds.get(f"backward {name}", 0.0),
                weights_bytes=weights[name],
                saved_bytes=self._saved[name] // self._passes,
            )
            for name in (*weights, _REST)
            if f"forward {name}" in seconds
        ]


def _is_plain(value: Any) -> bool:
    """Not sharded or sparse, and not the fused loss's stand-in for its logits."""
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
