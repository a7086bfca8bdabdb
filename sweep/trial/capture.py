"""Record a CUDA graph while the rest of the process goes on."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def capturing(graph: Any, pool: Any, stream: Any) -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()  # an old graph that is freed meanwhile would spoil the recording
    try:
        # A loader's thread may pin memory meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield
    finally:
        if was_collecting:
            gc.enable()
