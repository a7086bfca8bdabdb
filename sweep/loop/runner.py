"""Run blocks of steps against the clock, and check what they computed."""

import itertools
import math
import time
from collections.abc import Callable, Iterator

import torch
from torch._dynamo.utils import counters

from sweep.base.errors import BadInput, Unsupported
from sweep.loop.assembly import Assembly
from sweep.loop.facts import warn_of_idle_parts
from sweep.loop.feed import Micro
from sweep.loop.step import Mark, Tally
from sweep.speed.applying import verify
from sweep.trial.failures import MOST_SKIPS_IN_A_ROW, Diverged
from sweep.trial.stopwatch import Stopwatch, compiled_graphs
from sweep.trial.timing import Timed


class Runner:
    def __init__(self, assembly: Assembly, clock: Callable[[], float] = time.perf_counter) -> None:
        self._assembly, self._clock = assembly, clock
        self._one = torch.ones((), device=assembly.place.device)
        self._skips_in_a_row = 0
        self.steps_run = self.skipped_updates = 0
        self.tallies: list[Tally] = []  # of the latest block
        self.values: dict[str, float] = {}  # of the latest step

    def block(self, micros: Iterator[Micro], steps: int, mark: Mark | None = None) -> Timed:
        assembly = self._assembly
        step, scaler = assembly.step, assembly.step.setup.scaler
        mark, phase = mark or assembly.mark, assembly.channel.phase
        tallies, scales = [], [scaler.scale(self._one)]
        stopwatch = Stopwatch(assembly.place.device, assembly.ranks, self._clock)
        for _ in range(steps):
            tallies.append(step(micros, mark))
            for counts in tallies[-1].counts:
                stopwatch.micro_batch(*counts)
            stopwatch.step_ended()
            if scaler.is_enabled():
                scales.append(scaler.scale(self._one))
        timed = stopwatch.stop()
        assembly.mark(phase)
        self.tallies, self.values = tallies, assembly.read(tallies[-1].values)
        self._check_losses(tallies)
        skipped = self._count_skips([float(scale) for scale in scales])
        self.steps_run += steps
        # Once the scale is found, a rare skip is part of fp16 training.
        return Timed(timed.block, disturbed=timed.disturbed or skipped > steps / 2)

    def _check_losses(self, tallies: list[Tally]) -> None:
        losses = [tally.values.get("loss", self._one).reshape(()) for tally in tallies]
        for number, loss in enumerate(torch.stack(losses).tolist(), start=self.steps_run + 1):
            if not math.isfinite(loss):
                raise Diverged(
                    f"The loss is {loss} at step {number}; lower optimizer.lr, "
                    "or use a wider precision."
                )

    def _count_skips(self, scales: list[float]) -> int:
        """The scaler lowers its scale whenever it skips an update."""
        skips = [after < before for before, after in itertools.pairwise(scales)]
        for skipped in skips:
            self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
            if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
                raise Diverged(
                    "fp16 skips every update, because gradients overflow at any scale; "
                    "use precision=bf16."
                )
        self.skipped_updates += sum(skips)
        return sum(skips)

    def first_step(self, micros: Iterator[Micro], also: Mark | None = None) -> Timed:
        """Also makes sure that the settings took effect, so that no row is mislabelled."""
        assembly, graphs = self._assembly, compiled_graphs()
        spec, channel = assembly.spec, assembly.channel
        if spec.compile.wants_cuda_graphs and assembly.feed.varied and self._one.is_cuda:
            raise Unsupported(
                "CUDA graphs need batches of one shape; use data.batching=pack or compile=blocks."
            )
        seen: set[str] = set()

        def mark(phase: str) -> None:
            (also or assembly.mark)(phase)
            if phase in seen:
                return
            seen.add(phase)
            channel.enter(phase)
            if phase == "backward" and spec.compile.enabled and compiled_graphs() == graphs:
                raise Unsupported(
                    "Nothing was compiled, so the trial would run eagerly. `loss` must call the "
                    "model or its layers, and TORCHDYNAMO_DISABLE must not be set."
                )
            if phase == "backward":
                verify(assembly.target)
            if phase == "optimizer" and not _has_gradients(assembly.step.setup.optimizer):
                raise BadInput(
                    "No parameter gets a gradient from the loss, so nothing would be trained; "
                    "look for a `detach` or a `no_grad` in it."
                )
            if phase == "optimizer" and "idle_part" not in assembly.built.warnings:
                warn_of_idle_parts(assembly.caller.model, channel)

        timed = self.block(micros, 1, mark)
        if spec.compile.wants_cuda_graphs and counters["inductor"]["cudagraph_skips"]:
            channel.warn(
                "graphs_skipped",
                "Some compiled parts cannot run as CUDA graphs; the trial's log says why.",
            )
        if spec.compile.enabled and (breaks := sum(counters["graph_break"].values())):
            channel.warn(
                "graph_breaks",
                f"The compiled code has {breaks} graph breaks, where it runs eagerly; "
                "TORCH_LOGS=graph_breaks shows them.",
            )
        return timed


def _has_gradients(optimizer: torch.optim.Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
