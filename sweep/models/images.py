"""Synthetic images."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils.data import default_collate

from sweep.base.errors import BadInput
from sweep.catalog.groups import SyntheticData
from sweep.catalog.spec import TrialSpec
from sweep.data.examples import SYNTHETIC_EXAMPLES, Examples


@dataclass(frozen=True)
class _RandomImages:
    shape: tuple[int, ...]
    classes: int
    seed: int

    def __len__(self) -> int:
        return SYNTHETIC_EXAMPLES

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(self.seed * 1_000_003 + index)
        return {
            "pixel_values": torch.randn(self.shape, generator=generator),
            "labels": torch.randint(self.classes, (), generator=generator),
        }


def image_examples(
    spec: TrialSpec, channels: int, size: int | Sequence[int], classes: int
) -> Examples:
    data = spec.data
    for key, given in {
        "data": not isinstance(data, SyntheticData),
        "data.min_len": getattr(data, "min_len", None),
        "data.batching": data.batching == "pack",
        "seq_len": spec.seq_len,
        "token_budget": spec.token_budget,
    }.items():
        if given:
            raise BadInput(
                f"{key} is for text, and this model reads images; leave it out. "
                "For real images, give a dataset through model=custom."
            )
    sides = (size, size) if isinstance(size, int) else tuple(size)
    images = _RandomImages((channels, *sides), classes, spec.seed)
    return Examples(dataset=images, collate=default_collate, static=True, synthetic=True)
