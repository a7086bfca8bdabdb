"""A language model that goes over its tokens K times, on variable-length JSONL.

The workload has no data of its own, so it trains on what the `data` group names:

python -m sweep -m model=custom model.factory=examples/k_pass.py:build model.args.passes=2,4 \
    data=jsonl data.path=examples/sentences.jsonl data.tokenizer=bytes \
    token_budget=512 global_batch_size=32
"""

import torch
import torch.nn.functional as F
from torch import nn

from sweep import Workload


class Looped(nn.Module):
    def __init__(self, width: int, passes: int) -> None:
        super().__init__()
        self.passes = passes
        self.embedding = nn.Embedding(256, width)
        self.layer = nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        x = self.embedding(input_ids)
        future = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device)
        for _ in range(self.passes):
            x = self.layer(x, future, is_causal=True)
        return self.head(x)


def loss(model: Looped, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    logits = model(batch["input_ids"])[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())


def build(width: int = 64, passes: int = 3) -> Workload:
    model = Looped(width, passes)
    return Workload(
        model=model,
        loss=loss,
        passes=passes,
        layers=[model.layer],
        head=model.head,
        param_groups=[
            {"params": model.embedding.parameters(), "lr": 3e-3},
            {"params": [*model.layer.parameters(), *model.head.parameters()]},
        ],
    )
