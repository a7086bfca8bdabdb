"""Follow a probe's steps, and send what each of them did."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from sweep.base.undo import Undo
from sweep.script import link
from sweep.script.loaders.watching import LOADERS
from sweep.script.patching import around
from sweep.script.probe.state import State
from sweep.script.script_model import Observing, ScriptEnded, ScriptModel
from sweep.script.seeing.watcher import Listener, Step
from sweep.speed.precision import resolve_precision
from sweep.trial.failures import MOST_SKIPS_IN_A_ROW
from sweep.trial.sketch import (
    Trajectory,
    local_part,
    prepare,
    random_state,
    saved_buffers,
    sketches,
)
from sweep.trial.state.dataset_state import generators_in
from sweep.trial.state.random_state import global_generators, state_of
from sweep.trial.state.references import locals_of

# An fp16 scaler starts too high on purpose. Two probes would then skip different steps.
_MOST_SCALE = 2.0**10
_SPARE_SHARE = 0.25  # of a GPU's memory, for later steps with longer batches


def follow_steps(subject: ScriptModel) -> Observing:
    order, probe = link.order(), _Probe(subject)
    subject.watcher.listen(probe)
    link.undo.callback(around(torch.amp.GradScaler, "scale", torch.compiler.disable(_scale_less)))
    length = order.probe_steps + order.proof_steps

    def begin_epoch(original: Callable[..., Any], loader: Any) -> Any:
        """After a shortened epoch, the script need not evaluate or go on."""
        if (
            LOADERS.training
            and LOADERS.training.has_ended
            and len(probe.steps) >= length
            and probe.send()
        ):
            subject.channel.send(status="ok")
        return original(loader)

    if order.ragged_epoch:
        around(DataLoader, "__iter__", begin_epoch)
    with contextlib.suppress(ScriptEnded):
        while len(probe.steps) < order.probe_steps or (
            not probe.first and len(probe.steps) < MOST_SKIPS_IN_A_ROW
        ):
            probe.step_ended((yield))
        with probe.moving():
            for _ in range(order.proof_steps):
                probe.step_ended((yield))
        if order.ragged_epoch:
            probe.step_ended((yield))
    return probe.send()


def _scale_less(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    if scaler.is_enabled():
        scaler._init_scale = min(scaler._init_scale, _MOST_SCALE)
        if scaler._scale is not None:
            scaler._scale.clamp_(max=_MOST_SCALE)
    return original(scaler, outputs)


class _Probe(Listener):
    def __init__(self, subject: ScriptModel) -> None:
        self._subject, self._model, device = subject, subject.found.model, subject.device
        self._rounding = prepare(
            self._model, link.order(), device, _compute_types(subject), link.undo
        )
        self._state = State(self._model)
        self._begins_again = bool(link.order().may_go_on and subject.trainer)
        if self._begins_again:  # the next probe must begin from the same values
            _keep([*self._state.growing, *saved_buffers(self._model)], link.undo)
        self._has_old_state = any(each.state for each in subject.optimizers)
        self._trajectory: Trajectory | None = None
        self._is_moving = False
        self._still: dict[str, Any] = {}  # what the script kept when the weights began to move
        self._device_state = random_state(device)
        self._generators: list[Any] = []
        self._random_states: list[Any] = []
        self._sketches: dict[str, list[float]] = {"gradients": [], "buffers": []}
        self._norm = self._final_norm = 0.0  # of the gradients: after backward, and in the update
        self._left: tuple[float, float] | None = None  # by the last backward pass of this step
        self._rates: list[Any] = []
        self._moved: set[str] = set()
        self._is_sent = False
        self.first: dict[str, Any] = {}  # of the first step that was not skipped
        self.steps: list[dict[str, Any]] = []

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        self._still, self._trajectory = self._kept_state(), Trajectory(self._model)
        with Undo() as undo:
            if link.order().proof_steps and (self._begins_again or link.order().ragged_epoch):
                weights = [each for each in self._model.parameters() if each.requires_grad]
                _keep(weights, undo, on_device=_has_room_for(weights, self._subject.device))
            undo.set(self, _is_moving=True)
            yield

    def _kept_state(self) -> dict[str, Any]:
        bars = [] if self._subject.trainer else self._state.bars()  # a trainer's show no budget
        return {"state": self._state.read(), "bars": bars}

    def _norms(self) -> tuple[float, float]:
        gradients = (each.grad for each in self._model.parameters())
        return _norm(gradients), _norm(saved_buffers(self._model))

    def before_backward(self) -> None:
        if self._left and self.steps:  # in the first step, wrappers still set themselves up
            parts = zip(("gradients", "buffers"), self._left, self._norms(), strict=True)
            self._moved |= {name for name, old, new in parts if math.isfinite(old) and old != new}

    def after_backward(self) -> None:
        if self._is_moving:
            return
        scaler, self._left = self._subject.watcher.scaler, self._norms()
        scale = scaler.get_scale() if scaler else 1.0
        self._sketches, self._norm = sketches(self._model), self._left[0] / scale
        self._sketches["gradients"] = [each / scale for each in self._sketches["gradients"]]

    def before_update(self, optimizer: Any) -> None:
        self._rates = [group.get("lr") for group in optimizer.param_groups]
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            if rate is not None and not self._is_moving:
                group["lr"] = rate * 0

    def after_update(self, optimizer: Any) -> None:
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            if rate is not None:
                group["lr"] = rate
        self._left, self._final_norm = None, self._norms()[0]

    def step_ended(self, step: Step) -> None:
        # A fused optimizer is called even then, and skips the update itself.
        overflows = self._subject.watcher.scaler and not math.isfinite(self._final_norm)
        is_skipped, self._left = bool(overflows or "skipped update" in step.activities), None
        device_state = random_state(self._subject.device)
        if not (self.first or is_skipped):
            draws = device_state != self._device_state
            self.first = {"loss": [step.loss], **self._sketches, "draws_random_numbers": draws}
        self._generators = self._generators or _generators_of_the_loop()
        before, self._random_states = (
            self._random_states,
            [device_state, *map(state_of, self._generators)],
        )
        self.steps.append(
            {
                "samples": self._subject.totals.samples(step),
                "loss": step.loss,
                "gradients": None if is_skipped or self._is_moving else self._sketches["gradients"],
                "norm": self._norm,
                "final_norm": self._final_norm or self._norm,
                "rates": [float(rate or 0) for rate in self._rates] if not is_skipped else None,
                "is_random": bool(before) and before != self._random_states,
            }
        )
        self._final_norm = 0.0
        if self._trajectory is None:
            self._state.step_ended()
        elif self._is_moving:
            self._trajectory.add(step.loss)

    def send(self) -> bool:
        if self._is_sent or self._subject.rank or not self.first:
            return False
        self._is_sent, watcher = True, self._subject.watcher
        unfinished = watcher.unfinished_step
        unfinished.batches, _ = LOADERS.take(unfinished.backward_passes)
        left_over = self._subject.totals.samples(unfinished) if unfinished.backward_passes else 0
        self._subject.channel.send(
            **self.first,
            rounding=self._rounding,
            steps=self.steps,
            left_over=left_over,
            has_old_state=self._has_old_state,
            split_matters=self._subject.trainer and self._subject.trainer.split_matters(),
            moved=sorted(self._moved),
            trajectory=self._trajectory.steps if self._trajectory else [],
            **self._still or self._kept_state(),
        )
        return True


def _keep(tensors: Iterable[Tensor], undo: Undo, *, on_device: bool = False) -> None:
    for each in tensors:
        place = each.device if on_device else "cpu"
        undo.callback(_put_back, each, local_part(each.detach()).to(place, copy=True))


def _has_room_for(tensors: Iterable[Tensor], device: torch.device) -> bool:
    """Whether a copy fits beside the steps so far. Copying to the host takes seconds."""
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    return sum(local_part(each).nbytes for each in tensors) < free - total * _SPARE_SHARE


def _put_back(tensor: Tensor, values: Tensor) -> None:
    local_part(tensor.data).copy_(values)


def _generators_of_the_loop() -> list[Any]:
    """A data set's own generators are left out: they draw for each example, in the same order."""
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        frames.append(list(locals_of(frame).values()))
    values = (value for variables in frames for value in variables)
    of_the_data = set(map(id, generators_in(LOADERS.training and LOADERS.training.dataset)))
    own = (each for each in generators_in(*values, depth=1) if id(each) not in of_the_data)
    return [*global_generators(), *own]


@torch.no_grad()
def _norm(tensors: Iterable[Tensor | None]) -> float:
    parts = (local_part(each).to_dense() for each in tensors if each is not None)
    norms = [each.float().norm() for each in parts if not each.is_complex()]
    return float(torch.stack([each.to(norms[0].device) for each in norms]).norm()) if norms else 0.0


def _compute_types(subject: ScriptModel) -> Iterator[torch.dtype]:
    if torch.is_autocast_enabled(subject.device.type):
        yield torch.get_autocast_dtype(subject.device.type)
    if subject.trainer and subject.trainer.computes_in:  # its autocast begins inside the model
        yield subject.trainer.computes_in
    if not subject.spec.leaves("precision"):
        yield resolve_precision(subject.spec.precision, subject.device).compute
