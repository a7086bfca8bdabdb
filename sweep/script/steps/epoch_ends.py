"""Time what a plain loop does between two epochs: it evaluates, saves and starts its workers.

Its epochs are cut short for that, and so is a long evaluation. The short batch that ends an epoch
is tried afterwards.
"""

import time
from collections.abc import Callable, Sized
from typing import Any

from torch.utils.data import BatchSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from sweep.script import link
from sweep.script.loaders.watching import LOADERS, Stream, stream_of
from sweep.script.patching import around
from sweep.script.replay.applying import MOST_STEPS_TO_A_REPLAY
from sweep.script.script_model import Observing, ScriptEnded, ScriptModel
from sweep.script.seeing.watcher import FIRST_SHORT_BATCH
from sweep.speed.compile import STEADY_CALLS, has_room_to_run_eagerly
from sweep.trial.memory.meters import GpuMeter
from sweep.trial.protocol import Steps
from sweep.trial.stopwatch import synchronize

_ENDS = 2  # the first also starts workers that may stay, and times the evaluation's kernels
_WARMING_STEPS = 2
_MOST_STEPS_AFTER_A_CUT = 8  # from batches that the script had read ahead
_EVALUATION_SECONDS = 1.5  # a longer pass is cut off here, and its rest is projected


def time_epoch_ends(subject: ScriptModel) -> Observing:
    """It sends `epoch_ends`: for each, its seconds, and the training steps that are among them.

    On a GPU it also sends the peak, as `epoch_peak_bytes`, and whether the script `has_evaluated`.
    """
    cutter, ends, start, steps = _Cutter(), list[tuple[float, int]](), None, 0
    meter, activities = subject.make_meter(), set[str]()

    def hold_to_the_cap() -> None:
        """No trial has seen its evaluation. Each call allows for the context as it has grown."""
        if isinstance(meter, GpuMeter):
            meter.hold()

    def send() -> None:
        subject.channel.send(epoch_ends=ends)
        if isinstance(meter, GpuMeter):
            peak, has_evaluated = meter.read().peak_bytes, "evaluation" in activities
            subject.channel.send(epoch_peak_bytes=peak, has_evaluated=has_evaluated)

    def end_epoch() -> None:
        synchronize(subject.device)
        ends.append((time.perf_counter() - (start or 0) + cutter.left_out_seconds, steps))
        send()
        hold_to_the_cap()

    link.undo.callback(meter.release)
    hold_to_the_cap()
    link.undo.callback(around(_BaseDataLoaderIter, "__next__", cutter.next_batch))
    try:
        for count in range(1, MOST_STEPS_TO_A_REPLAY):
            yield
            hold_to_the_cap()
            if count >= _WARMING_STEPS and not subject.why_nothing_replays():
                break
        while len(ends) < _ENDS and (stream := LOADERS.training):
            synchronize(subject.device)
            stream.length, cutter.left_out_seconds = stream.count, 0.0
            start, steps = time.perf_counter(), 0
            while LOADERS.training is stream:
                activities |= (yield).activities
                steps += 1
                if steps > _MOST_STEPS_AFTER_A_CUT:  # it keeps its batches, as `cycle` does
                    return True
            end_epoch()
        if ends and (seconds := (yield from _time_a_short_batch(subject, cutter))):
            ends[0] = ends[0][0] + seconds, ends[0][1] + 1
            send()
    except ScriptEnded:
        if start and not ends:  # a last epoch's end has more in it than the others'
            end_epoch()
    return True


def _time_a_short_batch(subject: ScriptModel, cutter: "_Cutter") -> Steps[float]:
    """The seconds of its step. It is left out where it would be compiled, which takes too long."""
    if not (LOADERS.training and (size := cutter.short_sizes.get(LOADERS.training))):
        return 0.0
    if subject.spec.compile.enabled:
        if not has_room_to_run_eagerly(subject.spec, subject.device):
            return 0.0
        for _ in range(STEADY_CALLS):
            yield
    subject.channel.send(has_shortened_a_batch=True)
    (stream := LOADERS.training).shortens_to = size
    LOADERS.empty()
    for _ in range(_MOST_STEPS_AFTER_A_CUT):
        step = yield
        if LOADERS.training is not stream:  # the script ends an epoch at such a batch
            break
        if FIRST_SHORT_BATCH in step.activities:
            synchronize(subject.device)
            return float(step.seconds)
    return 0.0


def _short_size(batches: Any) -> int:
    """Of the last batch that this sampler gives, or 0 if that is whole or unknown."""
    is_torchs = type(batches).__iter__ is BatchSampler.__iter__
    is_short = is_torchs and not batches.drop_last and isinstance(batches.sampler, Sized)
    return len(batches.sampler) % batches.batch_size if is_short else 0


class _Cutter:
    def __init__(self) -> None:
        self.short_sizes: dict[Stream, int] = {}
        self._times: dict[Stream, list[float]] = {}  # at which each batch was asked for
        self.left_out_seconds = 0.0

    def next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        stream = stream_of(iterator)
        if stream.has_plain_batches and stream not in self.short_sizes:
            self.short_sizes[stream] = _short_size(iterator._index_sampler)
        (times := self._times.setdefault(stream, [])).append(time.perf_counter())
        later = times[(len(times) + 1) // 2 :]  # the first batches wait for workers to start
        is_long = len(later) > 1 and times[-1] - times[1] > _EVALUATION_SECONDS
        if is_long and not stream.trains and stream.length is None and stream.has_plain_batches:
            seconds = (later[-1] - later[0]) / (len(later) - 1)
            self.left_out_seconds += seconds * (len(iterator) - stream.count)
            stream.length = stream.count
            link.channel().send(has_cut_evaluation=True)
        return original(iterator)
