"""A small model and its training loop, to run eagerly and replayed."""

import contextlib
import random
import types

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sweep.script.replay.cuda import Cuda
from sweep.script.replay.replayer import Replayer
from sweep.speed.structure import wrap_forward
from tests.script.replay.simulated_graphs import SimulatedCuda

STEPS, LATE = 50, 20
SCALE, OPTIONS = 1.0, types.SimpleNamespace()


class Net(nn.Module):
    gain = 1.0

    def __init__(self, inside=None):
        super().__init__()
        self.first, self.norm = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)
        self.drop, self.last, self.spare = nn.Dropout(0.2), nn.Linear(16, 3), nn.Linear(16, 1)
        self.inside, self.rates, self.array = inside, {"hidden": 1.0}, np.ones(1)

    def forward(self, x):
        hidden = self.drop(self.norm(self.first(x)).tanh()).flatten(1)
        hidden = hidden * SCALE * OPTIONS.scale * self.gain * self.rates["hidden"] * self.array[0]
        if self.inside:
            hidden = self.inside(self, hidden)
        return {"out": self.last(hidden), "spare": self.spare(hidden), "rows": len(x)}


def replayed(model, device):
    replayer = Replayer(model, Cuda(device) if device.type == "cuda" else SimulatedCuda())
    wrap_forward(model, replayer.wrap)
    return replayer


def train(device, replays, *, habit="", late=None, inside=None):
    global SCALE
    SCALE = OPTIONS.scale = Net.gain = 1.0
    torch.manual_seed(0), random.seed(0)
    model, kept, has = Net(inside and inside()).to(device), [], habit.split().__contains__
    model.first.requires_grad_(not has("frozen"))
    replayer = replayed(model, device) if replays else None
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**18, enabled=has("fp16"))
    narrow = torch.float16 if has("fp16") else torch.bfloat16
    for step in range(STEPS):
        if late and step == LATE:
            late(model)
        for _ in range(3 if has("accumulates") else 1):
            x = torch.randn(5 if has("ragged") and step % 20 == 19 else 8, 2, 6, device=device)
            is_late = step >= LATE and step % 4 == 0
            x.requires_grad_(has("penalty"))
            with torch.autocast(device.type, narrow, enabled=has("fp16") or has("bf16")):
                is_saved = has("checkpoint") and is_late
                result = checkpoint(model, x, use_reentrant=False) if is_saved else model(x)
                loss = result["out"].float().square().sum() / result["rows"]
                if has("twice"):
                    loss = loss + model(x.flip(2))["out"].mean()
            if has("spare") and is_late:
                loss = loss + result["spare"].mean()
            if has("penalty") and is_late:
                (slope,) = torch.autograd.grad(result["out"].sum(), x, create_graph=True)
                loss = loss + slope.square().mean()
            if has("retains"):
                loss.backward(retain_graph=True)
            scaler.scale(loss).backward()
            kept += [result["out"].detach(), loss, model.last.weight.grad.detach()]
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=not has("zeros"))
        if has("evaluates") and step % 10 == 9:
            with torch.no_grad() if step > LATE else contextlib.nullcontext():
                kept += [model.eval()(x)["out"] for _ in range(4)]
            model.train()
    return (model.state_dict(), kept, torch.rand(1, device=device)), replayer


def assert_as_eager(device, **options):
    (ours, replayer), (theirs, _) = (train(device, each, **options) for each in (True, False))
    # The two gradients of a penalty are added in another order. BatchNorm leaves the bias before
    # it a gradient of pure rounding, which Adam scales up.
    for state, *_ in (ours, theirs) if "penalty" in options.get("habit", "") else ():
        del state["first.bias"], state["norm.running_mean"]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)
    return replayer


def set_the_global(model):
    global SCALE
    SCALE = 0.5


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, hidden: hidden.clone())
    backward = staticmethod(lambda _, gradient: -SCALE * gradient)


def hooking(model, hidden):
    hidden.register_hook(lambda gradient: SCALE * gradient)
    return hidden
