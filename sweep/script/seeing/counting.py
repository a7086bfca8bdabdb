"""Check the batch that a script was counted to have against the one that was asked for."""

from collections.abc import Sequence

from sweep.base.errors import Unsupported
from sweep.script import link
from sweep.script.finding import Found
from sweep.script.loaders.watching import LOADERS
from sweep.script.seeing.rhythm import Rhythm
from sweep.script.seeing.totals import Totals
from sweep.script.seeing.watcher import Step
from sweep.script.trainer import Trainer

STATE_IT = "State it with script.samples_per_batch, as a number or as {batch_size}."


def warn_if_unsure(found: Found, step: Step, size: int, optimizers: int) -> None:
    """Without a loader, samples are the rows of the model's first input."""
    modules = found.model.modules()
    doubts = {
        "it calls its model more than once for a backward pass": (
            step.calls > len(step.inputs) * len(found.watched)
        ),
        "it has several optimizers and backward passes": (
            optimizers > 1 and step.backward_passes > 1
        ),
        "its model has layers that take the sequence first": (
            any(getattr(each, "batch_first", True) is False for each in modules)
        ),
        "its batches have a single row, which may be packed": size == 1
        and any(each.tokens is not None for each in step.inputs),
    }
    doubt = next((doubt for doubt, applies in doubts.items() if applies), None)
    if doubt and size != link.spec().batch_size:
        link.channel().warn(
            "unsure_count",
            f"A micro-batch was counted as {size} samples, but that is unsure, because "
            f"{doubt}. {STATE_IT}",
        )


def check_batch(size: int, count: int, total: int) -> None:
    spec, script = link.spec(), link.spec().script
    assert script is not None
    counted = {"batch_size": size, "accumulation": count, "global_batch_size": total}
    wrong = [key for key in counted if getattr(spec, key) not in (None, counted[key])]
    for key in wrong:
        found = f"{key}={getattr(spec, key)}, but the script trains with {counted[key]}"
        if any(map(script.takes, counted)) and (script.takes(key) or key == "global_batch_size"):
            link.channel().warn("batch_size_ignored", f"{found}. Its figures are as counted.")
            return
        name = "accumulation" if key == "global_batch_size" else key
        raise Unsupported(
            f"{found}, which cannot be changed from outside. If it has a flag for it, put "
            f"{{{name}}} in the command, as in `--{name.replace('_', '-')} {{{name}}}`."
        )


def why_loader_is_held(trainer: Trainer, size: int, draws_more: bool) -> str | None:
    """A trainer's own loader must make plain batches of the size that its arguments say."""
    stream = LOADERS.training
    if not trainer.has_own_loader or (
        stream and stream.has_plain_batches and size == trainer.batch_size and not draws_more
    ):
        return None
    reason = "its trainer makes its batches in a way of its own"
    if trainer.is_resized:
        raise Unsupported(f"The batch cannot be changed from outside: {reason}.")
    return reason


def notice_growth(rhythm: Rhythm, totals: Totals, steps: Sequence[Step]) -> None:
    """Larger steps are faster for each sample, which would flatter a trial that follows others."""
    if not rhythm.grows_to(count := min(map(totals.micro_batches, steps))):
        return
    message = f"The script's steps have grown from {rhythm.micro_batches} to {count} micro-batches"
    if link.order().number:
        raise RuntimeError(f"{message}, so this trial needs a start of its own.")
    link.channel().warn("growing_steps", f"{message}. A trial's figure is of its first steps.")
