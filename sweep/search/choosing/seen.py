"""What a record tells the search."""

import re

from sweep.job.space import Seen
from sweep.records.record import Record


def seen_in(record: Record, accumulation: int | None) -> Seen:
    memory, status = record.memory, record.status
    if record.ok and "allocator_retries" in record.warnings:
        status = "oom"
    elif record.ok and record.warnings.keys() & {"recompiled", "other_training"}:
        status = "error"
    if memory is None or memory.optimizer_bytes is None:
        first_word = re.split("[ =]", record.message)[0]
        refused = first_word if status == "unsupported" and first_word in record.varied else None
        return Seen(
            status=status,
            refused=refused,
            failed_to_compile=record.failed_to_compile,
            cap_bytes=memory.cap_bytes if memory else None,
        )
    compiling = record.first_step_seconds if record.compile_cache == "cold" else 0
    context = memory.context_bytes or 0
    state = (memory.weights_bytes or 0) + (memory.gradients_bytes or 0) + memory.optimizer_bytes
    return Seen(
        status=status,
        rate=record.rate_at(accumulation) if status == "ok" else 0.0,
        peak_bytes=memory.peak_bytes,
        fixed_bytes=state + context,
        cap_bytes=memory.cap_bytes,
        host_share=record.host_share,
        data_share=record.share_of("data"),
        spread=record.spread or 0.0,
        seconds=record.wall_seconds - (compiling or 0),
        compile_seconds=record.compile_seconds,
    )
