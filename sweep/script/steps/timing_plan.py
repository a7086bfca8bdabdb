"""Decide which of a script's steps a trial times, from what its first steps have shown."""

import dataclasses
import math
from collections.abc import Sequence

from sweep.catalog.spec import Measure
from sweep.script import link
from sweep.script.loaders.longest import NONE_LONGER
from sweep.script.loaders.watching import LOADERS
from sweep.script.script_model import ScriptModel
from sweep.script.seeing.totals import counted_in
from sweep.script.seeing.watcher import Step
from sweep.trial.protocol import TimingPlan
from sweep.trial.timing import is_warm_up

# Where lengths vary, a block has this many steps, or as many as fit in this time.
_VARIED_STEPS, _VARIED_SECONDS = 8, 1.0


def plan_timing(subject: ScriptModel, first: Sequence[Step], steps_done: int) -> TimingPlan:
    measure, script = subject.spec.measure, subject.facts.script
    if (
        measure.warmup_steps is None
        and is_warm_up(first[-1].seconds, measure)
        and not first[-1].compiled
    ):
        measure = dataclasses.replace(measure, warmup_steps=0)
    if (cycle := subject.watcher.rhythm.cycle or 1) > 1:
        return TimingPlan(measure, cycle)
    if lengths_vary(subject, first):
        return _on_the_same_data(subject, measure, first[-1], steps_done)
    loader = LOADERS.training and LOADERS.training.settings
    if not (loader and (workers := loader["data.workers"]) and script):
        return TimingPlan(measure)
    # Workers deliver in bursts, so a block holds whole rounds of them.
    period = workers // math.gcd(workers, subject.totals.micro_batches(first[-1]))
    ready = math.ceil(workers * loader["data.prefetch"] / (script.accumulation or 1))
    return TimingPlan(measure, period, ready)


def lengths_vary(subject: ScriptModel, first: Sequence[Step]) -> bool:
    script = subject.facts.script
    if link.order().timed_samples or (script and script.longest_index not in (None, NONE_LONGER)):
        return True
    counted = (each for step in first for each in counted_in(step) if each.tokens is not None)
    lengths = {int(each.tokens or 0) / (each.samples or 1) for each in counted}
    return subject.facts.varied_shapes or len(lengths) > 1


def _on_the_same_data(
    subject: ScriptModel, measure: Measure, last: Step, steps_done: int
) -> TimingPlan:
    """The first trial times enough steps to even the lengths out. The others time the same."""
    if (window := link.order().timed_samples) is None:
        fitting = round(_VARIED_SECONDS / last.seconds)
        return TimingPlan(measure, period=max(1, min(_VARIED_STEPS, fitting)))
    untimed, timed = (round(n / (subject.facts.samples_per_step or 1)) for n in window)
    warm_up = max(0, untimed - steps_done)
    steps = max(timed, measure.steps or 1)
    return TimingPlan(dataclasses.replace(measure, warmup_steps=warm_up, steps=steps))
