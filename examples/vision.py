"""A small convolutional classifier on a dataset that is loaded, and augmented, as it trains.

python -m sweep -m model=custom model.factory=examples/vision.py:build data.workers=0,2
"""

import torch
import torch.nn.functional as F
from torch import nn

from sweep import Workload


class Stripes(torch.utils.data.Dataset):
    """Noisy images. The class is the spacing of their stripes."""

    def __init__(self, side: int) -> None:
        self.side = side

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = index % 10
        stripes = torch.sin(torch.arange(self.side) * (label + 1) / 4)
        return stripes + torch.randn(3, self.side, self.side), label


def build(width: int = 16, side: int = 32) -> Workload:
    blocks = [
        nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.ReLU())
        for _ in range(3)
    ]
    model = nn.Sequential(
        nn.Conv2d(3, width, 3, stride=2),
        *blocks,
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, 10),
    )

    def loss(model: nn.Module, batch: list[torch.Tensor]) -> tuple[torch.Tensor, dict]:
        images, labels = batch
        logits = model(images)
        return F.cross_entropy(logits, labels), {
            "accuracy": (logits.argmax(1) == labels).float().mean()
        }

    return Workload(model=model, dataset=Stripes(side), loss=loss, layers=blocks)
