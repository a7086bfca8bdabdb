"""A loop that trains otherwise from its third step on, in the way that its command line names."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

fault, ROWS = sys.argv[1], 16
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
data, noise = torch.randn(1000, ROWS, 8), torch.Generator().manual_seed(0)
for step, x in enumerate(data):
    has = (fault if step >= 3 else "").__eq__
    x = data[2] if has("stale_batch") else x[1:] if has("dropped_example") else x
    y = (x[:, :4] * x[:, 4:]).sin()
    out = model(x + 0.02 * x.roll(1, 0) if has("leak") else x)
    F.mse_loss(out, y).backward()
    for gradient in (each.grad for each in model.parameters()):
        if has("gradient_error"):
            gradient.mul_(1 + 0.02 * torch.randn(gradient.shape, generator=noise))
        if has("gradient_scale"):
            gradient.mul_(1.02)
    if has("frozen_bias"):
        model[0].bias.grad = None
    if has("no_decay"):
        optimizer.param_groups[0]["weight_decay"] = 0
    if has("lost_state") and step == 9:
        optimizer.state.clear()
    optimizer.step()
    if not (has("kept_gradients") and step == 9):
        optimizer.zero_grad()
    if not has("frozen_schedule"):
        schedule.step()
