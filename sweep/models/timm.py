"""timm's image classifiers."""

import torch
import torch.nn.functional as F

from sweep.base.errors import BadInput, nearest, optional_import
from sweep.catalog.models import TimmModel
from sweep.catalog.spec import TrialSpec
from sweep.models.built import Built
from sweep.models.images import image_examples
from sweep.models.workload import Workload
from sweep.speed.structure import find_layers


def build(spec: TrialSpec, named: TimmModel, device: torch.device, hold_out: bool) -> Built:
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
