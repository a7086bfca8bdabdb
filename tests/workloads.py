"""Workloads that behave, or misbehave, in known ways."""

import ctypes
import dataclasses
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from sweep import Workload


def linear(width=64):
    return Workload(
        model=nn.Linear(width, 10),
        batch=lambda size: (torch.randn(size, width), torch.randint(10, (size,))),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
    )


def _before_loss(action, base=None):
    base = base or linear()

    def loss(model, batch):
        action(batch)
        return base.loss(model, batch)

    return dataclasses.replace(base, loss=loss)


def paced(overhead=0.01, each=0.001, cliff=10**9, fails_above=10**9, mib_each=0):
    """A micro-batch takes `overhead + each * size` seconds, and four times that past `cliff`."""

    def pace(batch):
        size = len(batch[0])
        if size > fails_above:
            raise ValueError("too large for this kernel")
        scratch = torch.empty(size * mib_each * 2**20, dtype=torch.uint8, device=batch[0].device)
        time.sleep((overhead + each * size) * (4 if size > cliff else 1))
        del scratch

    return _before_loss(pace)


def slow_at_first(flag):
    """Larger batches are faster, but the first process to train is ten times too slow."""
    seconds = []

    def pace(batch):
        if not seconds:
            seconds.append(0.01 if Path(flag).exists() else 0.1)
            Path(flag).touch()
        time.sleep(seconds[0])

    return _before_loss(pace)


def fast_only_once(flag):
    """A batch of 16 is fast in its first process, and slow in each later one."""
    is_later = Path(flag).exists()

    def pause(batch):
        if len(batch[0]) == 16:
            Path(flag).touch()
        time.sleep(0.08 if is_later and len(batch[0]) == 16 else 0.01)

    return _before_loss(pause)


class _Noisy(torch.utils.data.Dataset):
    def __init__(self, counts):
        self.generator, self.counts, self.reads = torch.Generator().manual_seed(0), counts, 0

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.reads += self.counts
        return torch.randn(64, generator=self.generator), index % 10


def own_generator(counts=False):
    return dataclasses.replace(linear(), batch=None, dataset=_Noisy(counts))


def grouped():
    return dataclasses.replace(
        linear(), param_groups=lambda model: [{"params": model.parameters(), "lr": 1e-6}]
    )


def leaky():
    kept = []
    return _before_loss(lambda batch: kept.append(torch.empty(2**12, device=batch[0].device)))


def _misbehave(fault, pids=None):
    if pids:
        child = [sys.executable, "-c", "import time; time.sleep(600)"]
        children = [subprocess.Popen(child, start_new_session=new).pid for new in (False, True)]
        with open(pids, "a") as file:
            print(os.getpid(), *children, file=file)
    if fault == "segfault":
        ctypes.string_at(0)
    elif fault == "exit":
        os._exit(0)
    elif fault == "sys_exit":
        sys.exit(3)
    elif fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
    elif fault == "flood":
        for _ in range(300):
            print("x" * 100_000)
        print("the last line")
    elif fault == "oom":
        torch.empty(2**46, device="cuda" if torch.cuda.is_initialized() else "cpu")
    elif fault == "error":
        raise ValueError("<script>alert(1)</script> | $x$ went wrong")
    elif fault == "hog":
        hoard = [torch.ones(2**24) for _ in range(16)]
        time.sleep(600)
        del hoard


def faulty(fault, phase="forward", rank=None, size=None, pids=None):
    base, done = linear(), []

    def trip(batch=None):
        mine = rank is None or torch.distributed.get_rank() == rank
        if mine and not done and (size is None or len(batch[0]) == size):
            done.append(True)
            _misbehave(fault, pids)

    if phase == "build":
        trip()
    elif phase == "backward":
        base.model.weight.register_hook(lambda _: trip())
    elif phase == "optimizer":
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        register_optimizer_step_pre_hook(lambda *_: trip())
    elif phase == "evaluation":
        return dataclasses.replace(base, evaluate=lambda model, batch: trip())
    return _before_loss(trip) if phase == "forward" else base


def scaled(factor, after=0):
    """The loss is multiplied by `factor` from micro-batch `after` on."""
    base, calls = linear(), []

    def loss(model, batch):
        calls.append(True)
        return base.loss(model, batch) * (float(factor) if len(calls) > after else 1)

    return dataclasses.replace(base, loss=loss)


def uncompilable(how):
    class Model(nn.Linear):
        calls = 0

        def forward(self, x):
            if how == "recompiles":
                self.calls += 1
                return super().forward(x) * len("x" * self.calls)
            return super().forward(x)

    if how == "backend":

        def refuse(*_):
            raise RuntimeError("no code for this")

        torch._inductor.config.post_grad_custom_pre_pass = refuse
    base = dataclasses.replace(linear(), model=Model(64, 10))
    if how == "bypassed":
        return dataclasses.replace(base, loss=lambda m, batch: (batch[0] @ m.weight.T).mean())
    return base


class _Slow(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.randn(64), index % 10


def loaded(seconds=0.0):
    """Its examples are random each time they are loaded, and it has dropout."""
    model = nn.Sequential(nn.Linear(64, 32), nn.Dropout(0.2), nn.Linear(32, 10))
    return dataclasses.replace(linear(), model=model, batch=None, dataset=_Slow(seconds))


def loaded_and_paced():
    """Both workers and a larger batch make it faster."""
    return _before_loss(lambda batch: time.sleep(0.03), loaded(0.001))


def evaluated(mib):
    def evaluate(model, batch):
        return {"size": torch.zeros(mib * 2**20, dtype=torch.uint8, device=batch[0].device).numel()}

    return dataclasses.replace(linear(), evaluate=evaluate)


def sequences(rare=0):
    """The user's own variable-length data, whose loss is a mean over tokens."""
    lengths = [3 + index % 9 for index in range(2000)]
    lengths[1234] += rare
    dataset = [torch.arange(length) % 7 + 1 for length in lengths]

    def loss(model, batch):
        return (model(batch).square().mean(-1) * (batch > 0)).sum() / (batch > 0).sum()

    return Workload(
        model=nn.Sequential(nn.Embedding(8, 64), nn.Linear(64, 64)),
        dataset=dataset,
        collate=lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True),
        lengths=len,
        weight=lambda batch: (batch > 0).sum(),
        loss=loss,
    )


def batch_norm():
    return dataclasses.replace(linear(), model=nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 10)))


def unreduced():
    return dataclasses.replace(linear(), loss=lambda model, batch: model(batch[0]).sum(1))


def spying(path, rank=0):
    """Saves the first step's gradients, whole, on `rank`."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    base, done = sequences(), []
    base = dataclasses.replace(base, layers=[base.model[1]])

    def save(*_):
        grads = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in base.model.parameters()]
        distributed = torch.distributed.is_initialized()
        if not done and (not distributed or torch.distributed.get_rank() == rank):
            torch.save(grads, path)
        done.append(True)

    register_optimizer_step_pre_hook(save)
    return base


def timestamped(path):
    """Notes when each of its micro-batches ran."""

    def note(_):
        with Path(path).open("a") as file:
            print(time.time(), file=file)
        time.sleep(0.02)

    return _before_loss(note)


def fixed_batch():
    return dataclasses.replace(linear(), batch=lambda _: linear().batch(3))


def running_out():
    class Stream(torch.utils.data.Dataset):
        left = iter(range(400))

        def __len__(self):
            return 1000

        def __getitem__(self, index):
            return torch.full((4,), float(next(self.left)))

    return Workload(model=nn.Linear(4, 1), dataset=Stream(), loss=lambda m, x: m(x).mean())


def flawed(flaw):
    def loss(model, batch):
        value = model(batch).square().mean()
        return value.detach().requires_grad_() if flaw == "detached" else value

    def layer():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())

    model = nn.Sequential(layer(), layer()) if flaw != "lstm" else nn.LSTM(4, 4)
    return Workload(
        model=model,
        layers=list(model.children()),
        dataset=torch.randn(64, 4),
        loss=loss if flaw != "lstm" else lambda model, batch: model(batch)[0].mean(),
        evaluate=(lambda model, batch: 1 / 0) if flaw == "evaluation" else None,
    )


def towers(coupled=True, noise=0.0):
    """The loss calls the model's children. Coupled, it is contrastive."""

    def loss(model, batch):
        other = batch + noise * torch.randn_like(batch) if noise else batch
        left, right = model["left"](batch), model["right"](other)
        if coupled:
            return F.cross_entropy(left @ right.T, torch.arange(len(batch), device=batch.device))
        return F.mse_loss(left, right)

    model = nn.ModuleDict({"left": nn.Linear(8, 8), "right": nn.Linear(8, 8)})
    return Workload(model=model, dataset=torch.randn(20, 8), loss=loss)


def tagged(weighted=False, noise=0.0):
    """The loss is a mean over the tagged tokens, and some examples have far more of them."""
    tags = torch.randint(4, (64, 10))
    tags[torch.arange(10) >= torch.randint(1, 11, (64, 1))] = -100

    def loss(model, batch):
        time.sleep(0.01)
        inputs = batch[0] + noise * torch.randn_like(batch[0]) if noise else batch[0]
        return F.cross_entropy(model(inputs).transpose(1, 2), batch[1])

    return Workload(
        model=nn.Linear(16, 4),
        dataset=torch.utils.data.TensorDataset(torch.randn(64, 10, 16) / 1000, tags),
        loss=loss,
        weight=(lambda batch: (batch[1] != -100).sum()) if weighted else None,
    )


def sparse(tied=False):
    """A tied head makes the table's gradient dense."""
    return Workload(
        model=nn.EmbeddingBag(9, 4, sparse=True),
        batch=lambda size: torch.randint(9, (size, 5)),
        loss=lambda model, ids: (model(ids) @ model.weight.T if tied else model(ids)).mean(),
        optimizer=None if tied else lambda model: torch.optim.SparseAdam(model.parameters()),
    )


def streamed(own_optimizer=False, sized=False):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((torch.full((64,), number / 50), number % 10) for number in range(50))

    class SizedStream(Stream):
        def __len__(self):
            return 50

    def optimizer(model):
        return torch.optim.RMSprop(model.parameters(), lr=1e-3)

    own = optimizer if own_optimizer else None
    dataset = SizedStream() if sized else Stream()
    return dataclasses.replace(linear(), batch=None, dataset=dataset, optimizer=own)


class _Decoder(nn.Module):
    def __init__(self, stateful):
        super().__init__()
        self.embedding, self.output = nn.Embedding(256, 16), nn.Linear(16, 256)
        self.blocks = nn.ModuleList(_Block(stateful) for _ in range(4))
        self.unused = nn.Linear(64, 64)

    def forward(self, ids):
        hidden = self.embedding(ids)
        for block in self.blocks:
            hidden = block(hidden)
        return self.output(hidden)


class _Block(nn.Module):
    def __init__(self, stateful):
        super().__init__()
        self.up, self.down = nn.Linear(16, 512), nn.Linear(512, 16)
        self.stateful, self.calls = stateful, 0

    def forward(self, hidden):
        self.calls += self.stateful
        return hidden + self.down(F.gelu(self.up(hidden) * (1 + self.calls % 2)))


def unnamed_parts(stateful=False):
    """It names neither its layers nor its head. A stateful layer computes otherwise when rerun."""
    return Workload(
        model=_Decoder(stateful),
        batch=lambda size: torch.randint(256, (size, 256)),
        loss=lambda model, ids: F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()),
    )


def waiting():
    return _before_loss(lambda batch: batch[0].sum().item())


def uncached():
    """The compile cache refuses graphs that a pass without a name has seen."""
    torch._inductor.config.post_grad_custom_post_pass = lambda graph: None
    return linear()
