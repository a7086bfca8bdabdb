"""Prints a checksum of all that its loaders gave, and how many processes loaded it."""

import os
import random
import sys
import zlib

import numpy as np
import settings
import torch
from torch.utils.data import DataLoader, Dataset

has = sys.argv[1:].__contains__
torch.manual_seed(0)
SHIFT, FOR_A_PROPERTY, FOR_A_STATIC_METHOD = np.zeros(1), 0, 0


class Points(Dataset):
    def __init__(self):
        self.rows, self.values, self.level = [{"y": 0} for _ in range(24)], torch.zeros(24), 0
        self.cache = {}

    def __len__(self):
        return len(self.rows)

    @property
    def offset(self):
        return FOR_A_PROPERTY + self.more()

    @staticmethod
    def more():
        return FOR_A_STATIC_METHOD

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        noise = self.cache.setdefault(index, noise) if has("cache") else noise
        own = (
            self.rows[index]["y"]
            + self.values[index].item()
            + self.level
            + self.offset
            + SHIFT[0]
            + settings.shift()
        )
        return torch.tensor([index, noise, own], dtype=torch.float32), os.getpid()


class Batches:
    def __iter__(self):
        return iter(torch.randperm(24).view(6, 4).tolist())


data, model = Points(), torch.nn.Linear(3, 1)
optimizer, checksum, loaders = torch.optim.SGD(model.parameters()), 0, set()
seed_again = (lambda worker: random.seed(worker)) if has("init") else None
batches = {"batch_sampler": Batches()} if has("module") else {"batch_size": 4, "shuffle": True}
training = DataLoader(data, **batches, num_workers=2, worker_init_fn=seed_again)
held_out = DataLoader(Points(), 8, num_workers=1)
for epoch in range(3):
    for loader in (training, held_out):
        for x, processes in loader:
            checksum = zlib.crc32(x.numpy().tobytes(), checksum)
            loaders.update(processes.tolist())
            if loader is training:
                model(x).mean().backward()
                optimizer.step()
    if epoch == 1:
        data.level += has("attribute")
        data.rows[3]["y"] += has("row")
        data.values[5] += has("tensor")
        SHIFT[0] += has("global")
        FOR_A_PROPERTY += has("property")
        FOR_A_STATIC_METHOD += has("static")
        settings.SHIFT += has("module")
print(f"checksum {checksum} {torch.rand(()):.6f}, from {len(loaders)} workers")
