"""How far job F's bf16 gradients are from those of fp32, with peft's kernels and with ours.

python -m benchmarks.gradient_error [OVERRIDES...]
"""

import dataclasses
import io
import sys
from unittest import mock

import torch

from benchmarks.harness import LORA_JOBS, print_row, trial_of
from sweep.base.undo import Undo
from sweep.loop.assembly import assemble
from sweep.speed.applying import speed_up
from sweep.trial.channel import Channel
from sweep.trial.order import WorkOrder
from sweep.trial.sketch import prepare

_WINNER = "compile=blocks-lean fused_loss=true"


def main() -> None:
    job = f"{LORA_JOBS['F']} batch_size=2 precision=bf16 memory_cap=null {' '.join(sys.argv[1:])}"
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    order = WorkOrder(kind="gradients", configs=(trial_of(job).config,), device=str(device))
    with mock.patch("sweep.speed.lora.apply"):
        assembly = assemble(order, Channel(io.StringIO()))
    model, batch = assembly.caller.model, next(assembly.feed.steps()).batch.data
    prepare(model, order, device, [torch.bfloat16], Undo())
    weights = {each: each.data.clone() for each in model.parameters()}
    torch.backends.cuda.matmul.allow_tf32 = False

    def gradients(in_bf16: bool = True) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
            loss = assembly.built.workload.loss(model, batch)
        loss.backward()
        found = torch.cat([each.grad.flatten() for each in weights if each.requires_grad])
        model.zero_grad()
        for each, saved in weights.items():
            each.data = saved.clone()
        return found

    for each in weights:
        each.data = each.data.float()
    exact, found = gradients(in_bf16=False), {"peft": gradients()}
    speed_up(assembly.target)
    plain = found["our LoRA kernel"] = gradients()
    prepare(model, dataclasses.replace(order, kind="noise"), device, [torch.bfloat16], Undo())
    found["the same, as the check's measure of rounding"] = gradients()
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    speed_up(dataclasses.replace(assembly.target, spec=trial_of(f"{job} {_WINNER}").spec))
    found[_WINNER] = gradients()
    print_row("In bf16", "From fp32", "From the untouched model")
    for name, each in found.items():
        print_row(name, *(f"{(each - to).norm() / to.norm():.2%}" for to in (exact, plain)))


if __name__ == "__main__":
    main()
