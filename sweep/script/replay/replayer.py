"""Decide for each call of a model whether it is replayed, recorded or run as it is.

A case is one kind of call: its inputs' shapes, and the state that it reads. Its first call is
traced. Its second shows whether it changes any state, and which outputs get gradients. Then it is
recorded. The script gets the eager results until replays have agreed with them.
"""

import functools
import itertools
import math
import re
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from sweep.script.replay.cuda import Cuda
from sweep.script.replay.reads import Reads, Trace, is_plain
from sweep.script.replay.recording import Call, CannotRecord, Recording, tensors_among
from sweep.speed.structure import Forward, is_in_a_backward_pass, is_under_a_transform, nodes_behind
from sweep.trial.state.random_state import state_of
from sweep.trial.state.user_code import users_code_has
from sweep.trial.stopwatch import note_recording

_RECENT_CALLS = 16  # inputs that recur within so many calls are usual, and a case is still in use
# A model whose state never settles must not be traced for ever.
_FIRST_TRACES, _CALLS_FOR_A_TRACE = 8, 200
_MOST_RECORDINGS = 4  # each holds its activations; a GAN's critic needs three
_MOST_RECORDINGS_EVER = 8  # each needs a stream of its own, and torch has only 32
_FIRST_AUDITS, _CALLS_FOR_AN_AUDIT = 2, 500
# A replay runs the same kernels, but some of them add in another order each time.
_SAME_IN_32_BITS, _SAME_IN_16_BITS = 1e-3, 2**-5
_READS_A_GRADIENT = re.compile(rb"register_hook|retain_grad\b|\bgrad\(|backward\(.*inputs")


@dataclass
class _Case:
    key: Any
    reads: Reads
    records_from: int  # a count of the model's calls
    last_call: int
    used: set[int] = field(default_factory=set)  # as in `Recording`
    is_observed: bool = False
    needs_gradients: bool = True
    recordings: list[Recording] = field(default_factory=list)
    runs: int = 0  # of its recordings


class Replayer:
    """It wraps one model's forward.

    Attributes:
        replays: How many calls it has replayed.
        obstacle: The latest reason for which a call could not be replayed.
    """

    def __init__(self, model: nn.Module, cuda: Cuda) -> None:
        self._model, self._cuda = weakref.ref(model), cuda
        self._cases: list[_Case] = []
        self._recent: deque[Any] = deque(maxlen=_RECENT_CALLS)
        self._calls = self._traces = self._recorded = self.replays = 0
        self._is_off = self._is_running = False
        self.obstacle: str | None = None

    def forget(self) -> None:
        self._cases = []

    def wrap(self, forward: Forward) -> Forward:
        def call(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._is_off or self._is_running or _is_special():
                return forward(model, *args, **kwargs)
            if model is not self._model():  # it is a copy
                return forward(model, *args, **kwargs)
            self._is_running = True
            try:
                return self._call(model, forward, args, kwargs)
            finally:
                self._is_running = False

        return call

    def _call(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        eager = functools.partial(forward, model, *args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        inputs, self._calls = tensors_among(leaves), self._calls + 1
        if (key := self._key(leaves, structure)) is None:
            self.obstacle = "it takes more than tensors on the GPU, numbers and text"
            return eager()
        recurs = key in self._recent
        self._recent.append(key)
        case = next((c for c in self._cases if c.key == key and c.reads.are_unchanged()), None)
        if case is None:
            may_trace = self._traces < _FIRST_TRACES + self._calls // _CALLS_FOR_A_TRACE
            return self._trace(model, key, eager) if recurs and may_trace else eager()
        case.last_call = self._calls
        if case.reads.obstacle:
            return eager()
        if not case.is_observed or (case.needs_gradients and not case.used):
            return self._observe(case, (args, kwargs), eager)

        def call(tensors: Sequence[Tensor]) -> Any:
            ours = iter(tensors)
            values = [next(ours) if isinstance(each, Tensor) else each for each in leaves]
            own_args, own_kwargs = tree_unflatten(values, structure)
            return forward(model, *own_args, **own_kwargs)

        free = next((each for each in case.recordings if each.is_free), None)
        if (recording := free or self._record(case, model, call, inputs)) is None:
            return eager()
        case.runs += 1
        if not free or case.runs <= _FIRST_AUDITS or case.runs % _CALLS_FOR_AN_AUDIT == 0:
            return self._audit(recording, inputs, eager, is_new=not free)
        self.replays += 1
        return recording(inputs)

    def _key(self, leaves: Sequence[Any], structure: Any) -> Any:
        device = self._cuda.device
        parts = [structure, torch.is_autocast_enabled(device.type)]
        parts += [torch.get_autocast_dtype(device.type)]
        for each in leaves:
            if is_plain(each):
                parts.append((type(each), each))
            elif type(each) is Tensor and each.device == device and not each.is_sparse:
                same = next(place for place, other in enumerate(leaves) if other is each)
                layout = each.shape, each.stride(), each.dtype
                parts.append((same, *layout, each.requires_grad, each.is_leaf))
            else:
                return None
        return parts

    def _trace(self, model: nn.Module, key: Any, eager: Callable[[], Any]) -> Any:
        note_recording()
        self._traces += 1
        with (trace := Trace()).running():
            result = eager()
        reads = Reads(model, trace, self._cuda.device)
        self.obstacle = reads.obstacle or self.obstacle
        # A late case waits until the one that it replaces can give its memory back.
        waits = _RECENT_CALLS if self._calls > _RECENT_CALLS else 0
        self._cases = [each for each in self._cases if each.recordings or self._is_in_use(each)]
        self._cases.append(_Case(key, reads, self._calls + waits, self._calls))
        return result

    def _is_in_use(self, case: _Case) -> bool:
        return self._calls - case.last_call < _RECENT_CALLS

    def _observe(self, case: _Case, arguments: Any, eager: Callable[[], Any]) -> Any:
        def drawn() -> list[bytes]:
            others = (each for each in case.reads.generators if each is not self._cuda.generator)
            return list(map(state_of, others))

        def given() -> tuple[Any, ...]:
            leaves, structure = tree_flatten(arguments)
            return structure, [(id(each), getattr(each, "_version", 0)) for each in leaves]

        inputs, states = given(), drawn()
        result, case.is_observed = eager(), True
        if not case.reads.are_unchanged():
            self._give_up(f"its forward changes {case.reads.first_change()} in each call")
        elif drawn() != states:
            self._give_up("its forward draws random numbers on the host")
        elif given() != inputs:
            self._give_up("its forward changes its input")
        elif _are_linked(tensors_among(tree_leaves(result))) and users_code_has(_READS_A_GRADIENT):
            self._give_up("one output is made from another, whose gradient the script may read")
        if self._is_off:
            return result
        # The hooks are on copies, so an output counts only if the script's own loss reads it.
        leaves, structure = tree_flatten(result)
        places = [place for place, each in enumerate(leaves) if isinstance(each, Tensor)]
        case.needs_gradients = any(leaves[place].requires_grad for place in places)
        note_use = case.used.add  # an output that the script keeps must not hold the recordings
        for number, place in enumerate(places):
            if type(leaves[place]) is not Tensor:
                self._give_up(f"it returns a {type(leaves[place]).__name__} that no graph can fill")
                return result
            if leaves[place].requires_grad:
                leaves[place] = leaves[place].clone()
                leaves[place].register_hook(lambda _, number=number: note_use(number))
        return tree_unflatten(leaves, structure)

    def _record(
        self, case: _Case, model: nn.Module, call: Call, inputs: Sequence[Tensor]
    ) -> Recording | None:
        if self._calls < case.records_from:
            return None
        self._cases = list(filter(self._is_in_use, self._cases))
        held = sum(len(each.recordings) for each in self._cases)
        if self._recorded >= _MOST_RECORDINGS_EVER and not held:
            self._give_up(f"the model has changed {self._recorded} times")
        if held >= _MOST_RECORDINGS or self._recorded >= _MOST_RECORDINGS_EVER:
            return None
        self._recorded += 1
        note_recording()
        try:
            parts: dict[str, Any] = {"reads": case.reads, "used": set(case.used)}
            case.recordings.append(Recording(model, call, inputs, cuda=self._cuda, **parts))
        except Exception as error:  # the eager call raises it too, if the fault is the model's
            self._give_up(_reason_for(error))
        if not case.reads.are_unchanged():
            self._give_up(f"its forward changes {case.reads.first_change()}")
        return None if self._is_off else case.recordings[-1]

    def _audit(
        self, recording: Recording, inputs: Sequence[Tensor], eager: Callable[[], Any], is_new: bool
    ) -> Any:
        """This also shows a trial the memory of an eager call beside the graphs' own."""
        is_narrow = torch.is_autocast_enabled(self._cuda.device.type)
        replayed = recording.dry_run(inputs)
        # In a model that amplifies rounding, the proof could not tell wrong gradients from noise.
        if is_new:
            if not _are_close(*recording.gradients_both_ways(), is_narrow):
                self._give_up("a replay gave other gradients than an eager pass")
            torch.cuda.empty_cache()  # that pass ran on a stream with a cache of its own
        expected = tree_leaves(result := eager())
        agrees = functools.partial(_agrees, is_narrow=is_narrow)
        if len(replayed) != len(expected) or not all(map(agrees, replayed, expected)):
            self._give_up("a replay gave other results than an eager call")
        return result

    def _give_up(self, reason: str) -> None:
        if self.replays:
            warnings.warn(f"stepsweep: cuda_graph is now off, because {reason}.", stacklevel=1)
        self._is_off, self.obstacle, self._cases = True, reason, []


def _are_linked(outputs: Sequence[Tensor]) -> bool:
    """Their copies would not be, so no gradient would flow from one through the other."""
    made = [each for each in outputs if each.grad_fn]
    pairs = itertools.permutations(made, 2)
    behind = {id(each): set(nodes_behind(each)) for each in made}
    return any(early.grad_fn in behind[id(late)] for early, late in pairs)


def _is_special() -> bool:
    """Evaluation, a recomputation, and calls under a checkpoint or a transform such as `vmap`."""
    if not torch.is_grad_enabled() or is_in_a_backward_pass() or is_under_a_transform():
        return True
    return bool(torch._C._len_torch_dispatch_stack()) or _has_saved_tensor_hooks()


def _has_saved_tensor_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:  # it refuses while there are any
        return True


def _reason_for(error: Exception) -> str:
    if isinstance(error, CannotRecord):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "its graphs do not fit"
    if "synchroniz" in str(error):
        return "it waits for the GPU or copies from the host, as `.item()` does"
    first_line = (str(error).strip() or repr(error)).splitlines()[0]
    return f"recording it failed ({first_line.rstrip('.')})"


def _agrees(replayed: Any, eager: Any, is_narrow: bool) -> bool:
    if not (isinstance(replayed, Tensor) and isinstance(eager, Tensor)):
        return type(replayed) is type(eager) and bool(replayed == eager)
    if replayed.shape != eager.shape or not eager.is_floating_point():
        return torch.equal(replayed, eager)
    return _are_close([replayed], [eager], is_narrow)


def _are_close(replayed: Sequence[Tensor], eager: Sequence[Tensor], is_narrow: bool) -> bool:
    """Taken together, since a single gradient may be nothing but rounding."""
    apart, whole = [], []
    for pair in zip(replayed, eager, strict=True):
        dense = (each.detach().to_dense() for each in pair)
        ours, theirs = (
            x.to(torch.promote_types(x.dtype, torch.float32)).nan_to_num(0, 0, 0) for x in dense
        )
        apart.append(float((ours - theirs).norm()))
        whole.append(float(theirs.norm()))
    is_narrow = is_narrow or any(each.element_size() < 4 for each in eager)
    share = _SAME_IN_16_BITS if is_narrow else _SAME_IN_32_BITS
    return math.hypot(*apart) <= share * math.hypot(*whole)
