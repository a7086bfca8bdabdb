"""ResNet-50 in a plain loop, on one batch of random images that stays on the GPU."""

import argparse
import time

import timm
import torch
import torch.nn.functional as F

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=256)
parser.add_argument("--accumulation", type=int, default=4)
options = parser.parse_args()
WARMUP_STEPS = 5

model = timm.create_model("resnet50").cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
images = torch.randn(options.batch_size, 3, 224, 224, device="cuda")
labels = torch.randint(1000, (options.batch_size,), device="cuda")
for step in range(options.steps):
    if step == WARMUP_STEPS:
        torch.cuda.synchronize()
        start = time.perf_counter()
    for _ in range(options.accumulation):
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        (loss / options.accumulation).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
torch.cuda.synchronize()
samples = (options.steps - WARMUP_STEPS) * options.batch_size * options.accumulation
print(f"Own figures: {samples / (time.perf_counter() - start):,.0f} samples/s")
