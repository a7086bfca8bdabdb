"""A loop with one slow line, which its command line names. A comment marks each such line."""

import argparse
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("slow")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--width", type=int, default=512)
parser.add_argument("--rows", type=int, default=64)
options = parser.parse_args()
slow, width = options.slow, options.width
device = "cuda" if torch.cuda.is_available() else "cpu"
ON_THE_HOST = torch.ones(2**24 if slow == "copy" else 0)


class Points(Dataset):
    values = torch.randn(options.rows, width, device="cpu" if options.workers else device)

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if slow == "data":
            time.sleep(0.03)  # data
        return self.values


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(8))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        if slow == "graph_break":
            time.sleep(0.01)  # graph_break
        return x


model = Model().to(device)
optimizer, kept = torch.optim.SGD(model.parameters(), lr=1e-3), []
for x in DataLoader(Points(), None if slow != "data" else 1, num_workers=options.workers):
    x = x.to(device, non_blocking=True)
    if slow == "copy":
        kept[:] = [ON_THE_HOST.to(device, non_blocking=True)]  # host
    loss = F.mse_loss(model(x), x.flip(-1))
    loss.backward()
    if slow == "parameter_loop":
        for weight in model.parameters():  # parameter_loop
            kept[:] = [weight.grad.double().abs().log1p().std() for _ in range(3)]
    optimizer.step()
    optimizer.zero_grad()
    if slow == "wait":
        kept[:] = [loss.item()]  # wait
    if slow in ("host", "wait", "before_wait"):
        time.sleep(0.005)  # host
    if slow == "empty_cache":
        torch.cuda.empty_cache()  # empty_cache
