"""All that a recording asks of CUDA."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from sweep.trial.capture import capturing


@contextlib.contextmanager
def noticing_waits(mode: str) -> Iterator[None]:
    """An operation that waits for the GPU raises under `error`, and warns under `warn`."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that this is a prototype
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Cuda:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator: torch.Generator = torch.cuda.default_generators[device.index or 0]

    def take_a_new_stream(self) -> None:
        """The default one cannot record. When a graph ends, torch frees its stream's workspaces."""
        self._stream = torch.cuda.Stream(self.device)

    @contextlib.contextmanager
    def warming_up(self, *, may_wait: bool) -> Iterator[None]:
        """Kernel libraries set themselves up for each stream anew.

        A wait must be found here, since a recording that fails may leave CUDA unusable.
        """
        torch.cuda.synchronize(self.device)
        try:
            with (
                torch.cuda.stream(self._stream),
                noticing_waits("default" if may_wait else "error"),
            ):
                yield
        finally:
            torch.cuda.synchronize(self.device)

    @contextlib.contextmanager
    def recording(self, after: Any = None) -> Iterator[Any]:
        """It gives the graph, which shares its memory with the graph `after`."""
        graph, pool = torch.cuda.CUDAGraph(), after.pool() if after else None
        # After a failure, torch would stay on our stream.
        with torch.cuda.stream(self._stream), capturing(graph, pool, self._stream):
            yield graph

    @contextlib.contextmanager
    def recording_an_update(self) -> Iterator[Any]:
        """Streams of a high priority are another pool, so no model's workspaces end with it."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.device, priority=-1)
        with torch.cuda.stream(stream), capturing(graph, None, stream):
            yield graph

    def is_recording(self) -> bool:
        """The script may record graphs of its own."""
        return torch.cuda.is_current_stream_capturing()
