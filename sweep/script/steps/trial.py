"""A trial of a script. Each `yield` lets the script make one step."""

import dataclasses
import functools
import math
import time

from sweep.base.errors import Unsupported
from sweep.records.record import Block
from sweep.script import link
from sweep.script.lines.finding import find_slow_lines
from sweep.script.loaders.longest import NONE_LONGER, longest_index
from sweep.script.loaders.watching import LOADERS
from sweep.script.replay.applying import MOST_STEPS_TO_A_REPLAY
from sweep.script.script_model import Observing, ScriptEnded, ScriptModel
from sweep.script.seeing.counting import notice_growth
from sweep.script.seeing.length import Length
from sweep.script.seeing.watcher import Step
from sweep.script.steps.timing_plan import lengths_vary, plan_timing
from sweep.speed.structure import find_layers
from sweep.trial.failures import MOST_SKIPS_IN_A_ROW, Diverged
from sweep.trial.memory.footprint import state_sizes
from sweep.trial.memory.modules import ModuleCosts
from sweep.trial.memory.step_memory import MemoryTimeline
from sweep.trial.protocol import Steps, TimingPlan, Trial
from sweep.trial.ranks import Ranks
from sweep.trial.state.dataset_state import generators_in
from sweep.trial.state.random_state import global_generators, keeping_state
from sweep.trial.stopwatch import synchronize
from sweep.trial.timeline import profiler_for, top_kernels
from sweep.trial.timing import Timed, joined

_FIRST_STEPS = 3  # they show the batch, even if one of them is an epoch's last
_MOST_STEPS_TO_LONGEST = 64  # loader workers have at most this many batches ready before it
# A second rollout is awaited for this long, or for this many times as long as the first took.
_CYCLE_SECONDS, _CYCLE_TIMES = 3.0, 10
_MEMORY_SECONDS = 0.5  # how often the ranks that do not time anything report their memory


def run_trial(subject: ScriptModel) -> Observing:
    trial = _ScriptTrial(subject)
    try:
        yield from trial.run()
    except ScriptEnded:
        return subject.rank == 0 and trial.finish_short()
    return True


class _ScriptTrial(Trial):
    def __init__(self, subject: ScriptModel) -> None:
        meter = subject.make_meter()
        super().__init__(subject.spec, meter, Ranks(), subject.channel, link.order().stop_below)
        self.channel.send(memory=meter.limits)
        link.undo.callback(meter.release)
        self._subject, self._watcher = subject, subject.watcher
        self._first: list[Step] = []
        self._lengths: list[int] = []  # of the whole run, as each of the first steps has it
        self._unchecked: list[Step] = []  # since the latest look at the loss
        self._compiling: list[Step] = []  # after the first; they compile or record a graph
        self._count = self._untimed = 0
        self._start_seconds: float | None = None  # to the end of the first step, in a new process
        self._spare: list[Block] = []  # each clean step so far, in case the script ends early
        self._unseen = {"evaluation": None, "the longest batch": None}
        self._is_timed = self._lengths_vary = False
        self._is_catching_up = False  # the next block waits for a loader that we have emptied
        self._has_seen_every_loss = True  # before those of `_unchecked`
        self._has_a_queue = subject.device.type == "cuda"
        self._queued: list[Step] = []  # the next block's first step, if it has been taken

    def state_sizes(self) -> dict[str, int]:
        return state_sizes(self._subject.found.model, self._subject.optimizers)

    def _step(self) -> Steps[Step]:
        reads_loops = 0 < self._count < _FIRST_STEPS and not self._subject.trainer
        length = self._watcher.listener = Length() if reads_loops else None
        step = yield
        self._watcher.listener = None
        self._count += 1
        if length and (planned := length.steps(max(map(len, step.batches), default=0))):
            self._lengths.append(planned)
        self._unchecked.append(step)
        if step.compiled and self._count > 1:
            self._compiling.append(step)
        if self._count <= _FIRST_STEPS:
            self._first.append(step)
            self.channel.send(steps_seen=self._count)
        if self._count == _FIRST_STEPS:
            self._subject.learn_batch(self._first)
            trainer = self._subject.trainer  # an epoch's short last step would give too many
            steps = trainer.length() if trainer else min(self._lengths, default=None)
            self._subject.report(planned_steps=steps)
        if "evaluation" in step.activities and self._count > 1:
            self._unseen.pop("evaluation", None)
        return step

    def first_step(self) -> Steps[tuple[float, float | None]]:
        self._watcher.restart()
        first = step = yield from self._step()
        synchronize(self._subject.device)
        while "skipped update" in step.activities:
            if self._count >= MOST_SKIPS_IN_A_ROW:
                raise Diverged("fp16 skips every update, because gradients overflow at any scale.")
            step = yield from self._step()
        self.meter.forgive_retries()
        if not link.order().number:
            self._start_seconds = time.time() - (link.SCRATCH / link.ORDER).stat().st_mtime
        return first.seconds, first.loss

    def find_peak(self) -> Steps[TimingPlan]:
        meter, trainer = self.meter, self._subject.trainer
        if trainer and trainer.evaluate:
            self.channel.enter("evaluation")
            self._watcher.optimizer.zero_grad()  # as the trainer does before it evaluates
            self.sizes["evaluation_bytes"] = meter.watch(self._evaluate)
            meter.enforce("evaluation")
            self.channel.enter("warm-up")
        if trainer:
            self._unseen.pop("evaluation", None)
        awaited = self._ask_for_longest()
        timeline = MemoryTimeline(self._subject.device)
        with self._subject.watching(meter), self._subject.limiting_tokens():
            if not meter.always_on:
                self._watcher.timeline = timeline
                timeline.mark("data")
            for _ in range(_MOST_STEPS_TO_LONGEST):
                step = yield from self._step()
                awaited -= sum(each.is_longest for batches in step.batches for each in batches)
                if awaited <= 0:
                    break
        if not meter.always_on:
            self._watcher.timeline = None
            timeline.mark("end")
            self.channel.send(step_memory=timeline.step_memory(meter.curve))
        yield from self._await_replay()
        self.sizes |= self.state_sizes()
        meter.enforce("training")
        while self._subject.rank:
            yield from self._report_memory()
        while self._count < _FIRST_STEPS:
            yield from self.block(1)
        yield from self._await_rollout()
        self._lengths_vary = lengths_vary(self._subject, self._first)
        yield from self._drain()
        self._untimed = self._count
        return plan_timing(self._subject, self._first, self._count)

    def _drain(self) -> Steps[None]:
        """Where lengths vary, the timed steps follow each other, so the loader is emptied before.

        If the loader is the limit, its queue then stays empty until a compilation pauses the steps.
        """
        if self._lengths_vary and LOADERS.training and LOADERS.training.settings["data.workers"]:
            LOADERS.empty()
            yield from self._step()

    def _await_replay(self) -> Steps[None]:
        while reason := self._subject.why_nothing_replays():
            if self._count >= MOST_STEPS_TO_A_REPLAY:
                raise Unsupported(reason)
            yield from self._step()

    def _await_rollout(self) -> Steps[None]:
        """Whole cycles of rollouts and updates are timed, so their length must be known."""
        rhythm = self._watcher.rhythm
        deadline = time.monotonic() + max(_CYCLE_SECONDS, _CYCLE_TIMES * self._first[0].seconds)
        while rhythm.has_rollouts and rhythm.cycle is None:
            if time.monotonic() > deadline:
                rhythm.has_rollouts = False
                return self.channel.warn(
                    "rollout",
                    "The script generated or acted before its first update, and not again within "
                    f"{self._count:,} steps. That cannot be measured, so this figure is of its "
                    "updates alone.",
                )
            yield from self._step()
        return None

    def _evaluate(self) -> None:
        trainer, model = self._subject.trainer, self._subject.found.model
        assert trainer is not None and trainer.evaluate is not None
        modes = {module: module.training for module in model.modules()}
        model.eval()
        trainer.evaluate()
        for module, mode in modes.items():
            module.training = mode
        self._watcher.forget_activities()

    def _ask_for_longest(self) -> int:
        """Have the loader put the data's longest example into some batches. Gives how many."""
        stream, index = LOADERS.training, link.order().longest_index
        if stream is None or not stream.has_plain_batches:
            return 0
        if index is None:  # reading draws random numbers, and only a run's first trial reads
            with keeping_state([*global_generators(), *generators_in(stream.dataset)]):
                index = longest_index(stream.dataset)
        self._subject.report(longest_index=index)
        if index is not None:
            self._unseen.pop("the longest batch")
        if index in (None, NONE_LONGER):
            return 0
        LOADERS.empty()  # so that it comes at once, however many batches the workers have ready
        return LOADERS.lengthen(stream.dataset, index)

    def _report_memory(self) -> Steps[None]:
        self.meter.enforce("training")
        self.channel.send(memory=dataclasses.replace(self.meter.read(), **self.sizes))
        sent = time.monotonic()
        while time.monotonic() < sent + _MEMORY_SECONDS:
            yield from self._step()

    def block(self, wanted: int) -> Steps[Timed]:
        """Steps that evaluate or save are left out. Each step has its own start and end.

        In a real run, the host loads a batch while the GPU ends the step before. So timed blocks
        follow each other without a wait: each is read once the next one's first step is queued.
        """
        steps, self._queued = self._queued, []
        runs_on, is_disturbed = self.is_timing and self._has_a_queue, False
        if not steps or (steps[0].end and steps[0].end.has_passed()):
            synchronize(self._subject.device)
            self._watcher.restart()
        try:
            if runs_on and not steps:  # this one begins on an idle GPU
                is_disturbed = (yield from self._step()).compiled
            while len(steps) < wanted + runs_on:
                step = yield from self._step()
                if step.is_usual:
                    steps.append(step)
            is_disturbed = is_disturbed or any(step.compiled for step in steps)
            if runs_on:
                last = steps.pop()
                self._queued = [] if is_disturbed else [last]
        finally:
            clean = [step for step in steps if not (step.compiled or self._is_catching_up)]
            self._is_catching_up = False
            self._spare += [self._subject.totals.block([step]) for step in clean]
            if self._queued:  # a look at the loss would wait, and the losses must not pile up
                self._unchecked, self._has_seen_every_loss = [*self._queued], False
            elif steps:
                synchronize(self._subject.device)
                self._check_loss(steps[-1])
        notice_growth(self._watcher.rhythm, self._subject.totals, steps)
        if is_disturbed:
            yield from self._drain()
        if is_disturbed or not self.is_timing:  # timing starts again after a disturbance
            self._untimed = self._count
        return Timed(self._subject.totals.block(steps), is_disturbed)

    def _check_loss(self, step: Step) -> None:
        self.channel.send(last_loss=(loss := step.loss), steps_seen=self._count)
        if loss is not None and not math.isfinite(loss):
            is_finite = [math.isfinite(each.loss or 0) for each in reversed(self._unchecked)]
            since = self._count + 1 - [*is_finite, True].index(True)
            earlier = "" if True in is_finite or self._has_seen_every_loss else " or earlier"
            raise Diverged(f"The script's loss has been {loss} since step {since}{earlier}.")
        self._unchecked.clear()
        self._has_seen_every_loss = True

    def empty_loader(self) -> None:
        LOADERS.empty()
        self._is_catching_up = True

    def timing_ended(self) -> None:
        if self._queued:
            self._check_loss(self._queued.pop())
        untimed = self._untimed if self._lengths_vary else None
        start = self._start_seconds
        if start and self.blocks:
            usual = self.blocks[-1].seconds / self.blocks[-1].steps
            start += sum(max(0.0, step.seconds - usual) for step in self._compiling)
        self._subject.report(unseen=tuple(self._unseen), untimed_steps=untimed, start_seconds=start)
        self._is_timed = True

    def explain(self, catch_up_steps: int) -> Steps[None]:
        if catch_up_steps:
            LOADERS.empty()
        for _ in range(catch_up_steps):
            yield from self._step()
        yield from self._time_phases(self.blocks[-1].steps)
        self._subject.examine_the_data_set()
        if self.spec.profile:
            self.channel.enter("profile")
            yield from self._profile()
        if link.order().finds_slow_lines:
            yield from find_slow_lines(self._subject, self._step)

    def _time_phases(self, steps: int) -> Steps[None]:
        device, watcher = self._subject.device, self._watcher
        # A pass in which the script evaluates or saves would count that time as a wait for data.
        for length in (steps, 1, 1, 1):
            synchronize(device)
            timeline = watcher.timeline = MemoryTimeline(device)
            timeline.mark("data")
            seen, waited = [], LOADERS.waited_seconds
            for _ in range(length):
                seen.append((yield from self._step()))
            timeline.mark("end")
            watcher.timeline = None
            synchronize(device)
            if all(step.is_usual for step in seen) and {"forward", "backward"} <= {*timeline.names}:
                phases = timeline.by_phase(length)
                if LOADERS.training:  # the rest is the script's own, and no loader setting helps
                    loading = min(phases["data"], (LOADERS.waited_seconds - waited) / length)
                    phases |= {"data": loading, "other": phases["data"] - loading}
                self.channel.send(phase_seconds=phases, host_share=timeline.host_share())
                if self.meter.always_on and not self._subject.spec.replays:
                    self.channel.send(step_memory=timeline.step_memory())
                return

    def _profile(self) -> Steps[None]:
        with profiler_for(self._subject.device) as profiler:
            yield from self._step()
            synchronize(self._subject.device)
        profiler.export_chrome_trace(str(link.SCRATCH / link.TRACE))
        self.channel.send(**top_kernels(profiler, self._subject.device))
        model, spec, script = self._subject.found.model, self.spec, self._subject.facts.script
        has_own_compiler = script and "compile" in script.own
        if not (spec.compile.scope == "model" or spec.replays or has_own_compiler):
            costs = ModuleCosts(model, find_layers(model), self._subject.device)
            with costs.watching():
                yield from self._step()
            self.channel.send(modules=costs.costs())

    def finish_short(self) -> bool:
        """The script has ended by itself. Without a timed block, its clean steps must do."""
        if self._is_timed or not self._spare:
            return self._is_timed
        self.meter.enforce("training")
        if not self.blocks:
            # As far as there are enough, the earliest count as warm-up.
            spare = self._spare[len(self._spare) // 4 :]
            size = math.ceil(len(spare) / self.spec.measure.blocks)
            parts = (spare[start : start + size] for start in range(0, len(spare), size))
            self.blocks = [functools.reduce(joined, part) for part in parts]
        self.channel.warn(
            "short_script",
            f"The script ended after {self._count} steps, so only "
            f"{sum(block.steps for block in self.blocks)} of them were timed; let it train for "
            "longer to get a steadier figure.",
        )
        self._lengths_vary = False  # too few steps were timed for later trials to follow
        self.send_figures()
        return True
