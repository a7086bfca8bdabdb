"""How batch_size, accumulation, global_batch_size and token_budget determine each other."""

from dataclasses import dataclass

from sweep.base.errors import BadInput

# The most samples in one step. It also bounds `tune`'s search where the user gives no range.
MAX_GLOBAL_BATCH = 2**24


@dataclass(frozen=True, kw_only=True)
class BatchPlan:
    batch_size: int | None
    accumulation: int | None
    global_batch_size: int | None


def plan_batch(
    asked: BatchPlan, *, token_budget: int | None, world_size: int, size_is_given: bool
) -> BatchPlan:
    """Work out the batch settings that were left out from those that were given.

    `size_is_given` says that the user set batch_size. If it is only the default, then
    global_batch_size and accumulation together replace it.
    """
    size, accumulation, total = asked.batch_size, asked.accumulation, asked.global_batch_size
    if token_budget is not None:
        return _plan_budget(asked, world_size, size_is_given)
    if total is not None and accumulation is not None and not (size and size_is_given):
        size = _divide(total, accumulation, "accumulation", world_size)
    if size is None:
        raise BadInput("batch_size needs a value, unless token_budget is set.")
    if total is not None:
        implied = _divide(total, size, "batch_size", world_size)
        if accumulation not in (None, implied):
            raise BadInput(
                f"accumulation={accumulation} contradicts global_batch_size={total} and "
                f"batch_size={size}; use accumulation={implied}, or leave it out."
            )
        accumulation = implied
    accumulation = accumulation or 1
    total = size * accumulation * world_size
    if total > MAX_GLOBAL_BATCH:
        raise BadInput(
            f"batch_size and accumulation give {total:,} samples a step; "
            f"the limit for global_batch_size is {MAX_GLOBAL_BATCH:,}."
        )
    return BatchPlan(batch_size=size, accumulation=accumulation, global_batch_size=total)


def _plan_budget(asked: BatchPlan, world_size: int, size_is_given: bool) -> BatchPlan:
    total = asked.global_batch_size
    if size_is_given and asked.batch_size is not None:
        raise BadInput("token_budget stands in place of batch_size; give only one of them.")
    if total is None:
        return BatchPlan(
            batch_size=None, accumulation=asked.accumulation or 1, global_batch_size=None
        )
    if asked.accumulation is not None:
        raise BadInput(
            "With token_budget and global_batch_size the number of micro-batches varies; "
            "leave accumulation out."
        )
    _divide(total, world_size, "parallel.world_size", 1)
    return BatchPlan(batch_size=None, accumulation=None, global_batch_size=total)


def _divide(total: int, part: int, key: str, world_size: int) -> int:
    """`total / (part * world_size)`, which must be whole. `key` names `part` in the error."""
    unit = part * world_size
    if total % unit == 0:
        return total // unit
    below = total - total % unit
    choices = f"{below} or {below + unit}" if below else f"{unit}, or a smaller {key}"
    ranks = f" x parallel.world_size={world_size}" if world_size > 1 else ""
    raise BadInput(
        f"global_batch_size={total} is not a multiple of {key}={part}{ranks}; "
        f"use global_batch_size={choices}."
    )
