"""A Hydra app that trains. Its config is given here in Python; YAML files work alike."""

import hydra
import torch
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig

ConfigStore.instance().store("app", {"data": {"batch_size": 8}, "accumulation": 2, "steps": 5000})


@hydra.main(config_name="app", version_base="1.3")
def train(config: DictConfig) -> None:
    model = torch.nn.Linear(64, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(config.steps):
        for _ in range(config.accumulation):
            points = torch.randn(config.data.batch_size, 64)
            loss = (model(points) - points[:, :1]).square().mean()
            (loss / config.accumulation).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    train()
