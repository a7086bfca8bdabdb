"""A script reads its loss before the GPU has ended the step, and always gets the right value."""

import inspect
import io
import subprocess
import sys

import pytest
import torch

from sweep.base.undo import Undo
from sweep.script.waits.copies import copy_without_waiting
from sweep.script.waits.losses import follow_losses, read_losses_early
from tests.command_line import sweep

GPU = torch.device("cuda:0")


def losses_on(device):
    weight = torch.arange(4.0, device=device, requires_grad=True)
    first, second = weight.square().mean(), torch.nn.functional.mse_loss(weight, 0 * weight + 1)
    return first, second, first + second


def without_gradients(loss):
    with torch.no_grad():
        loss += 1


def through_data(loss):
    loss.data /= 2


CHANGES = [
    lambda loss: loss.mul_(3),
    without_gradients,
    through_data,
    lambda loss: loss.data.neg_(),
    lambda loss: loss.detach().add_(1),
    lambda loss: loss.detach().data.add_(1),
    lambda loss: loss.detach().view(1).add_(1),
    lambda loss: setattr(loss, "data", loss.detach() * 2),
]


@pytest.fixture
def known():
    with Undo() as undo:
        yield follow_losses(torch.device("cpu"), lambda: True, undo)


def test_a_loss_and_its_terms_are_known_from_their_backward_pass(known):
    first, second, loss = losses_on("cpu")
    detached, unused = loss.detach(), first * 2
    assert loss not in known and detached not in known
    (loss / 4).backward()  # as Accelerate does
    assert all(each in known for each in (first, second, loss, detached, first.detach()))
    assert not any(each in known for each in (unused, loss * 2, loss.detach().clone()))


def test_a_loss_that_was_summed_in_place_is_known(known):
    loss, term, _ = losses_on("cpu")
    loss += term
    loss.backward()
    assert loss in known and term in known


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("which", [0, 2])
def test_a_loss_that_has_changed_is_not_known(known, change, which):
    losses = losses_on("cpu")
    detached = losses[which].detach()
    losses[2].backward()
    change(losses[which])
    assert losses[which] not in known and detached not in known


def test_following_losses_leaves_other_uses_of_tensors_alone(known):
    *_, loss = losses_on("cpu")
    loss.backward()
    torch.save([loss, loss.detach()], file := io.BytesIO())
    assert b"sweep" not in file.getvalue()
    with torch.inference_mode():
        assert loss.detach() in known and torch.ones(()).detach() not in known
    weight = torch.nn.Parameter(torch.ones(2))
    with torch.no_grad():
        view = weight[0]
        weight += 1
    assert view not in known and view.data == 2
    assert torch.nn.LazyLinear(3).to(torch.float64).weight.dtype is torch.float64
    compiled = torch.compile(lambda x: x.data + x.detach(), backend="aot_eager", fullgraph=True)
    assert compiled(weight).tolist() == [4, 4]


def test_a_model_compiles_as_it_does_without_our_methods(known):
    class Codebook(torch.nn.Linear):
        def forward(self, x):
            self.bias.data.copy_(x.detach().cpu().mean(0))
            return super().forward(x.to(torch.float32))

    with Undo() as undo:
        copy_without_waiting(GPU, undo)
        model = torch.compile(Codebook(2, 2), backend="aot_eager", fullgraph=True)
        model(torch.ones(3, 2)).sum().backward()
    assert model.bias.tolist() == [1, 1]


@pytest.fixture
def early_reads(monkeypatch):
    monkeypatch.setattr("sweep.script.waits.losses.users_code_has", lambda _: False)
    with Undo() as undo:
        read_losses_early(GPU, copy_without_waiting(GPU, undo), undo)
        yield


def keep_the_gpu_busy():
    torch.cuda._sleep(10**9)  # about half a second


READS = [
    lambda loss: loss.item(),
    lambda loss: float(loss.detach()),
    lambda loss: loss.detach().cpu().item(),
    lambda loss: float(f"{loss:.4f}"),
]


@pytest.mark.gpu
def test_a_read_waits_for_its_loss_and_for_nothing_later(early_reads):
    for number, read in enumerate([READS[0], *READS]):  # kernels load in the first round
        keep_the_gpu_busy()
        *_, loss = losses_on(GPU)
        (loss := loss + number).backward()
        keep_the_gpu_busy()
        torch.ones((), device=GPU).to(GPU, non_blocking=True, copy=True)  # as a loss scaler does
        assert read(loss) == 5 + number
        assert not (number and torch.cuda.default_stream().query())


@pytest.mark.gpu
def test_a_read_shows_each_later_change(early_reads):
    for change in CHANGES * 2:  # kernels load in the first round
        *_, loss = losses_on(GPU)
        loss.backward()
        torch.cuda._sleep(10**8)
        change(loss)
        assert loss.item() == loss.clone().item() != 5


def on_another_stream(values, _):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.ones(2).cuda()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "copy",
    [
        lambda values, pinned: values.to("cpu", non_blocking=True),
        lambda values, pinned: pinned.copy_(values, non_blocking=True),
        lambda values, pinned: values.copy_(pinned, True),
        lambda values, pinned: pinned.cuda(non_blocking=True),
        on_another_stream,
    ],
)
def test_a_read_still_ends_the_scripts_own_copies(early_reads, copy):
    values, pinned = torch.ones(4, device=GPU), torch.zeros(4).pin_memory()
    *_, loss = losses_on(GPU)
    loss.backward()
    keep_the_gpu_busy()
    assert loss.item() == 5 and not torch.cuda.default_stream().query()
    copy(values, pinned)
    assert loss.item() == 5 and torch.cuda.default_stream().query()


def test_a_script_that_makes_streams_keeps_its_waits():
    with Undo() as undo:
        read_losses_early(GPU, copy_without_waiting(GPU, undo), undo)  # this module makes one
        assert inspect.isbuiltin(torch.ones(()).item)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", ["", "cuda_graph=true"])
def test_a_script_that_steers_by_its_loss_learns_the_same(tmp_path, settings):
    (tmp_path / "train.py").write_text("""
import sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)).cuda()
optimizer, losses, ahead = torch.optim.SGD(model.parameters(), lr=0.05), [], 0
schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2, factor=0.9)
for x in torch.randn(60, 16, 8):
    optimizer.zero_grad()
    loss = (model(x.cuda()) - x.sum(1, True).cuda()).square().mean()
    (loss / 2).backward()
    optimizer.step()
    torch.cuda._sleep(10**8)
    losses.append(loss.item())
    ahead += not torch.cuda.default_stream().query()
    schedule.step(losses[-1])
print("learnt", losses, sum(each.sum().item() for each in model.parameters()))
print("was ahead:", ahead > 10, file=sys.stderr)
""")
    words = (sys.executable, "train.py")
    untouched = subprocess.check_output(words, text=True, cwd=tmp_path)
    early = ("data.non_blocking=true", *settings.split())
    output = sweep("train", *early, "--", *words, cwd=tmp_path)
    assert untouched in output and "was ahead: True" in output


@pytest.mark.gpu
def test_each_further_model_adds_nothing_to_a_backward_pass(tmp_path):
    (tmp_path / "train.py").write_text("""
import inspect, torch
depths = []
for fold in range(6):
    optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2).cuda()).parameters())
    for step in range(30):
        loss = model(torch.ones(4, 2).cuda()).sum()
        loss.register_hook(lambda _: depths.append(len(inspect.stack(0))))
        loss.backward()
        optimizer.step()
print("stack grew by", depths[-1] - depths[29])
""")
    words = ("data.non_blocking=true", "cuda_graph=true", "--", sys.executable, "train.py")
    assert "stack grew by 0" in sweep("train", *words, cwd=tmp_path)
