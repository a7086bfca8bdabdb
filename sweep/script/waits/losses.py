"""Let a script read its loss while the GPU is still in the backward pass or the update.

`loss.item()` waits for all that has been queued, and the GPU then stands idle until the host has
begun the next step. But a loss is known before its backward pass, so another stream can read it.
"""

import itertools
import re
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sweep.base.undo import Undo
from sweep.script.patching import around
from sweep.script.waits.copies import OwnCopies, is_on_the_default_stream
from sweep.speed.structure import replace_tensor_methods
from sweep.trial.state.user_code import users_code_has

_MOST_NODES = 32  # behind a loss; its terms, and the loss before any scaling, are among them
_MOST_DETACHED = 16
# In an autograd node's metadata: the version that its result had when a backward pass began.
_VERSION = "stepsweep: version"
# Such code may count on a read to end all work, to keep its streams apart or to read its events.
_NEEDS_ITS_WAITS = re.compile(rb"Stream\(|\.elapsed_time\(")


class KnownValues:
    """The scalars that went into a backward pass, and have not been changed since."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._detached: deque[tuple[weakref.ref[Tensor], dict[str, Any]]] = deque(
            maxlen=_MOST_DETACHED
        )

    def add(self, loss: Any) -> None:
        """Call this as its backward pass begins. Its terms count if they were never changed."""
        if (notes := self._notes_of(loss)) is None or loss.grad_fn is None:
            return
        notes.setdefault(_VERSION, loss._version)
        nodes = [loss.grad_fn]
        for node in itertools.islice(nodes, _MOST_NODES):
            node.metadata.setdefault(_VERSION, 0)
            nodes += [earlier for earlier, _ in node.next_functions[:_MOST_NODES] if earlier]

    def add_detached(self, detached: Tensor, source: Tensor) -> None:
        if (notes := self._notes_of(source)) is not None:
            self._detached.append((weakref.ref(detached), notes))

    def discard(self, tensor: Tensor) -> None:
        if (notes := self._notes_of(tensor)) is not None:
            notes[_VERSION] = None

    def __contains__(self, tensor: Tensor) -> bool:
        notes = self._notes_of(tensor)
        return notes is not None and notes.get(_VERSION) == tensor._version

    def _notes_of(self, tensor: Any) -> dict[str, Any] | None:
        # Asking a view for its node may raise.
        if type(tensor) is not Tensor or tensor.dim() or tensor._is_view():
            return None
        if tensor.grad_fn and tensor.device == self._device:
            return tensor.grad_fn.metadata  # type: ignore[return-value, unused-ignore]
        return next((notes for each, notes in self._detached if each() is tensor), None)


class _Data:
    """`Tensor.data`, through which a tensor can change without a new version."""

    def __init__(self, known: KnownValues) -> None:
        self._original: Any = Tensor.data
        self._known = known

    @torch.compiler.disable
    def __get__(self, tensor: Tensor | None, owner: Any = None) -> Any:
        if tensor is not None:
            self._known.discard(tensor)
        return self._original.__get__(tensor, owner)

    @torch.compiler.disable
    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        self._known.discard(tensor)
        self._original.__set__(tensor, value)


def follow_losses(device: torch.device, on_backward: Callable[[], bool], undo: Undo) -> KnownValues:
    """`on_backward` is called before each backward pass, and says whether its loss may count."""
    known, original_detach = KnownValues(device), Tensor.detach

    def backward(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if on_backward():
            known.add(tensors)
        return original(tensors, *args, **kwargs)

    def detach(tensor: Tensor) -> Tensor:
        known.add_detached(detached := original_detach(tensor), tensor)
        return detached

    undo.callback(around(torch.autograd, "backward", torch.compiler.disable(backward)))
    replace_tensor_methods(undo, detach=torch.compiler.disable(detach))
    undo.set(Tensor, data=_Data(known))
    return known


def read_losses_early(device: torch.device, own_copies: OwnCopies, undo: Undo) -> None:
    if users_code_has(_NEEDS_ITS_WAITS):
        return
    backward_began, streams = torch.cuda.Event(), list[torch.cuda.Stream]()
    default_stream = torch.cuda.default_stream(device)

    def on_backward() -> bool:
        if own_copies.use_other_streams or not is_on_the_default_stream(device):
            return False
        backward_began.record(default_stream)
        own_copies.may_be_running = False  # each read waits for those so far
        return True

    def early(read: Callable[..., Any]) -> Callable[..., Any]:
        def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            is_tracked = read is Tensor.cpu and tensor.requires_grad  # autograd notes the stream
            must_wait = own_copies.may_be_running or own_copies.use_other_streams
            if tensor not in known or is_tracked or must_wait:
                return read(tensor, *args, **kwargs)
            if not streams:  # not sooner, so that the meter can tell what streams take
                streams.append(torch.cuda.Stream(device))
            streams[0].wait_event(backward_began)
            with torch.cuda.stream(streams[0]):
                return read(tensor, *args, **kwargs)

        return torch.compiler.disable(call)

    known = follow_losses(device, on_backward, undo)
    reads = Tensor.item, Tensor.__float__, Tensor.cpu
    replace_tensor_methods(undo, **{each.__name__: early(each) for each in reads})
