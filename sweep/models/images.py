"""Synthetic images, and timm's classifiers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from sweep.base.errors import BadInput, nearest, optional_import
from sweep.catalog.spec import SyntheticData, TimmModel, TrialSpec
from sweep.data.examples import SYNTHETIC_EXAMPLES, Examples
from sweep.models.built import Built
from sweep.models.workload import Workload
from sweep.speed.structure import find_layers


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


def build_timm(spec: TrialSpec, named: TimmModel, device: torch.device) -> Built:
    timm = optional_import("timm", "timm")
    if ":" not in named.name and not timm.is_model(named.name):
        advice = nearest(named.name, timm.list_models())
        raise BadInput(f"model.name={named.name} is not one of timm's models. {advice}")
    try:
        # Some of timm's constructors compute with tensors, so they run on the CPU.
        pretrained = named.pretrained and device.type != "meta"
        model = timm.create_model(named.name, pretrained=pretrained, **named.args)
    except TypeError as error:
        raise BadInput(f"model.args does not fit {named.name}: {error}") from None
    channels, *sides = model.pretrained_cfg.get("input_size", (3, 224, 224))
    size = named.image_size or named.args.get("img_size") or sides
    return Built(
        workload=Workload(
            model=model,
            loss=lambda model, batch: F.cross_entropy(
                model(batch["pixel_values"]), batch["labels"]
            ),
            layers=find_layers(model),
        ),
        examples=image_examples(
            spec, named.args.get("in_chans", channels), size, model.num_classes
        ),
    )
