"""One call of a model as two graphs, and the autograd node that stands for it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_flatten, tree_unflatten

from sweep.base.undo import Undo
from sweep.script.replay.cuda import Cuda
from sweep.script.replay.reads import Reads, is_plain
from sweep.speed.structure import nodes_behind
from sweep.trial.state.references import is_users_function

Call = Callable[[Sequence[Tensor]], Any]  # the model's forward, given the tensors of its inputs
Gradients = Sequence[Tensor | None]
_WARM_UPS = 2  # the first may compile or time kernels, and so may wait for the GPU


class CannotRecord(Exception):
    """Its message ends the sentence "It cannot be replayed, because ..."."""


@dataclass
class _Inner:
    """An autograd graph over leaves of our own, whose activations a replay fills anew.

    Its backward pass can run eagerly, or as `graph`, which reads `given` and writes `found`.
    """

    outputs: Sequence[Tensor]
    leaves: Sequence[Tensor]
    graph: Any = None
    given: Gradients = ()
    found: Gradients = ()

    def gradients(self, given: Gradients, create_graph: bool = False) -> Gradients:
        pairs = zip(self.outputs, given, strict=True)
        used = [pair for pair in pairs if pair[1] is not None]
        outputs, gradients = zip(*used, strict=True)
        options = {"retain_graph": True, "allow_unused": True, "create_graph": create_graph}
        # As the script's own passes run. In another thread, cuDNN would time its kernels again.
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(outputs, self.leaves, gradients, **options)

    def replayed(self, given: Gradients) -> Gradients | None:
        """None if other outputs have a gradient than those that it was recorded for."""
        if [each is None for each in given] != [each is None for each in self.given]:
            return None
        for ours, theirs in zip(_present(self.given), _present(given), strict=True):
            ours.copy_(theirs)
        self.graph.replay()
        # Copies, made by few kernels. Autograd would keep the graph's own buffers as `.grad`.
        copies = torch._foreach_mul(found, 1) if (found := _present(self.found)) else ()
        return _in_place_of(self.found, copies)


class _Bridge(torch.autograd.Function):
    """It joins an inner graph to the script's. `outer` are the tensors that its leaves stand for.

    Autograd keeps `token` for as long as a backward pass may still come.
    """

    @staticmethod
    def forward(ctx: Any, inner: _Inner, token: Tensor, *outer: Tensor) -> tuple[Tensor, ...]:
        ctx.inner, ctx.outer = inner, outer
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        copies = tuple(each.clone() for each in inner.outputs)
        pairs = zip(copies, inner.outputs, strict=True)
        ctx.mark_non_differentiable(*(copy for copy, own in pairs if not own.requires_grad))
        return copies

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        (token,), inner, outer = ctx.saved_tensors, ctx.inner, ctx.outer
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.inner, ctx.outer  # or a loss that the script keeps would hold their memory
        if not _present(given):
            return (None,) * (2 + len(inner.leaves))
        if not torch.is_grad_enabled():
            return None, None, *(inner.replayed(given) or inner.gradients(given))
        # A gradient penalty differentiates these gradients again.
        ours = [each.detach().requires_grad_() for each in _present(given)]
        found = inner.gradients(_in_place_of(given, ours), create_graph=True)
        second = _Inner(_present(found), [*inner.leaves, *ours])
        joined = _Bridge.apply(second, token, *outer, *_present(given))
        return None, None, *_in_place_of(found, joined)


class Recording:
    """`used` are the places, among the outputs' tensors, of those that get a gradient.

    Making one leaves the model's state and the random state as they were.
    """

    def __init__(
        self,
        model: nn.Module,
        call: Call,
        inputs: Sequence[Tensor],
        *,
        reads: Reads,
        used: set[int],
        cuda: Cuda,
    ) -> None:
        self._cuda, self._used, self._token = cuda, used, StorageWeakRef(torch.UntypedStorage(1))
        self._weights = [each for each in model.parameters() if each.requires_grad]
        self._inputs = [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]
        cuda.take_a_new_stream()
        with _keeping(reads.tensors, cuda.generator) as changed:
            for number in range(_WARM_UPS):
                with cuda.warming_up(may_wait=not number):
                    inner = self._forward(model, call)
                    _check_graph(inner)
                    self._backward(inner, self._zeros(inner))
                del inner, self._results  # they hold its activations
            self._changed = changed()  # such as BatchNorm's statistics
            with cuda.recording() as self._graph:
                self._inner = self._forward(model, call)
            self._inner.given = self._zeros(self._inner)
            if used:
                with cuda.recording(after=self._graph) as self._inner.graph:
                    self._inner.found = self._backward(self._inner, self._inner.given)

    def _forward(self, model: nn.Module, call: Call) -> _Inner:
        """The script's last loss ties the weights' own gradient nodes to another stream.

        So fresh leaves stand in for them. They share their memory.
        """
        fresh = {id(each): nn.Parameter(each.data) for each in self._weights}
        for each in self._weights:
            vars(fresh[id(each)]).update(vars(each))
        torch.clear_autocast_cache()  # a cast from outside the graph would never be made again
        with Undo() as undo:
            undo.callback(torch.clear_autocast_cache)
            for own in (module._parameters for module in model.modules()):
                undo.callback(own.update, dict(own))
                own.update({k: fresh[id(each)] for k, each in own.items() if id(each) in fresh})
            leaves, self._structure = tree_flatten(call(self._inputs))
        if any(each.data_ptr() != fresh[id(each)].data_ptr() for each in self._weights):
            raise CannotRecord("its forward moves its weights")
        for each in leaves:
            if not (is_plain(each) or (type(each) is Tensor and each.device == self._cuda.device)):
                raise CannotRecord(f"it returns a {type(each).__name__} that no graph can fill")
        self._results = leaves
        return _Inner(tensors_among(leaves), [*_trained(self._inputs), *fresh.values()])

    def _zeros(self, inner: _Inner) -> Gradients:
        outputs = enumerate(inner.outputs)
        return [torch.zeros_like(each) if place in self._used else None for place, each in outputs]

    def _backward(self, inner: _Inner, given: Gradients) -> Gradients:
        with torch.autocast(self._cuda.device.type, enabled=False):  # as in the script's own pass
            return inner.gradients(given) if self._used else ()

    @property
    def is_free(self) -> bool:
        """Whether no backward pass can still need the activations of its latest replay."""
        return bool(self._token.expired())

    def _replay(self, inputs: Sequence[Tensor]) -> None:
        for ours, theirs in zip(self._inputs, inputs, strict=True):
            ours.data.copy_(theirs.detach())
        self._graph.replay()

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        self._replay(inputs)
        token = torch.empty(1, device="cpu")
        self._token = StorageWeakRef(token.untyped_storage())
        copies = iter(_Bridge.apply(self._inner, token, *_trained(inputs), *self._weights))
        results = [next(copies) if isinstance(each, Tensor) else each for each in self._results]
        return tree_unflatten(results, self._structure)

    def gradients_both_ways(self) -> tuple[list[Tensor], list[Tensor]]:
        """Replayed and eager, after a replay and for random gradients of its outputs."""
        inner, generator = self._inner, torch.Generator(self._cuda.device).manual_seed(0)
        if not self._used:
            return [], []
        for each in _present(inner.given):
            each.normal_(generator=generator)
        eager = _present(self._backward(inner, inner.given))
        inner.graph.replay()
        return _present(inner.found), eager

    def dry_run(self, inputs: Sequence[Tensor]) -> list[Any]:
        """The leaves of a replay's results. Nothing else of it remains."""
        with _keeping(self._changed, self._cuda.generator):
            self._replay(inputs)
            return [
                each.detach().clone() if isinstance(each, Tensor) else each
                for each in self._results
            ]


@contextlib.contextmanager
def _keeping(
    tensors: Sequence[Tensor], generator: torch.Generator
) -> Iterator[Callable[[], list[Tensor]]]:
    """Put their values and its state back afterwards. Gives a way to list the changed tensors."""
    pairs = [(each, each.detach().to("cpu", copy=True)) for each in tensors if not each.is_sparse]
    state = generator.get_state()
    try:
        yield lambda: [each for each, old in pairs if not torch.equal(each.cpu(), old)]
    finally:
        generator.set_state(state)
        for each, old in pairs:
            if not torch.equal(each.cpu(), old):
                each.data.copy_(old)


def _check_graph(inner: _Inner) -> None:
    ours = set(map(id, inner.leaves))
    for node in nodes_behind(list(inner.outputs)):
        if hasattr(node, "variable") and id(node.variable) not in ours:
            raise CannotRecord("it trains a tensor that is neither its weight nor its input")
        if is_users_function(getattr(getattr(node, "_forward_cls", None), "backward", None)):
            raise CannotRecord("it has a backward pass of its own, written in Python")


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor)]


def _trained(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each for each in tensors if each.requires_grad]


def _present(gradients: Gradients) -> list[Tensor]:
    return [each for each in gradients if each is not None]


def _in_place_of(gradients: Gradients, others: Sequence[Tensor]) -> Gradients:
    following = iter(others)
    return [None if each is None else next(following) for each in gradients]
