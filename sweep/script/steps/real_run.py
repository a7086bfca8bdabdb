"""Follow a script's real run. It waits for the device only when it reports, which is seldom."""

import dataclasses
import time
from collections import Counter, deque

import torch

from sweep.base.sizes import format_size
from sweep.catalog.spec import TrialSpec
from sweep.records.notes import TrainingNote
from sweep.records.record import Block
from sweep.script import link
from sweep.script.replay.applying import MOST_STEPS_TO_A_REPLAY
from sweep.script.script_model import Observing, ScriptEnded, ScriptModel
from sweep.script.seeing.counting import notice_growth
from sweep.script.seeing.totals import Totals
from sweep.script.seeing.watcher import Step, Watcher
from sweep.speed.attention import allow_other_kernels
from sweep.trial.memory.footprint import state_sizes
from sweep.trial.memory.meters import GpuMeter, Meter
from sweep.trial.stopwatch import synchronize
from sweep.trial.timing import joined

_FIRST_STEPS = 3  # they warm up, and show the batch and the memory
# Figures are sent this often, and ever more rarely. A script that is killed loses only the latest.
_FIRST_SECONDS, _MOST_SECONDS = 1.0, 60.0


def follow_real_run(subject: ScriptModel) -> Observing:
    meter = subject.make_meter()
    capped = meter if isinstance(meter, GpuMeter) and subject.spec.memory_cap else None
    if capped:
        capped.hold()  # as in the trials, or the allocator would keep more than it needs
    tally, device = _Tally(subject.totals, meter, subject.watcher), subject.device
    try:
        first = [tally.add((yield))]
        _let_settings_give_way(subject.spec)
        if capped:
            capped.hold()  # the context has grown with the kernels that the step loaded
        with subject.watching(meter):
            first.append(tally.add((yield)))
        first.append(tally.add((yield)))
        subject.learn_batch(first)
        tally.sizes = state_sizes(subject.found.model, subject.optimizers)
        while (reason := subject.why_nothing_replays()) and len(first) < MOST_STEPS_TO_A_REPLAY:
            first.append(tally.add((yield)))
        if reason:
            subject.channel.warn("unused_setting", f"{reason} It runs eagerly.")
        if capped:  # the trials saw these first steps. What the script does later must not fail.
            capped.hold_loosely()
        subject.watcher.restart()
        del subject, first  # the script may drop this model, and train another
        pause = _FIRST_SECONDS
        while True:
            sent = time.monotonic()
            while time.monotonic() < sent + pause:
                if not tally.add((yield)).is_usual and capped:
                    capped.trim()
            tally.send()
            pause = min(2 * pause, _MOST_SECONDS)
    except ScriptEnded:
        synchronize(device)
        tally.send()
    return False


def _let_settings_give_way(spec: TrialSpec) -> None:
    """After the first step, fall back to eager code or another attention kernel where needed."""
    if spec.compile.enabled:
        torch._dynamo.config.suppress_errors = True
    if not spec.leaves("attention") and spec.speed["attention"] != "auto":
        allow_other_kernels(spec.speed["attention"])


class _Tally:
    def __init__(self, totals: Totals, meter: Meter, watcher: Watcher) -> None:
        self._totals, self._meter, self._rhythm = totals, meter, watcher.rhythm
        self._recent: deque[Step] = deque(maxlen=_FIRST_STEPS)
        self._running: deque[Step] = deque()  # the device may not have ended these yet
        self._timed: Block | None = None
        self._seconds: Counter[str] = Counter()
        self._count = watcher.steps
        self.sizes: dict[str, int] = {}

    def add(self, step: Step) -> Step:
        self._running.append(step)
        return step

    def _count_ended(self) -> None:
        while self._running and (end := self._running[0].end) and end.has_passed():
            self._recent.append(step := self._running.popleft())
            self._count += 1
            if self._count <= _FIRST_STEPS or step.compiled:
                kind = "first steps and compiling"
            elif not step.is_usual:
                kind = f"steps with {' and '.join(sorted(step.activities))}"
            else:
                kind, block = "steps", self._totals.block([step])
                self._timed = joined(self._timed, block) if self._timed else block
            self._seconds[kind] += step.seconds  # type: ignore[assignment]

    def send(self) -> None:
        self._count_ended()
        if self._rhythm.micro_batches and self._recent:
            notice_growth(self._rhythm, self._totals, self._recent)
        memory = self._meter.read()
        if link.spec().memory_cap and (memory.peak_bytes or 0) > memory.cap_bytes:
            link.channel().warn(
                "over_cap",
                f"The run took {format_size(memory.peak_bytes or 0)}, which is over the cap, for "
                "something that no trial saw. It was allowed to, so that it could go on.",
            )
        link.channel().send(
            phase="training",
            blocks=[self._timed] if self._timed else [],
            memory=dataclasses.replace(memory, **self.sizes),  # type: ignore[arg-type]
            last_loss=self._recent[-1].loss if self._recent else None,
            training=TrainingNote(steps=self._count, seconds=dict(self._seconds)),
            steps_seen=self._count,
        )
