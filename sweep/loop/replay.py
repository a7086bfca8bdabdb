"""The training step as CUDA graphs, so that Python launches three things in place of each kernel.

The forward pass, the backward pass and the update are a graph each. So micro-batches can
accumulate, and the phases can still be timed.
"""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.utils import counters

from sweep.base.errors import Unsupported
from sweep.catalog.spec import TrialSpec
from sweep.loop.data.nested import map_tensors, tensors_in
from sweep.loop.feed import Micro
from sweep.loop.step import Mark, Step, Tally, named
from sweep.trial.capture import capturing
from sweep.trial.state.references import counters_in

_CAPTURABLE = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)  # where they are fused
_WAITS = "waits for the GPU or copies from the host, as `.item()` does"
_COMPILES = (
    "takes another path while it is recorded and must compile again; "
    "use compile=blocks-reduce-overhead"
)


def check_replay(spec: TrialSpec, device: torch.device, varied: bool) -> None:
    obstacles = {
        "needs a GPU": device.type != "cuda",
        "needs batches of one shape; use data.batching=pack": varied,
        "is for one device; use compile=reduce-overhead": spec.parallel.kind != "none",
        "cannot hold the compiler's own graphs; use one of them": spec.compile.wants_cuda_graphs,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise Unsupported(f"cuda_graph {obstacle}.")


class ReplayedStep:
    """The first step runs as usual, and the second records. Batches of other shapes stay eager."""

    def __init__(self, step: Step, own_code: Sequence[Any]) -> None:
        """`own_code` is the user's loss and modules, which must keep no state in Python."""
        self._step, self.setup, self._own_code = step, step.setup, own_code
        self._graphs: dict[str, torch.cuda.CUDAGraph] = {}
        self._has_run = False
        # The default stream cannot record, and kernel libraries warm up for each stream anew.
        torch.cuda.synchronize(self.setup.device)
        torch.cuda.set_stream(torch.cuda.Stream(self.setup.device))

    def __call__(self, micros: Iterator[Micro], mark: Mark) -> Tally:
        if not self._has_run:
            self._has_run = True
            return self._step(micros, mark)
        tally = Tally()
        mark("data")
        for micro in micros:
            if not self._graphs:
                self._record(micro.batch.data, mark)
            if _layout(micro.batch.data) == self._layout:
                tally.add(micro.batch, self._replay(micro, mark), micro.share)
            else:
                self._step.accumulate(micro, mark, tally)
            if micro.last:
                break
            mark("data")
        mark("optimizer")
        self._update()
        return tally

    def _replay(self, micro: Micro, mark: Mark) -> dict[str, Any]:
        mark("forward")
        for ours, new in zip(self._inputs, tensors_in(micro.batch.data), strict=True):
            ours.copy_(new)
        self._share.fill_(micro.share)
        self._graphs["forward"].replay()
        mark("backward")
        self._graphs["backward"].replay()
        return self._values

    def _update(self) -> None:
        if "update" not in self._graphs:
            self.setup.update()
            return
        for rate, group in zip(self._rates, self.setup.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        self._graphs["update"].replay()
        if self.setup.scheduler is not None:
            self.setup.scheduler.step()

    def _record(self, data: Any, mark: Mark) -> None:
        setup, before = self.setup, _host_random_state()
        numbers = counters_in(*self._own_code, kinds=(int, float))
        inputs = map_tensors(data, _copied)
        self._inputs, self._layout = tensors_in(inputs), _layout(data)
        self._share = torch.zeros((), device=setup.device)
        mark("forward")
        with self._recording("forward"), setup.forward():
            self._values = self._step.caller(lambda model: named(self._step.loss(model, inputs)))
        mark("backward")
        with self._recording("backward"):
            setup.backward(self._values["loss"] * self._share)
        if _host_random_state() != before:
            raise Unsupported("cuda_graph would freeze the random numbers drawn on the host.")
        for path, value in counters_in(*self._own_code, kinds=(int, float)).items():
            if numbers.get(path) != value and not path.endswith("_fused_calls"):
                name = path.rpartition(".")[2]
                raise Unsupported(f"cuda_graph would freeze `{name}`, which changes in each call.")
        groups = setup.optimizer.param_groups
        is_fused = type(setup.optimizer) in _CAPTURABLE and all(each["fused"] for each in groups)
        if is_fused and not setup.scaler.is_enabled():
            self._record_update()

    def _record_update(self) -> None:
        """The graph reads its learning rates from the device. The groups keep plain numbers."""
        groups = self.setup.optimizer.param_groups
        self._rates = [torch.zeros((), device=self.setup.device) for _ in groups]
        originals = [dict(group) for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        with self._recording("update"):
            self.setup._update_weights()
        for group, original in zip(groups, originals, strict=True):
            group.clear()
            group.update(original)

    @contextlib.contextmanager
    def _recording(self, name: str) -> Iterator[None]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        pool = self._graphs["forward"].pool() if self._graphs else None
        compilations = counters["frames"]["total"]  # those that fail count too
        try:
            with capturing(graph, pool, stream):
                yield
        except RuntimeError as error:
            cause = _COMPILES if counters["frames"]["total"] > compilations else _WAITS
            raise Unsupported(f"cuda_graph cannot record the {name}, which {cause}.") from error
        self._graphs[name] = graph


def _copied(leaf: Any) -> torch.Tensor:
    if not isinstance(leaf, torch.Tensor):
        raise Unsupported(f"cuda_graph needs batches of tensors, not {type(leaf).__name__}.")
    return leaf.clone()


def _layout(data: Any) -> str:
    """All of a batch but its tensors' values. A graph holds only for batches that agree in it."""
    return repr(map_tensors(data, lambda tensor: (tensor.shape, tensor.dtype)))


def _host_random_state() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), keys.tolist(), rest, torch.get_rng_state().tolist()
