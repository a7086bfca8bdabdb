"""Job K: a small convolutional network on 32-pixel images, in fp32, as research scripts have it."""

import argparse
import time

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--examples", type=int, default=50_000)
parser.add_argument("--width", type=int, default=64)
options = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True
SIDE, MARGIN = 32, 4


class Images(Dataset):
    def __init__(self, count: int, augments: bool) -> None:
        random = np.random.default_rng(count)
        self.pixels = random.integers(256, size=(count, SIDE, SIDE, 3), dtype=np.uint8)
        self.labels, self.augments = random.integers(10, size=count).tolist(), augments

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = Image.fromarray(self.pixels[index])
        if self.augments:
            left, top = torch.randint(2 * MARGIN + 1, (2,)).tolist()
            image = ImageOps.expand(image, MARGIN).crop((left, top, left + SIDE, top + SIDE))
            image = ImageOps.mirror(image) if torch.rand(()) < 0.5 else image
        values = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return (values / 255 - 0.5) / 0.25, self.labels[index]


def normed(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = normed(inputs, outputs, stride=stride), normed(outputs, outputs)
        is_alike = stride == 1 and inputs == outputs
        self.around = nn.Identity() if is_alike else normed(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.around(x))


class Aggregate(nn.Module):
    """Two branches in a row, whose outputs are merged, as in deep layer aggregation."""

    def __init__(self, inputs: int, outputs: int, depth: int, stride: int = 1) -> None:
        super().__init__()

        def branch(inputs: int, stride: int) -> nn.Module:
            if depth == 1:
                return Residual(inputs, outputs, stride)
            return Aggregate(inputs, outputs, depth - 1, stride)

        self.left, self.right = branch(inputs, stride), branch(outputs, 1)
        self.merge = normed(2 * outputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        left = self.left(x)
        return F.relu(self.merge(torch.cat([left, self.right(left)], 1)))


width = options.width
stem = [(3, width // 4), (width // 4, width // 4), (width // 4, width // 2)]
model = nn.Sequential(
    *(part for sizes in stem for part in (normed(*sizes), nn.ReLU())),
    Aggregate(width // 2, width, depth=1),
    Aggregate(width, 2 * width, depth=2, stride=2),
    Aggregate(2 * width, 4 * width, depth=2, stride=2),
    Aggregate(4 * width, 8 * width, depth=1, stride=2),
    nn.AvgPool2d(4),
    nn.Flatten(),
    nn.Linear(8 * width, 10),
).to(device)
training = DataLoader(Images(options.examples, True), 128, shuffle=True, num_workers=2)
held_out = DataLoader(Images(options.examples // 5, False), 100, num_workers=2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
for epoch in range(options.epochs):
    start, total, right = time.perf_counter(), 0.0, 0
    model.train()
    for images, labels in training:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        total += loss.item()
    model.eval()
    with torch.no_grad():
        for images, labels in held_out:
            right += (model(images.to(device)).argmax(1) == labels.to(device)).sum().item()
    schedule.step()
    print(
        f"Epoch {epoch}: loss {total / len(training):.4f}, {right} right, "
        f"{time.perf_counter() - start:.1f} s"
    )
