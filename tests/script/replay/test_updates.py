"""A replayed update ends at the eager one's weights and state, whatever the script changes."""

import copy
import gc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from sweep.base.undo import Undo
from sweep.script.replay.cuda import Cuda
from sweep.script.replay.updates import replay_updates
from tests.script.replay.simulated_graphs import SimulatedCuda

STEPS, LATE = 24, 10


def replayed(optimizer, device):
    cuda = Cuda(device) if device.type == "cuda" else SimulatedCuda()
    return replay_updates(optimizer, cuda, Undo())


def train(device, replays, kind=AdamW, *, schedule=None, late=None, scales=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
    groups = [{"params": model[0].parameters(), "weight_decay": 0.1}, {"params": [model[2].weight]}]
    optimizer, kept = kind(groups, lr=0.02, fused=True, **options), []
    scheduler = schedule and schedule(optimizer)
    scaler = torch.amp.GradScaler(device.type, growth_interval=3, enabled=scales)
    replayer = replayed(optimizer, device) if replays else None
    optimizer.register_step_post_hook(lambda *_: kept.append(model[0].weight.detach().clone()))
    for step in range(STEPS):
        model.zero_grad()
        if late and step == LATE:
            late(model, optimizer)
        scaler.scale(model(torch.randn(6, 4, device=device)).square().mean()).backward()
        kept.append(model[2].weight.grad)
        scaler.step(optimizer)
        scaler.update()
        if scheduler:
            scheduler.step()
    saved = optimizer.state_dict()
    return (model.state_dict(), saved["state"], kept), saved["param_groups"], replayer


def replays_in(device, *kind, **options):
    ours, theirs = (train(device, each, *kind, **options) for each in (True, False))
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-5, atol=1e-6)
    assert ours[1] == theirs[1]
    return ours[2].replays


@pytest.mark.parametrize(
    ("kind", "options"),
    [(AdamW, {}), (Adam, {"amsgrad": True}), (SGD, {}), (SGD, {"momentum": 0.9, "nesterov": True})],
)
def test_an_update_follows_its_schedule(device, kind, options):
    def schedule(optimizer):
        return lr_scheduler.LambdaLR(optimizer, [lambda n: n / 9, lambda n: n % 3])

    assert replays_in(device, kind, schedule=schedule, **options) >= 2 * (STEPS - 3)


def move_a_weight(model, optimizer):
    model[0].weight.data = model[0].weight.data / 2


def move_its_state(model, optimizer):
    state = optimizer.state[model[0].weight]
    state["exp_avg"].data = torch.zeros_like(state["exp_avg"])


@pytest.mark.parametrize(
    "late",
    [
        move_a_weight,
        move_its_state,
        lambda model, optimizer: model[0].bias.requires_grad_(False),
        lambda model, optimizer: optimizer.state.clear(),
        lambda model, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        lambda model, optimizer: optimizer.add_param_group({"params": [model[2].bias]}),
        lambda model, optimizer: optimizer.param_groups.reverse(),
        lambda model, optimizer: optimizer.param_groups[0].update(weight_decay=0.9),
        lambda model, optimizer: optimizer.param_groups[1].update(betas=[0.1, 0.5]),
    ],
)
def test_an_update_is_recorded_again_after_a_change(device, late):
    assert replays_in(device, late=late) >= 2 * (STEPS - 6)


def test_an_update_whose_options_keep_changing_runs_eagerly(device):
    assert not replays_in(device, schedule=lambda each: lr_scheduler.OneCycleLR(each, 0.1, 99))
    assert not replays_in(device, scales=True)


@pytest.mark.parametrize(("kind", "options"), [(AdamW, {}), (SGD, {"momentum": 0.9})])
def test_an_update_is_not_recorded_while_the_script_drops_its_state(device, kind, options):
    def schedule(optimizer):
        steps = iter(range(STEPS))
        return types.SimpleNamespace(step=lambda: next(steps) < 5 and optimizer.state.clear())

    assert replays_in(device, kind, schedule=schedule, **options) >= 2 * (STEPS - 9)


def test_an_update_that_the_script_compiles_runs_once_in_each_step(device):
    weight = nn.Parameter(torch.zeros(2, device=device))
    replayer = replayed(optimizer := SGD([weight], lr=1, fused=True), device)
    for step in [optimizer.step] * 5 + [torch.compile(optimizer.step, backend="eager")] * 3:
        weight.grad = torch.ones_like(weight)
        step()
    assert replayer.replays and weight.tolist() == [-8, -8]


def test_an_optimizer_is_freed_and_copied_without_its_graphs(device):
    weight = nn.Parameter(torch.zeros(2, device=device))
    replayer = weakref.ref(replayed(optimizer := Adam([weight], fused=True), device))
    for _ in range(5):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert replayer().replays and "_init_group" not in vars(copy.deepcopy(optimizer))
    gc.disable()
    del optimizer
    gc.enable()
    assert replayer() is None


@pytest.mark.parametrize(("size", "dtype"), [(2**24, torch.float32), (2, torch.float64)])
def test_an_update_of_many_weights_or_in_fp64_is_not_recorded(size, dtype):
    optimizer = Adam([nn.Parameter(torch.empty(size, dtype=dtype))])
    assert replayed(optimizer, torch.device("cpu")) is None
