"""Time one block of steps. A driver tells it of each micro-batch, and of each step's end."""

import math
import os
import threading
import time
from collections.abc import Callable

import torch
from torch._dynamo.utils import counters
from torch._inductor import async_compile

from sweep.base.undo import Undo
from sweep.catalog.groups import Compile
from sweep.records.record import Block
from sweep.trial.ranks import Ranks
from sweep.trial.timing import Timed

_POOL_EXIT_SECONDS = 0.2


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def compiled_graphs() -> int:
    """It also counts CUDA graph recordings. A step that adds to this count is not timed."""
    return int(counters["stats"]["unique_graphs"] + counters["stepsweep"]["recordings"])


def note_recording() -> None:
    counters["stepsweep"]["recordings"] += 1


def compile_in_this_process(setting: Compile, device: torch.device, undo: Undo) -> None:
    """For a trial that was compiled ahead, and so has no use for Inductor's pool of processes."""
    tuning = "max-autotune" in (setting.mode or "")
    if device.type == "cuda" and not tuning and "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        from torch._inductor import config

        undo.set(config, compile_threads=1)


def end_compile_workers() -> None:
    """With a warm cache, Inductor's pool is still importing torch, and would stop only then."""
    pools = [pool for pool in async_compile._pool_set if hasattr(pool, "process")]
    timer = threading.Timer(_POOL_EXIT_SECONDS, lambda: [pool.process.kill() for pool in pools])
    timer.start()
    async_compile.shutdown_compile_workers()
    timer.cancel()
    timer.join()


def cache_refused() -> bool:
    """Whether a graph bypassed Inductor's cache, as recomputed attention does in torch 2.11."""
    return bool(counters["inductor"]["fxgraph_cache_bypass"])


def cache_was_cold() -> bool:
    """Also if the cache is off, or refuses a graph."""
    graphs = counters["inductor"]
    found = graphs["fxgraph_cache_hit"] or counters["aot_autograd"]["autograd_cache_hit"]
    return bool(graphs["fxgraph_cache_miss"] or cache_refused() or not found)


class Stopwatch:
    """It starts when it is made, and waits for the device only then and in `stop`."""

    def __init__(
        self, device: torch.device, ranks: Ranks, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._device, self._ranks, self._clock = device, ranks, clock
        self.steps = 0
        self._counts: list[tuple[int | None, ...]] = []
        self._graphs = compiled_graphs()
        synchronize(device)
        ranks.barrier()
        self._start = clock()

    def micro_batch(
        self, samples: int, tokens: int | None, padded: int | None, trained: int | None = None
    ) -> None:
        self._counts.append((samples, tokens, padded, trained))

    def step_ended(self) -> None:
        self.steps += 1

    def stop(self) -> Timed:
        synchronize(self._device)
        elapsed = self._clock() - self._start
        seconds, compiled = self._ranks.max(elapsed, compiled_graphs() - self._graphs)
        samples, tokens, padded, trained = (
            self._total([counts[place] for counts in self._counts]) for place in range(4)
        )
        block = Block(
            steps=self.steps,
            seconds=seconds,
            micro_batches=len(self._counts),
            samples=samples or 0,
            tokens=tokens,
            padded_tokens=padded,
            trained_tokens=trained,
        )
        return Timed(block, disturbed=compiled > 0)

    def _total(self, counts: list[int | None]) -> int | None:
        """The sum over all ranks, or None if any micro-batch of any rank has no count."""
        (total,) = self._ranks.sum(sum(math.nan if count is None else count for count in counts))
        return None if math.isnan(total) else int(total)
