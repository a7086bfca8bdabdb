"""A plain loop that takes on the habits named on its command line, and prints what it learnt."""

import argparse
import copy
import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, Subset

parser = argparse.ArgumentParser()
parser.add_argument("size", type=int)
parser.add_argument("count", type=int)
parser.add_argument("habits", nargs="*")
parser.add_argument("--examples", type=int, default=3200)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--pause", type=float, default=0.0)
options = parser.parse_args()
has, size, count = options.habits.__contains__, options.size, options.count
torch.manual_seed(3)
POINTS, SHARED = torch.randn(options.examples, 6), random.Random(1)
SOURCE = open(__file__, "rb") if has("open_file") else None  # noqa: SIM115


class Noise:
    def __init__(self):
        self.numpy, self.torch = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def __call__(self):
        if has("numpy_generator"):
            return self.numpy.normal()
        if has("torch_generator"):
            return torch.randn((), generator=self.torch).item()
        if has("entropy"):
            return np.random.default_rng().normal()
        return SHARED.random() if has("global_generator") else 0.0


class Points(Dataset):
    def __init__(self):
        self.transforms, self.reads, self.level, self.cache = [Noise()], 0, 0.0, {}

    def __len__(self):
        return len(POINTS)

    def __getitem__(self, index):
        noise = self.transforms[0]() + self.level
        if has("open_file"):
            SOURCE.seek(index)
            noise = float(SOURCE.read(1)[0])
        if has("counting"):
            self.reads += 1
            noise = float(self.reads % 1000)
        point = self.cache.setdefault(index, POINTS[index])
        if has("augmentation"):
            point = point + 0.3 * torch.randn(6) * random.random() * np.random.rand()
        return point, point.roll(1) + 0.01 * noise, noise


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.calls = nn.Linear(6, 24), nn.Linear(24, 6), 0
        self.dropout = nn.Dropout(0.2 if has("dropout") else 0.0)
        self.register_buffer("centre", torch.zeros(24))

    def forward(self, x):
        hidden = self.dropout(self.first(x).tanh())
        self.calls += has("counter")
        if has("moving_buffer"):
            self.centre.lerp_(hidden.detach().mean(0), 0.1)
        if has("random_loss"):
            hidden = F.dropout(hidden, 0.1) + 0.2 * torch.randn(len(x), 1)
        return self.last(hidden)


def loss_of(x, y):
    out = model(x)
    if has("contrastive"):
        return F.cross_entropy(out @ y.T, torch.arange(len(x)))
    if has("masked_mean"):
        return (out - y)[y > 0].square().mean()
    return F.mse_loss(out, y)


model, data = Network(), Points()
average = copy.deepcopy(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = DataLoader(Subset(data, range(len(data))), size, shuffle=True, drop_last=has("drop_last"))
length = 1000 // count if has("schedule_length") else 1000
schedule = lr_scheduler.LambdaLR(optimizer, lambda step: 1.0 if step < length else 0.1)
noises, passes = [], 0
if has("bar") or has("budget_bar"):
    from tqdm import tqdm

    bar = iter(tqdm(range(100_000 if has("budget_bar") else len(loader) + 1), disable=True))
if has("rich_bar"):
    from rich.progress import track

    bar = iter(track(range(100_000), disable=True))
for _ in range(options.epochs):
    for number, (x, y, noise) in enumerate(loader, start=1):
        time.sleep(options.pause)
        noises += noise.tolist()
        passes += 1
        if "bar" in globals():
            next(bar)
        if has("early_zero"):
            optimizer.zero_grad()
        (loss_of(x, y) / (1 if has("undivided") or has("divides_later") else count)).backward()
        if number % count == 0 or (has("steps_on_the_rest") and number == len(loader)):
            for weight in model.parameters() if has("divides_later") else ():
                weight.grad /= count
            if has("clipping"):
                nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            if has("own_rate"):
                optimizer.param_groups[0]["lr"] = 0.01 / (1 + passes / 1000)
            optimizer.step()
            optimizer.zero_grad()
            data.level += has("curriculum") and number > 5
        if number % count == 0 or has("schedule"):
            schedule.step()
        if number % count == 0 or has("average"):
            for kept, now in zip(average.parameters(), model.parameters(), strict=True):
                kept.data.lerp_(now.data, 1e-4)
error = F.mse_loss(model.eval()(POINTS), POINTS.roll(1, dims=1)).item()
print(f"learnt: error {error:.4f}, {len(set(noises))} of {len(noises)} noises are distinct")
