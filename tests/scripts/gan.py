"""Two models and two optimizers, with three backward passes for each batch."""

import torch
from torch import nn
from torch.utils.data import DataLoader

generator, critic = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, generator)]
loader = DataLoader(torch.randn(60, 8), batch_size=6, num_workers=1, persistent_workers=True)
for _ in range(100_000):
    for real in loader:
        fake = generator(torch.randn(len(real), 4))
        critic.zero_grad()
        critic(real).sigmoid().mean().neg().backward()
        critic(fake.detach()).sigmoid().mean().backward()
        optimizers[0].step()
        generator.zero_grad()
        critic(fake).sigmoid().mean().neg().backward()
        optimizers[1].step()
