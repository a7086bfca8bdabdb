"""A Lightning module that calls only its parts, and whose validation needs more than training."""

import argparse

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--batches", type=int)
options = parser.parse_args()
VALIDATION_BYTES = 64 * 2**20


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("error", self.training_step(batch) + torch.zeros(VALIDATION_BYTES // 4).sum())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
data = TensorDataset(torch.randn(24_000, 16), torch.randn(24_000, 1))
trainer = lightning.Trainer(
    accelerator="cpu",
    max_steps=options.steps,
    accumulate_grad_batches=3,
    limit_train_batches=options.batches,
    num_sanity_val_steps=0,
    enable_progress_bar=False,
)
trainer.fit(Module(), DataLoader(data, batch_size=4, shuffle=True), DataLoader(data, 8000))
