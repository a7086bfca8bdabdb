"""Where a step's time goes: by its phases, and by its kernels."""

import contextlib
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from sweep.records.record import Kernel

_LOG_LEVEL = "KINETO_LOG_LEVEL"
_TOP_KERNELS = 25  # about a screen of rows in the report


class Moment:
    """Now. On a GPU it is an event in the queue, so that nothing has to wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._event: Any = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))
        self.host_seconds = time.perf_counter()

    def has_passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def since(self, earlier: "Moment") -> float:
        """Seconds on the device. It waits until this moment has passed."""
        if self._event is None:
            return self.host_seconds - earlier.host_seconds
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event) / 1000)


class Timeline:
    """The moments at which phases began. A last mark ends the last phase."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.names: list[str] = []
        self._moments: list[Moment] = []

    def mark(self, phase: str) -> None:
        self.names.append(phase)
        self._moments.append(Moment(self._device))

    def _seconds(self, index: int) -> float:
        return self._moments[index + 1].since(self._moments[index])

    def by_phase(self, steps: int) -> dict[str, float]:
        """Seconds in one step."""
        seconds: dict[str, float] = defaultdict(float)
        for index, name in enumerate(self.names[:-1]):
            seconds[name] += self._seconds(index) / steps
        return dict(seconds)

    def by_step(self, total_seconds: float) -> list[tuple[float, float]]:
        """Each step's wait for data, and its whole time. The last step ends with the total."""
        steps, data, whole = [], 0.0, 0.0
        for index, name in enumerate(self.names[:-1]):
            seconds = self._seconds(index)
            whole += seconds
            if name == "data":
                data += seconds
            if name == "optimizer":
                steps.append((data, whole))
                data = whole = 0.0
        return [*steps, (data, max(whole, total_seconds - sum(time for _, time in steps)))]

    def host_share(self) -> float | None:
        """The share of the first micro-batch's time that the host took to launch its kernels.

        The device must have been idle when it began. At 1, the device was waiting for the host.
        """
        if self._device.type != "cuda":
            return None
        start = self._moments[self.names.index("forward")]
        end = self._moments[self.names.index("backward") + 1]
        return min(1.0, (end.host_seconds - start.host_seconds) / end.since(start))


@contextlib.contextmanager
def _unannounced() -> Iterator[None]:
    """The first profiler reads this variable. Below this level, each prints its start and end."""
    before, os.environ[_LOG_LEVEL] = os.environ.get(_LOG_LEVEL), "6"
    try:
        yield
    finally:
        del os.environ[_LOG_LEVEL]
        os.environ.update({_LOG_LEVEL: before} if before else {})


@contextlib.contextmanager
def profiling(**options: Any) -> Iterator[profile]:
    with contextlib.ExitStack() as stack:
        with _unannounced(), warnings.catch_warnings():  # torch 2.10 and 2.11 warn at every start
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            profiler = stack.enter_context(profile(**options))
        yield profiler


def profiler_for(device: torch.device) -> contextlib.AbstractContextManager[profile]:
    on_gpu = [ProfilerActivity.CUDA] if device.type == "cuda" else []
    return profiling(activities=[ProfilerActivity.CPU, *on_gpu])


def top_kernels(profiler: profile, device: torch.device) -> dict[str, Any]:
    """The keys are a record's fields."""
    on_gpu = device.type == "cuda"
    kernels = [
        Kernel(
            name=event.key[:200],
            calls=event.count,
            seconds=(event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6,
        )
        for event in profiler.key_averages()
        if not event.is_user_annotation and (event.device_type == DeviceType.CUDA) == on_gpu
    ]
    return {
        "kernels": sorted(kernels, key=lambda kernel: -kernel.seconds)[:_TOP_KERNELS],
        "kernel_seconds": sum(kernel.seconds for kernel in kernels),
    }
