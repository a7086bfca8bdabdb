"""How live tensors rise and fall over the phases of one step."""

import bisect
import itertools
import time
from collections.abc import Sequence

import torch

from sweep.records.record import PhaseMemory
from sweep.trial.timeline import Timeline

_MICRO_BATCHES = 2  # the second finds gradients already there, as all later ones do


class MemoryTimeline(Timeline):
    """It resets CUDA's peak statistics, so use it once the trial's peak has been read."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._times: list[int] = []
        self._readings: list[tuple[int, int]] = []  # at each mark: bytes, and the peak before it

    def mark(self, phase: str) -> None:
        super().mark(phase)
        self._times.append(time.time_ns())
        if self._device.type == "cuda":
            allocated = torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]
            self._readings.append((allocated["all"]["current"], allocated["all"]["peak"]))
            torch.cuda.reset_peak_memory_stats(self._device)

    def step_memory(self, curve: Sequence[tuple[int, int]] = ()) -> list[PhaseMemory]:
        """Of the first step. A CPU needs its meter's `curve`, from while this was marked."""
        readings = self._readings or self._read(curve)
        phases, micro_batches = [], 0
        pairs = zip(self.names, itertools.pairwise(readings), strict=False)
        for name, ((start, _), (end, peak)) in pairs:
            if name == "optimizer" or (micro_batches < _MICRO_BATCHES and name != "data"):
                phases.append(
                    PhaseMemory(phase=name, start_bytes=start, peak_bytes=peak, end_bytes=end)
                )
            if name == "backward":
                micro_batches += 1
            if name == "optimizer":
                break
        return phases

    def _read(self, curve: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        moments, levels = zip(*curve, strict=True)
        places = [bisect.bisect_right(moments, each) - 1 for each in self._times]
        spans = itertools.pairwise([0, *places])
        return [(levels[last], max(levels[first : last + 1])) for first, last in spans]
