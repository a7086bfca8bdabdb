"""A script's first loss, gradients and buffers, for the check of a winner's maths."""

from collections.abc import Iterator

import torch

from sweep.speed.precision import resolve_precision
from sweep.worker.drivers.script import link
from sweep.worker.drivers.script.adopted import Adopted, Observing
from sweep.worker.measure.sketch import prepare, random_state, sketches


def sketch_gradients(adopted: Adopted) -> Observing:
    model, watcher, device = adopted.found.model, adopted.watcher, adopted.device
    rounding = prepare(model, link.order(), device, _compute_types(adopted))
    before, found = random_state(device), {}
    watcher.after_backward = lambda: found.update(sketches(model))
    step = yield
    while "skipped update" in step.activities:  # fp16 is still finding its scale
        step = yield
    watcher.after_backward = None
    if adopted.rank == 0:
        adopted.channel.send(
            loss=[step.loss],
            **{"gradients": [], "buffers": [], **found},
            rounding=rounding,
            draws_random_numbers=random_state(device) != before,
            status="ok",
        )


def _compute_types(adopted: Adopted) -> Iterator[torch.dtype]:
    if torch.is_autocast_enabled(adopted.device.type):
        yield torch.get_autocast_dtype(adopted.device.type)
    if adopted.trainer and adopted.trainer.computes_in:  # its autocast begins inside the model
        yield adopted.trainer.computes_in
    if not adopted.spec.leaves("precision"):
        yield resolve_precision(adopted.spec.precision, adopted.device).compute
