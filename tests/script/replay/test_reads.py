"""A replay never misses what a forward reads from Python, or does there."""

import dataclasses
import functools
import itertools
import math
import multiprocessing
import random
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tests.script.replay.loops import (
    LATE,
    OPTIONS,
    STEPS,
    Net,
    Reversed,
    assert_as_eager,
    hooking,
    replayed,
    set_the_global,
    train,
)


def swap_weights(model):
    model.last.weight.data = model.last.weight.data * 2


@pytest.mark.parametrize(
    "late",
    [
        lambda model: model.first.requires_grad_(True),
        lambda model: setattr(model.drop, "p", 0.5),
        lambda model: model.norm.eval(),
        lambda model: setattr(OPTIONS, "scale", 0.5),
        lambda model: setattr(Net, "gain", 0.5),
        lambda model: setattr(model, "gain", 0.5),
        lambda model: model.rates.update(hidden=0.5),
        lambda model: model.array.fill(0.5),
        lambda model: setattr(model, "drop", nn.Identity()),
        lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
        set_the_global,
        swap_weights,
    ],
)
def test_a_late_change_is_recorded_again(device, late):
    assert assert_as_eager(device, habit="frozen", late=late).replays > LATE


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def test_a_late_change_behind_a_partial_and_slots_is_seen(device):
    def inside():
        return functools.partial(lambda model, hidden, own: hidden * own.gain, own=Slotted())

    def late(model):
        model.inside.keywords["own"].gain = 0.5

    assert assert_as_eager(device, inside=inside, late=late).replays > LATE


def imported_here(_):
    import late_settings

    return late_settings.unusual_gain


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: types.SimpleNamespace(), lambda owner: math.prod(vars(owner).values())),
        (lambda: torch.ones(()), lambda owner: owner.unusual_gain),
        (lambda: weakref.proxy(sys.modules["late_settings"]), lambda owner: owner.unusual_gain),
        (lambda: sys.modules["late_settings"], imported_here),
        (lambda: multiprocessing.Value("d"), lambda owner: owner.value),
    ],
)
def test_a_late_change_is_seen_however_it_is_read(device, monkeypatch, make, read):
    monkeypatch.setitem(sys.modules, "late_settings", module := types.ModuleType("late_settings"))
    module.__file__, owners, name = __file__, [], "unusual_gain"

    def change(gain):
        setattr(owners[-1], "value" if hasattr(owners[-1], "value") else name, gain)

    def inside():
        owners.append(make())
        change(1.0)
        owner = None if read is imported_here else owners[-1]
        return lambda model, hidden: hidden * read(owner)

    assert assert_as_eager(device, inside=inside, late=lambda _: change(0.5)).replays > LATE


def test_a_global_that_has_a_layers_name_does_not_stop_replays(device):
    source = "def forward(self, x): return self.output(x)"
    exec(source, script := {})
    model = type("Model", (nn.Module,), {"forward": script["forward"]})()
    model.output = nn.Linear(2, 2, device=device)
    replayer = replayed(model, device)
    for _ in range(20):
        script["output"] = model(torch.ones(2, device=device))
        script["output"].sum().backward()
    assert replayer.replays > 10


def test_a_model_that_keeps_changing_is_told_when_its_replays_end(device):
    replayed(model := nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU()).to(device), device)
    with pytest.warns(UserWarning, match="now off, because the model has changed 8 times"):
        for step in range(500):
            model[1].negative_slope = step // 50 / 10
            model(torch.ones(2, device=device)).sum().backward()


def test_a_late_hook_runs_in_every_call(device):
    calls = []

    def add_hook(model):
        model.norm.register_forward_hook(lambda *_: calls.append(1))

    assert "hooks" in assert_as_eager(device, late=add_hook).obstacle
    assert len(calls) == 2 * (STEPS - LATE)


def counting(model, hidden):
    model.calls = getattr(model, "calls", 0) + 1
    return hidden * (1 + (model.calls > LATE))


def keeping(model, hidden):
    model.features = hidden.detach()
    return hidden


def with_a_counter(counter):
    return lambda model, hidden: hidden * (1 + (next(counter) > LATE))


def with_a_generator(generator):
    return lambda model, hidden: hidden * (1 + (generator.random() < 0.05))


def with_a_weight(weight):
    return lambda model, hidden: hidden * weight.to(hidden.device)


def with_a_hidden_iterator(values):
    return lambda model, hidden: hidden * next(values)


@pytest.mark.parametrize(
    ("inside", "reason"),
    [
        (lambda: counting, "changes `calls`"),
        (lambda: lambda model, hidden: Reversed.apply(hidden), "backward pass of its own"),
        (lambda: hooking, "hooks"),
        (lambda: keeping, "changes `features`"),
        (lambda: with_a_counter(itertools.count()), "changes some state"),
        (lambda: with_a_generator(random), "random numbers on the host"),
        (lambda: with_a_generator(np.random.default_rng(0)), "random numbers on the host"),
        (lambda: lambda model, hidden: hidden / hidden.abs().max().item(), "waits for the GPU"),
        (lambda: lambda model, hidden: hidden * (model.spare.bias.grad is None), "reads gradients"),
        (lambda: lambda model, hidden: print(end="") or hidden, "calls `print`"),
    ],
)
def test_a_forward_with_python_of_its_own_stays_eager(device, inside, reason):
    replayer = assert_as_eager(device, inside=inside)
    assert reason in replayer.obstacle and not replayer.replays


def test_a_tensor_from_outside_still_gets_its_gradient(device):
    weight = torch.ones((), device=device, requires_grad=True)
    assert (
        "neither its weight"
        in train(device, True, inside=lambda: with_a_weight(weight))[1].obstacle
    )


def test_state_that_cannot_be_seen_shows_in_the_results(device):
    _, replayer = train(device, True, inside=lambda: with_a_hidden_iterator(iter(range(1, 999))))
    assert "other results" in replayer.obstacle and not replayer.replays
