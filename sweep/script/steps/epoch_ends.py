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
_MOST_ENDS = 6  # the last stands for all later ones, so it should neither compile nor record
_WARMING_STEPS = 2
_MOST_STEPS_AFTER_A_CUT = 8  # from batches that the script had read ahead
_EVALUATION_SECONDS = 1.5  # a longer pass is cut off here, and its rest is projected


def time_epoch_ends(subject: ScriptModel) -> Observing:
    """It sends `epoch_ends`: for each, its seconds, and the training steps that are among them.

    On a GPU it also sends the peak, as `epoch_peak_bytes`, and whether the script `has_evaluated`.
    """
    return _EpochEnds(subject).run()


class _EpochEnds:
    def __init__(self, subject: ScriptModel) -> None:
        self._subject, self._cutter, meter = subject, _Cutter(), subject.make_meter()
        self._meter = meter if isinstance(meter, GpuMeter) else None
        self._ends: list[tuple[float, int]] = []
        self._activities: set[str] = set()
        self._start: float | None = None  # of the latest end
        self._steps, self._has_compiled = 0, False  # since then
        link.undo.callback(meter.release)
        link.undo.callback(around(_BaseDataLoaderIter, "__next__", self._cutter.next_batch))

    def run(self) -> Observing:
        try:
            yield from self._warm_up()
            while self._needs_another_end() and (stream := LOADERS.training):
                if not (yield from self._cut_short(stream)):
                    return True
                self._note_end()
            if self._ends and (seconds := (yield from self._time_a_short_batch())):
                self._ends[0] = self._ends[0][0] + seconds, self._ends[0][1] + 1
                self._send()
        except ScriptEnded:
            if self._start and not self._ends:  # a last epoch's end has more in it than the others'
                self._note_end()
        return True

    def _needs_another_end(self) -> bool:
        return len(self._ends) < (_MOST_ENDS if self._has_compiled else _ENDS)

    def _hold_to_the_cap(self) -> None:
        """No trial has seen its evaluation. Each call allows for the context as it has grown."""
        if self._meter:
            self._meter.hold()

    def _warm_up(self) -> Steps[None]:
        self._hold_to_the_cap()
        for count in range(1, MOST_STEPS_TO_A_REPLAY):
            yield
            self._hold_to_the_cap()
            if count >= _WARMING_STEPS and not self._subject.why_nothing_replays():
                return

    def _cut_short(self, stream: Stream) -> Steps[bool]:
        """Whether another epoch then began. A script may keep its batches, as `cycle` does."""
        synchronize(self._subject.device)
        stream.length, self._cutter.left_out_seconds = stream.count, 0.0
        self._start, self._steps, self._has_compiled = time.perf_counter(), 0, False
        while LOADERS.training is stream:
            step = yield
            self._activities |= step.activities
            self._has_compiled |= step.compiled
            self._steps += 1
            if self._steps > _MOST_STEPS_AFTER_A_CUT:
                return False
        return True

    def _note_end(self) -> None:
        synchronize(self._subject.device)
        seconds = time.perf_counter() - (self._start or 0) + self._cutter.left_out_seconds
        self._ends.append((seconds, self._steps))
        self._send()
        self._hold_to_the_cap()

    def _send(self) -> None:
        self._subject.channel.send(epoch_ends=self._ends)
        if self._meter:
            peak, has_evaluated = self._meter.read().peak_bytes, "evaluation" in self._activities
            self._subject.channel.send(epoch_peak_bytes=peak, has_evaluated=has_evaluated)

    def _time_a_short_batch(self) -> Steps[float]:
        """The seconds of its step. It is left out where it would be compiled, which is slow."""
        subject = self._subject
        if not (LOADERS.training and (size := self._cutter.short_sizes.get(LOADERS.training))):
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
