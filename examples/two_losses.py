"""An autoencoder that also classifies: two named losses, a metric, and evaluation.

python -m sweep model=custom model.factory=examples/two_losses.py:build batch_size=64
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from sweep import Workload


def clusters(count: int, centres: torch.Tensor) -> TensorDataset:
    labels = torch.randint(len(centres), (count,))
    return TensorDataset(centres[labels] + torch.randn(count, centres.shape[1]), labels)


class Autoencoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 8))
        self.decoder = nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 32))
        self.classifier = nn.Linear(8, 4)

    def forward(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        code = self.encoder(points)
        return self.decoder(code), self.classifier(code)


def loss(model: Autoencoder, batch: list[torch.Tensor]) -> tuple[dict, dict]:
    points, labels = batch
    rebuilt, logits = model(points)
    losses = {
        "reconstruction": F.mse_loss(rebuilt, points),
        "classification": F.cross_entropy(logits, labels),
    }
    return losses, {"accuracy": (logits.argmax(1) == labels).float().mean()}


def evaluate(model: Autoencoder, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    losses, metrics = loss(model, batch)
    return {"loss": sum(losses.values()), **metrics}


def build(width: int = 128) -> Workload:
    centres = torch.randn(4, 32)
    return Workload(
        model=Autoencoder(width),
        dataset=clusters(4096, centres),
        loss=loss,
        evaluate=evaluate,
        eval_dataset=clusters(256, centres),
    )
