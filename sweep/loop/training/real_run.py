"""The real run: a loop around the same step, with logs, evaluation and checkpoints."""

import contextlib
import functools
import itertools
import signal
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from sweep.base.errors import BadInput
from sweep.base.sizes import GIB
from sweep.loop.assembly import Assembly, assemble
from sweep.loop.feed import Micro
from sweep.loop.feeds import held_out_batches
from sweep.loop.runner import Runner
from sweep.loop.training.checkpoint import load_checkpoint, save_checkpoint, saved_checkpoints
from sweep.loop.training.metrics_log import MetricsLog
from sweep.records.notes import TrainingNote
from sweep.records.record import Block
from sweep.trial.channel import Channel
from sweep.trial.failures import Stopped
from sweep.trial.memory.footprint import fullest_memory
from sweep.trial.order import WorkOrder
from sweep.trial.timeline import Timeline
from sweep.trial.timing import Timed, joined

_LOG_SECONDS = 0.5  # the device is read back this often, and never in between
_MEMORY_SECONDS = 5.0  # reading memory asks the driver, which is too slow for every log
_UNTIMED_STEPS = 3  # these compile, and build the optimizer's state
_MOST_BLOCKS = 64  # beyond this, neighbours are joined, so that the record stays small
# A user's metric with one of these names is logged as own_NAME.
_OURS = {"step", "lr", "tokens", "epoch", "data_seconds", "step_seconds", "sample", "held_gib"}
Line = dict[str, Any]


def train(order: WorkOrder, channel: Channel) -> None:
    stop_requests: list[int] = []
    assembly = assemble(order, channel)
    signal.signal(signal.SIGTERM, lambda number, _: stop_requests.append(number))
    if assembly.spec.train.save_pretrained and assembly.built.save_pretrained is None:
        raise BadInput("train.save_pretrained needs a Hugging Face model.")
    if assembly.built.workload.batch is not None:
        channel.warn(
            "repeated_batches",
            "Workload.batch was called a few times only, and the run repeats those batches; "
            "give the workload a dataset to train for real.",
        )
    assert order.folder is not None
    loop = _Loop(assembly, Path(order.folder))
    micros = assembly.feed.steps(loop.step)
    try:
        while not loop.is_done():
            lines = loop.advance(micros)
            stopping = assembly.ranks.max(len(stop_requests))[0] > 0 and not loop.is_done()
            loop.housekeep(lines, stopping)
            if stopping:
                raise Stopped(f"Stopped at step {loop.step}, with a checkpoint.")
    except Stopped:
        loop.send_memory()
        raise
    finally:
        loop.close()
    loop.send_memory()
    if assembly.spec.train.save_pretrained:
        _save_pretrained(assembly, Path(order.folder, "pretrained"))


class _Loop:
    def __init__(self, assembly: Assembly, folder: Path) -> None:
        self._assembly, self._folder, self._settings = assembly, folder, assembly.spec.train
        self._runner = Runner(assembly)
        saved = saved_checkpoints(folder)
        position = load_checkpoint(assembly, saved[-1]) if saved else {"step": 0, "tokens": 0}
        self.step, self._tokens = position["step"], position["tokens"]
        self._first_step = self._runner.steps_run = self.step
        self._log = None
        if assembly.ranks.rank == 0:
            self._log = MetricsLog(folder, self.step, tensorboard=self._settings.tensorboard)
        self._blocks: list[Block] = []
        self._latest: Block | None = None
        self._seconds: dict[str, float] = defaultdict(float)
        self._memory_read = 0.0

    def is_done(self) -> bool:
        target = self._settings.tokens
        return self._tokens >= target if target else self.step >= self._settings.steps

    def _next_stride(self) -> int:
        """How many steps may run before a log, an evaluation or a checkpoint is due."""
        settings, latest = self._settings, self._latest
        if latest is None or self.step - self._first_step < _UNTIMED_STEPS:
            return 1
        limits = [_LOG_SECONDS * latest.steps / latest.seconds, 2 * latest.steps]
        if settings.tokens:
            limits.append(
                (settings.tokens - self._tokens) * latest.steps / (latest.tokens or 1) / 2
            )
        else:
            limits.append(settings.steps - self.step)
        periods = (settings.eval_every, settings.checkpoint_every, settings.histogram_every)
        return max(1, int(min(limits + [n - self.step % n for n in periods if n])))

    def advance(self, micros: Iterator[Micro]) -> list[Line]:
        assembly, runner = self._assembly, self._runner
        timeline = Timeline(assembly.place.device)
        rates: list[float] = []
        timings: list[Timed] = []

        def mark(phase: str) -> None:
            timeline.mark(phase)
            assembly.mark(phase)
            assembly.channel.step = self.step + len(rates) + 1
            if phase == "optimizer":
                rates.append(float(assembly.step.setup.optimizer.param_groups[0]["lr"]))

        assembly.channel.phase = "training"
        if self._latest is None:
            timings.append(runner.first_step(micros, mark))
            assembly.channel.send(first_step_seconds=timings[0].block.seconds)
            if self.step == 0:
                assembly.channel.send(first_loss=runner.values.get("loss"))
        elif self.step == self._first_step + 1:  # a CPU's peak shows only under the profiler
            assembly.meter.watch(lambda: timings.append(runner.block(micros, 1, mark)))
        else:
            timings.append(runner.block(micros, self._next_stride(), mark))
        assembly.channel.step = None
        self._latest = block = timings[0].block
        if self.step - self._first_step >= _UNTIMED_STEPS and not timings[0].disturbed:
            self._blocks.append(block)
        if len(self._blocks) > _MOST_BLOCKS:
            pairs = (self._blocks[i : i + 2] for i in range(0, len(self._blocks), 2))
            self._blocks = [functools.reduce(joined, pair) for pair in pairs]
        return list(self._lines(timeline.by_step(block.seconds), rates))

    def _lines(self, times: list[tuple[float, float]], rates: list[float]) -> Iterator[Line]:
        assembly, examples = self._assembly, self._assembly.built.examples
        for tally, (data, whole), rate in zip(self._runner.tallies, times, rates, strict=True):
            self.step += 1
            self._tokens += int(assembly.ranks.sum(tally.tokens or 0)[0])
            self._seconds["steps"] += whole - data
            self._seconds["data"] += data
            samples = self.step * assembly.feed.samples_per_step
            yield {
                "loss": None,
                **{
                    f"own_{k}" if k in _OURS else k: v
                    for k, v in assembly.read(tally.values).items()
                },
                "step": self.step,
                "lr": rate,
                "tokens": None if tally.tokens is None else self._tokens,
                "epoch": samples / len(examples.dataset) if examples else None,
                "data_seconds": data,
                "step_seconds": whole,
            }

    def _is_due(self, period: int | None) -> bool:
        return period is not None and (self.step % period == 0 or self.is_done())

    @contextlib.contextmanager
    def _spending(self, purpose: str) -> Iterator[None]:
        self._assembly.channel.enter(purpose)
        start = time.perf_counter()
        yield
        self._seconds[purpose] += time.perf_counter() - start

    def housekeep(self, lines: list[Line], stopping: bool) -> None:
        assembly, settings = self._assembly, self._settings
        evaluates = self._is_due(settings.eval_every)
        if evaluates:
            try:
                with self._spending("evaluation"):
                    lines[-1] |= _evaluate(assembly)
            except Exception:
                if assembly.ranks.size == 1:  # other ranks would not join in writing it
                    self._keep(lines, saves=True)
                    assembly.channel.phase = "evaluation"
                raise
        if settings.tensorboard and self._is_due(settings.histogram_every):
            with self._spending("histograms"):
                for name, parameter in assembly.caller.model.named_parameters():
                    whole = getattr(parameter, "full_tensor", parameter.detach)()
                    if self._log:
                        self._log.histogram(name, whole, self.step)
        early = self.step - self._first_step <= _UNTIMED_STEPS
        if early or evaluates or time.monotonic() > self._memory_read + _MEMORY_SECONDS:
            lines[-1] |= self._memory()
        self._keep(lines, stopping or self.is_done() or self._is_due(settings.checkpoint_every))

    def _keep(self, lines: list[Line], saves: bool) -> None:
        assembly = self._assembly
        if self._log:  # before the checkpoint, so that no step behind one is missing
            self._log.write(lines, durably=saves)
        if saves:
            with self._spending("checkpoints"):
                save_checkpoint(assembly, self._folder, {"step": self.step, "tokens": self._tokens})
        progress = self._progress(lines[-1]["loss"])
        if assembly.built.workload.batch is not None:
            progress += " (repeating a few batches: there is no dataset)"
        assembly.channel.send(
            progress=progress,
            last_loss=lines[-1]["loss"],
            blocks=self._blocks,
            training=TrainingNote(steps=self.step, seconds=self._seconds),
        )

    def _memory(self) -> Line:
        meter, self._memory_read = self._assembly.meter, time.monotonic()
        held = meter.held_bytes()
        meter.enforce("training")
        return {"peak_memory_gib": (meter.read().peak_bytes or 0) / GIB, "held_gib": held / GIB}

    def _progress(self, loss: float | None) -> str:
        done, total = self.step - self._first_step, self._settings.steps
        recent = self._blocks[-1] if self._blocks else self._latest
        assert recent is not None
        extra = sum(self._seconds.get(name, 0) for name in ("evaluation", "checkpoints")) / done
        left = max(0, total - self.step) * (recent.seconds / recent.steps + extra)
        shown = "" if loss is None else f", loss {loss:.4f}"
        return f"step {self.step:,} of {total:,}{shown}, {timedelta(seconds=round(left))} left"

    def send_memory(self) -> None:
        assembly = self._assembly
        assembly.meter.notice_others()
        assembly.channel.send(
            memory=fullest_memory(
                assembly.meter, assembly.ranks, assembly.channel, assembly.state_sizes()
            ),
            training=TrainingNote(steps=self.step, seconds=self._seconds),
        )

    def close(self) -> None:
        if self._log:
            self._log.close()


def _evaluate(assembly: Assembly) -> Line:
    built, start = assembly.built, time.perf_counter()
    line: Line = {}
    if built.held_out is not None:
        batches = held_out_batches(built, assembly.spec, assembly.place, longest=False)
    else:
        batches = (micro.batch for micro in itertools.islice(assembly.feed.steps(), 1))
    if built.held_out is not None or built.workload.evaluate is not None:
        values = assembly.evaluate(batches)
        assembly.channel.send(evaluation=values)
        line = {f"eval_{name}": value for name, value in values.items()}
    if built.workload.sample is not None:
        with assembly.evaluating() as call:
            line["sample"] = str(call(built.workload.sample))
    return line | {"eval_seconds": time.perf_counter() - start} if line else {}


def _save_pretrained(assembly: Assembly, folder: Path) -> None:
    assembly.channel.enter("saving")
    state = assembly.caller.model.state_dict()
    if assembly.spec.parallel.kind == "fsdp":
        from sweep.loop.training.sharded import whole_model_state

        state = whole_model_state(assembly)
    if assembly.ranks.rank == 0 and assembly.built.save_pretrained:
        assembly.built.save_pretrained(str(folder), state)
