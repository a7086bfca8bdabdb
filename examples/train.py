"""An ordinary training script, which knows nothing of stepsweep."""

import argparse

import torch
import torch.nn.functional as F

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--accumulation", type=int, default=8)
options = parser.parse_args()

points = torch.randn(65536, 64)
data = torch.utils.data.TensorDataset(points, points[:, :10].argmax(1))
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 10))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(data, options.batch_size)
for _epoch in range(6):
    for number, (x, y) in enumerate(loader, 1):
        (F.cross_entropy(model(x), y) / options.accumulation).backward()
        if number % options.accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
torch.save(model, "outputs/model.pt")
