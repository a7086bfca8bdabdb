"""What a record tells the search."""

from sweep.records import Record
from sweep.tuning.space import Seen


def projected_rate(record: Record, accumulation: int | None) -> float:
    """Throughput at another accumulation: micro-batches take as long, and so does the update."""
    measured, phases = record.config["accumulation"], record.phase_seconds
    if not (record.ok and accumulation and measured and phases):
        return record.rate
    update = phases.get("optimizer", 0.0) / sum(phases.values())
    return record.rate / (1 - update + update * measured / accumulation)


def seen_in(record: Record, accumulation: int | None) -> Seen:
    memory, status = record.memory, record.status
    if record.ok and "allocator_retries" in record.warnings:
        status = "oom"
    elif record.ok and "recompiled" in record.warnings:
        status = "error"
    if memory is None or memory.optimizer_bytes is None:
        return Seen(status=status, cap_bytes=memory.cap_bytes if memory else None)
    context = memory.context_bytes or 0
    state = (memory.weights_bytes or 0) + (memory.gradients_bytes or 0) + memory.optimizer_bytes
    return Seen(
        status=status,
        rate=projected_rate(record, accumulation) if status == "ok" else 0.0,
        peak_bytes=memory.peak_bytes,
        fixed_bytes=state + context,
        cap_bytes=memory.cap_bytes,
        host_share=record.host_share,
    )
