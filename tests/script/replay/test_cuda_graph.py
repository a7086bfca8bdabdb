"""A replayed model ends at the eager run's weights and kept outputs, whatever its loop does."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import multiprocessing
import random
import shutil
import subprocess
import sys
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from sweep.script.replay.cuda import Cuda
from sweep.script.replay.recording import Recording
from sweep.script.replay.replayer import Replayer
from sweep.speed.structure import wrap_forward
from tests.command_line import BRIEF, ROOT, sweep
from tests.script.replay import simulated_graphs
from tests.script.replay.simulated_graphs import SimulatedCuda

STEPS, LATE = 50, 20
SCALE, OPTIONS = 1.0, types.SimpleNamespace()


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield torch.device(request.param)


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


@pytest.mark.parametrize(
    "habit",
    [
        *("", "accumulates", "accumulates zeros", "ragged evaluates", "twice", "retains"),
        *("spare", "penalty", "checkpoint", "bf16 accumulates", "fp16"),
    ],
)
def test_a_loop_trains_as_it_does_eagerly(device, habit):
    assert assert_as_eager(device, habit=habit).replays > STEPS / 2


def set_the_global(model):
    global SCALE
    SCALE = 0.5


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


def test_a_model_that_keeps_changing_is_told_when_its_replays_end(device):
    replayed(model := nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU()).to(device), device)
    with pytest.warns(UserWarning, match="now off, because the model has changed 8 times"):
        for step in range(500):
            model[1].negative_slope = step // 50 / 10
            model(torch.ones(2, device=device)).sum().backward()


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


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, hidden: hidden.clone())
    backward = staticmethod(lambda _, gradient: -SCALE * gradient)


def hooking(model, hidden):
    hidden.register_hook(lambda gradient: SCALE * gradient)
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


@pytest.mark.gpu
@pytest.mark.parametrize("settings", ["", "compile=true channels_last=true data.non_blocking=true"])
def test_a_study_replays_a_script_and_proves_it(tmp_path, settings):
    command = [sys.executable, f"{ROOT}/benchmarks/scripts/small_images.py", "--width", "16"]
    fixed = ("compile=false", *settings.split(), "tune.max_trials=1", "tune.repeats=1")
    words = ("tune", "cuda_graph=true", "tune.offers=false", *fixed, f"out={tmp_path}")
    assert "Proof: the same over" in sweep(*words, "--", *command)


SIMULATING = """
import sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
if ours := sys.modules.get("_stepsweep.script.script_model"):
    from simulated_graphs import SimulatedCuda
    def replay_models(target):
        ours.wrap_forward(model, (replayer := ours.Replayer(model, SimulatedCuda())).wrap)
        return [replayer]
    ours.wrap_forward = sys.modules["_stepsweep.speed.structure"].wrap_forward
    ours.replay_models = replay_models
if sys.argv[1:]:
    model[0].register_forward_hook(lambda *_: None)
for step in range(300):
    model[2].p = 0.1 if step < 200 else 0.3
    (loss := model(torch.randn(6, 4)).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save(model, "model.pt")
print(f"learnt {loss.item():.6f}")
"""


def test_a_replayed_script_is_measured_proved_and_trained(tmp_path):
    shutil.copy(simulated_graphs.__file__, tmp_path)
    (tmp_path / "train.py").write_text(SIMULATING)
    command, graphs = (sys.executable, "train.py"), (*BRIEF, "cuda_graph=true")
    study = ("tune", *graphs, "tune.max_trials=1", "tune.repeats=1", "out=run")
    assert "Proof: the same over" in sweep(*study, "--", *command, cwd=tmp_path)
    untouched = subprocess.check_output(command, cwd=tmp_path, text=True)
    output = sweep("train", "run/best.yaml", cwd=tmp_path)
    assert untouched in output and "eagerly" not in output
    assert b"sweep" not in (tmp_path / "model.pt").read_bytes()
    output = sweep(*graphs, "--", *command, "hooked", cwd=tmp_path, status=1)
    assert "cuda_graph cannot replay this model, because the script has hooks" in output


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
