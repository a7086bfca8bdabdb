"""A replayed model ends at the eager run's weights and kept outputs, whatever its loop does."""

import copy
import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from sweep.script.replay.recording import Recording
from tests.script.replay import simulated_graphs
from tests.script.replay.loops import STEPS, assert_as_eager, replayed
from tests.script.replay.simulated_graphs import SimulatedCuda


@pytest.mark.parametrize(
    "habit",
    [
        *("", "accumulates", "accumulates zeros", "ragged evaluates", "twice", "retains"),
        *("spare", "penalty", "checkpoint", "bf16 accumulates", "fp16"),
    ],
)
def test_a_loop_trains_as_it_does_eagerly(device, habit):
    assert assert_as_eager(device, habit=habit).replays > STEPS / 2


def test_a_gradient_flows_through_an_output_that_the_script_hooks(device):
    class Both(nn.Linear):
        def forward(self, x):
            return (features := super().forward(x)), features.square().sum()

    replayer = replayed(model := Both(2, 2, device=device), device)
    for step in range(12):
        model.zero_grad()
        features, loss = model(torch.ones(2, device=device))
        if step > 9:
            features.register_hook(torch.zeros_like)
        loss.backward()
    assert not model.weight.grad.any()
    assert "made from another" in replayer.obstacle


def test_a_backward_graph_that_is_wrong_is_never_used(monkeypatch):
    def forgetful(self, after=None):
        return simulated_graphs.Graph(records=after is None)

    monkeypatch.setattr(SimulatedCuda, "recording", forgetful)
    replayer = assert_as_eager(torch.device("cpu"))
    assert "other gradients" in replayer.obstacle and not replayer.replays


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_that_cannot_take_fresh_weights_runs_eagerly(device):
    replayer = replayed(model := torch.jit.script(nn.Linear(2, 2, device=device)), device)
    for _ in range(8):
        model(torch.ones(2, device=device)).sum().backward()
    assert model.bias.grad.tolist() == [8, 8] and "recording it failed" in replayer.obstacle


@pytest.mark.filterwarnings("ignore:.*is now off")
def test_a_copy_and_a_changed_argument_are_not_replayed(device):
    class Adding(nn.Linear):
        def forward(self, x, losses=None):
            if losses is not None:
                losses.append(self.weight.square().sum())
            return super().forward(x)

    replayer, x = (
        replayed(model := Adding(2, 2, device=device), device),
        torch.ones(2, device=device),
    )
    teacher = copy.deepcopy(model)
    nn.init.zeros_(model.weight)
    for _ in range(8):
        model(x).sum().backward()
        assert torch.equal(teacher(x), F.linear(x, teacher.weight, teacher.bias))
    assert replayer.replays
    for _ in range(30):
        model(x, losses := []).sum().backward()
        assert len(losses) == 1


def test_a_gan_that_freezes_its_critic_in_each_step(device):
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.LeakyReLU(), nn.Linear(8, 1))
    originals, ends = nn.ModuleList([nn.Linear(2, 4), critic]).to(device), []
    for replays in (True, False):
        torch.manual_seed(1)
        maker, critic = models = copy.deepcopy(originals)
        replayers = [replayed(each, device) for each in models if replays]
        first, second = (torch.optim.SGD(each.parameters(), 0.05, 0.9) for each in models)
        for _ in range(STEPS):
            fake = maker(torch.randn(8, 2, device=device))
            critic.requires_grad_(True).zero_grad()
            real = critic(torch.randn(8, 4, device=device))
            (F.softplus(-real) + F.softplus(critic(fake.detach()))).mean().backward()
            second.step()
            critic.requires_grad_(False)
            maker.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            first.step()
        assert all(
            each.replays > STEPS * 0.8 * n for each, n in zip(replayers, (1, 3), strict=False)
        )
        ends.append(models.state_dict())
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-5)


def test_what_the_script_keeps_does_not_keep_a_forgotten_graph(device):
    """A loop still holds its last loss when the next trial begins, and maybe earlier outputs."""
    replayer, outputs = replayed(model := nn.Linear(2, 2, device=device), device), []
    for _ in range(12):
        outputs.append(model(torch.ones(2, device=device)))
        (loss := outputs[-1].sum()).backward()
    graph = weakref.ref(replayer._cases[0].recordings[0]._inner)
    replayer.forget()
    gc.collect()
    assert replayer.replays and loss.grad_fn and graph() is None
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_recording_holds_no_activations_of_its_warm_ups(device):
    made, alive = [], []

    class Saving(torch.nn.Tanh):
        def forward(self, x):
            alive.append(sum(not each.expired() for each in made))
            made.append(StorageWeakRef((hidden := x.tanh()).untyped_storage()))
            return hidden * 2

    model = nn.Sequential(nn.Linear(4, 4), Saving()).to(device)
    reads, cuda = types.SimpleNamespace(tensors=[]), replayed(nn.Tanh(), device)._cuda
    inputs = [torch.ones(2, 4, device=device)]
    Recording(model, lambda given: model(*given), inputs, reads=reads, used={0}, cuda=cuda)
    assert alive == [0, 0, 0]
