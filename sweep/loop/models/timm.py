"""timm's image classifiers."""

from typing import Any

import torch
import torch.nn.functional as F

from sweep.base.errors import BadInput, nearest, optional_import
from sweep.catalog.models import TimmModel
from sweep.catalog.spec import TrialSpec
from sweep.loop.data.images import ImageInput, class_names, image_examples
from sweep.loop.models.built import Built
from sweep.loop.models.workload import Workload
from sweep.speed.structure import find_layers


def build(spec: TrialSpec, named: TimmModel, device: torch.device, hold_out: bool) -> Built:
    timm = optional_import("timm", "timm")
    if ":" not in named.name and not timm.is_model(named.name):
        advice = nearest(named.name, timm.list_models())
        raise BadInput(f"model.name={named.name} is not one of timm's models. {advice}")
    arguments = dict(named.args)
    classes = len(class_names(spec))
    if classes and classes > arguments.setdefault("num_classes", classes):
        raise BadInput(f"model.args.num_classes is too small for the data's {classes} classes.")
    known = timm.get_pretrained_cfg(named.name)
    if named.image_size and known and known.fixed_input_size:
        arguments.setdefault("img_size", named.image_size)
    try:
        # Some of timm's constructors compute with tensors, so they run on the CPU.
        pretrained = named.pretrained and device.type != "meta"
        model = timm.create_model(named.name, pretrained=pretrained, **arguments)
    except TypeError as error:
        raise BadInput(f"model.args does not fit {named.name}: {error}") from None
    usual = timm.data.resolve_model_data_config(model)
    channels, *sides = usual["input_size"]
    size = named.image_size or named.args.get("img_size") or sides
    taken = ImageInput(
        channels=named.args.get("in_chans", channels),
        sides=(size, size) if isinstance(size, int) else tuple(size),
        classes=model.num_classes,
        mean=usual["mean"],
        std=usual["std"],
    )

    def transform(training: bool) -> Any:
        mean, std = taken.statistics()
        own = {"input_size": (taken.channels, *taken.sides), "mean": mean, "std": std}
        return timm.data.create_transform(**usual | own, is_training=training)

    examples, held_out = image_examples(spec, taken, hold_out, transform=transform)
    return Built(
        workload=Workload(
            model=model,
            loss=lambda model, batch: F.cross_entropy(
                model(batch["pixel_values"]), batch["labels"]
            ),
            layers=find_layers(model),
        ),
        task="image-classification",
        examples=examples,
        held_out=held_out,
        sides=taken.sides,
    )
