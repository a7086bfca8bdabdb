"""A convolutional network with BatchNorm. It empties its folder, logs, evaluates and saves."""

import argparse
import os
import shutil
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--bs", type=int, default=8)
parser.add_argument("--accum", type=int, default=1)
parser.add_argument("--epochs", type=int, default=10_000)
parser.add_argument("--out", type=Path, default=Path("out"))
options = parser.parse_args()
EVALUATION_SECONDS = 0.3

model = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
)
data = TensorDataset(torch.randn(320, 3, 16, 16), torch.randint(8, (320,)))
trained, sampler = model, None
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    trained, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(data)
is_first = os.environ.get("RANK", "0") == "0"
if is_first:
    shutil.rmtree(options.out, ignore_errors=True)
    options.out.mkdir()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
steps = 0
with open("train.log", "w") as log:
    for _ in range(options.epochs):
        for number, (images, labels) in enumerate(DataLoader(data, options.bs, sampler=sampler)):
            (F.cross_entropy(trained(images), labels) / options.accum).backward()
            if (number + 1) % options.accum:
                continue
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
            print(steps, file=log, flush=True)
            if steps % 2 == 0 and is_first:
                torch.save(model.state_dict(), options.out / "last.pt")
                save_file(model.state_dict(), options.out / "last.safetensors")
                model.load_state_dict(torch.load(options.out / "last.pt"))
        model.eval()
        with torch.no_grad():
            for images, _ in DataLoader(data, 100):
                model(images)
            time.sleep(EVALUATION_SECONDS)
        model.train()
