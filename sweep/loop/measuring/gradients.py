"""The first step's loss, gradients and buffers, for the check of a winner's maths."""

from typing import Any

import torch

from sweep.loop.assembly import Assembly
from sweep.loop.runner import Runner
from sweep.trial.order import WorkOrder
from sweep.trial.sketch import prepare, random_state, sketches


def sketch_gradients(assembly: Assembly, order: WorkOrder) -> None:
    model, device, runner = assembly.caller.model, assembly.place.device, Runner(assembly)
    rounding = prepare(model, order, device, [assembly.numerics.compute], assembly.target.undo)
    replays = assembly.spec.speed["cuda_graph"]
    if replays:  # its first step is not replayed yet
        state = {name: value.clone() for name, value in model.state_dict().items()}
        with torch.random.fork_rng([device]):
            Runner(assembly).first_step(assembly.feed.steps())
        model.load_state_dict(state)
    before, found = random_state(device), dict[str, Any]()

    def mark(phase: str) -> None:
        if phase == "optimizer":
            scale = assembly.step.setup.scaler.get_scale()
            found.update(sketches(model))
            found["gradients"] = [each / scale for each in found["gradients"]]

    if not replays:
        runner.first_step(assembly.feed.steps(), mark)
    while runner.steps_run == runner.skipped_updates:  # fp16 may skip its first updates
        runner.block(assembly.feed.steps(), 1, mark)
    assembly.channel.send(
        loss=[runner.values.get("loss")],
        **found,
        rounding=rounding,
        draws_random_numbers=random_state(device) != before,
    )
