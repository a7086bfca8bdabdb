"""A small language model in a plain loop without a DataLoader, in the manner of nanoGPT."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--bs", type=int, default=4)
parser.add_argument("--accum", type=int, default=2)
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--compile", default="False")
parser.add_argument("--scale-lr", action="store_true")
parser.add_argument("--save")
options = parser.parse_args()
LENGTH, WORDS = 16, 512


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lm_head = nn.Embedding(WORDS, 32), nn.Linear(32, WORDS)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, ids, targets):
        logits = self.lm_head(self.blocks(self.embed(ids)))
        return F.cross_entropy(logits.view(-1, WORDS), targets.reshape(-1))


class Clipped(torch.optim.AdamW):
    def step(self):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        super().step()


torch.manual_seed(1)
torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # so that the parent's step is hooked too
model = Model()
average = copy.deepcopy(model).requires_grad_(False)
optimizer = Clipped(model.parameters(), lr=1e-3 * (options.bs if options.scale_lr else 1))
call = torch.compile(model, backend="aot_eager") if options.compile == "True" else model
for _ in range(options.steps):
    for _ in range(options.accum):
        ids = torch.randint(WORDS, (options.bs, LENGTH + 1))
        loss = call(ids[:, :-1], ids[:, 1:]) / options.accum
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch._foreach_lerp_(list(average.parameters()), [p.data for p in model.parameters()], 0.1)
if options.save:
    torch.save(model, options.save)
print("trained")
