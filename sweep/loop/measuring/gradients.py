"""The first step's loss, gradients and buffers, and the trajectory of the steps for a proof."""

from typing import Any

from sweep.loop.assembly import Assembly
from sweep.loop.runner import Runner
from sweep.trial.order import WorkOrder
from sweep.trial.sketch import Trajectory, prepare, random_state, sketches


def sketch_gradients(assembly: Assembly, order: WorkOrder) -> None:
    model, device, runner = assembly.caller.model, assembly.place.device, Runner(assembly)
    rounding = prepare(model, order, device, [assembly.numerics.compute], assembly.target.undo)
    before, found = random_state(device), dict[str, Any]()
    trajectory, micros = Trajectory(model), assembly.feed.steps()

    def mark(phase: str) -> None:
        if phase == "optimizer":
            scale = assembly.step.setup.scaler.get_scale()
            found.update(sketches(model))
            found["gradients"] = [each / scale for each in found["gradients"]]

    runner.first_step(micros, mark)
    while runner.steps_run == runner.skipped_updates:  # fp16 may skip its first updates
        runner.block(micros, 1, mark)
    found |= {"loss": [runner.values.get("loss")], "rounding": rounding}
    assembly.channel.send(**found, draws_random_numbers=random_state(device) != before)
    for number in range(order.proof_steps):
        if number:
            runner.block(micros, 1)
        trajectory.add(runner.values.get("loss"))
    assembly.channel.send(trajectory=trajectory.steps)
