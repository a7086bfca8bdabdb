"""Sample a script's steps after its trial has been timed."""

import contextlib
import itertools
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from sweep.script.lines.advice import LEAST_SHARE, LEAST_STEPS, slow_lines
from sweep.script.lines.sampling import Line, Sampler, line_of
from sweep.script.loaders.watching import LOADERS, Stream
from sweep.script.replay.cuda import noticing_waits
from sweep.script.script_model import ScriptModel
from sweep.script.seeing.watcher import Step
from sweep.trial.protocol import Steps
from sweep.trial.state.dataset_state import FETCH_SECONDS
from sweep.trial.state.forking import in_a_copy
from sweep.trial.state.references import is_users_code
from sweep.trial.state.user_code import is_users_file
from sweep.trial.timeline import Moment

_SHARE_OF_THE_TIMING = 0.5  # steps are sampled for this share of measure.seconds
_LEAST_SECONDS = 0.2  # fewer samples would be chance
_LOADING_SECONDS = 0.3


def find_slow_lines(subject: ScriptModel, next_step: Callable[[], Steps[Step]]) -> Steps[None]:
    seconds = subject.spec.measure.seconds * _SHARE_OF_THE_TIMING
    if seconds < _LEAST_SECONDS or threading.current_thread() is not threading.main_thread():
        return
    device, total, steps = subject.device, Sampler(), 0
    sampler = Sampler(_idle_part_on(device), lambda: subject.watcher.awaits_backward)
    with sampler.running(), _noting_waits(device) as waits:
        end = time.monotonic() + seconds
        while steps < LEAST_STEPS or time.monotonic() < end:
            sampler.restart()
            if (yield from next_step()).is_usual:
                total.add(sampler)
                steps += 1
    waited = sum(each for place, each in total.idle_seconds.items() if place.doing == "loader")
    is_waiting = waited > LEAST_SHARE * total.seconds.total()
    in_workers = _shares_of_loading(LOADERS.training) if is_waiting and LOADERS.training else {}
    found = slow_lines(total, steps, waits=waits, breaks=_graph_breaks(), in_workers=in_workers)
    subject.channel.send(slow_lines=found)


def _idle_part_on(device: torch.device) -> Callable[[float], float]:
    """One long call may first wait for the GPU and then leave it idle, as a blocking copy does."""
    queue_end = Moment(device)

    def idle_part(seconds: float) -> float:
        nonlocal queue_end
        if device.type != "cuda":
            return seconds
        if torch.cuda.is_current_stream_capturing():
            return 0.0
        is_idle = torch.cuda.default_stream(device).query()
        earlier, queue_end = queue_end, Moment(device)
        has_ended = is_idle and earlier.has_passed()
        return min(seconds, max(0.0, queue_end.since(earlier))) if has_ended else 0.0

    return idle_part


@contextlib.contextmanager
def _noting_waits(device: torch.device) -> Iterator[set[Line]]:
    """Gives the user's lines that wait for the GPU."""
    lines: set[Line] = set()

    def note(message: Any, *_: Any) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        own = (line_of(frame) for frame in frames if is_users_code(frame.f_code))
        lines.update(itertools.islice(own, "synchroniz" in str(message)))

    if device.type != "cuda":
        yield lines
        return
    with noticing_waits("warn"), warnings.catch_warnings():
        warnings.filterwarnings("always", ".*synchroniz")
        warnings.showwarning = torch.compiler.disable(note)
        yield lines


def _graph_breaks() -> set[Line]:
    stacks = (each.user_stack for each in torch._dynamo.utils.graph_break_reasons)
    own = ([frame for frame in stack if is_users_file(frame.filename)] for stack in stacks)
    return {(frames[-1].filename, frames[-1].lineno or 0) for frames in own if frames}


def _shares_of_loading(stream: Stream) -> dict[Line, float]:
    """Its workers cannot be sampled, so a copy of this process loads their next batches."""
    batches = [each.indices for each in stream.asked]

    def sample(_: object) -> dict[Line, float]:
        fetcher = _MapDatasetFetcher(stream.dataset, True, stream.collate, False)
        with contextlib.suppress(Exception), (sampler := Sampler()).running():
            end = time.monotonic() + _LOADING_SECONDS
            for indices in itertools.takewhile(
                lambda _: time.monotonic() < end, itertools.cycle(batches)
            ):
                fetcher.fetch(indices)
        seconds = sampler.seconds
        return {p.line: each / seconds.total() for p, each in seconds.items() if p.doing == "data"}

    if stream.settings["data.workers"] and stream.has_plain_batches:
        with contextlib.suppress(TimeoutError, EOFError):
            return in_a_copy(sample, FETCH_SECONDS)
    return {}
