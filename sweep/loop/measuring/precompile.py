"""Fill the compile cache with as little memory as possible, so that several jobs fit at once."""

import contextlib
import os

from sweep.base.host import host_cores
from sweep.loop.assembly import assemble
from sweep.loop.feed import shortened
from sweep.loop.measuring.forgetting import forgetting
from sweep.loop.runner import Runner
from sweep.trial.channel import Channel
from sweep.trial.order import WorkOrder
from sweep.trial.stopwatch import cache_refused, cache_was_cold

_KERNEL_COMPILERS = 8  # more seldom have a kernel to work on


def fill_compile_cache(order: WorkOrder, channel: Channel) -> None:
    if order.device != "cpu":
        _fork_kernel_compilers()
    assembly = assemble(order, channel)
    runner, feed, setting = Runner(assembly), assembly.feed, assembly.spec.compile
    # Without an update the optimizer has no state, and the gradients need not be right.
    assembly.step.setup.update = lambda: None  # type: ignore[method-assign]
    forgetful = setting.scope == "blocks" and not setting.wants_cuda_graphs
    with forgetting() if forgetful else contextlib.nullcontext():
        seconds = runner.first_step(shortened(feed.steps(), 1)).block.seconds
        if feed.varied:  # a second shape compiles once more, for all shapes
            seconds += runner.block(feed.typical(), feed.period).block.seconds
            seconds += sum(runner.block(micros, 1).block.seconds for micros in feed.worst())
    compile_seconds = seconds if cache_was_cold() else None
    channel.send(compile_seconds=compile_seconds, cache_refused=cache_refused())


def _fork_kernel_compilers() -> None:
    """Before CUDA is touched. Inductor's own pool would spend seconds on importing torch."""
    from torch._inductor import config  # deferred: eager trials need none of this
    from torch._inductor.async_compile import AsyncCompile

    config.worker_start_method = "fork"
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        config.compile_threads = min(host_cores(), _KERNEL_COMPILERS)
    AsyncCompile.wait_pool_ready()
