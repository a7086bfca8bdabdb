"""Build the workload that a configuration names."""

import torch

from sweep.base.errors import BadInput
from sweep.catalog.spec import CustomModel, GptModel, HfModel, TrialSpec
from sweep.models import custom, gpt, hf, images
from sweep.models.built import Built


def load_workload(spec: TrialSpec, device: torch.device, *, hold_out: bool = False) -> Built:
    """On the meta device this checks the settings and scans the data, and allocates nothing.

    `hold_out` sets some examples aside for evaluation, if the user named none.
    """
    model = spec.model
    if isinstance(model, CustomModel):
        built = custom.build(spec, model, hold_out)
    elif isinstance(model, GptModel):
        built = gpt.build(spec, model, device, hold_out)
    elif isinstance(model, HfModel):
        built = hf.build(spec, model, device, hold_out)
    else:
        built = images.build_timm(spec, model, device)
    count = sum(parameter.numel() for parameter in built.workload.model.parameters())
    if model.parameters not in (None, count):
        raise BadInput(
            f"model={model.preset} has {count:,} parameters, but model.parameters states "
            f"{model.parameters:,}. If you changed its shape on purpose, add model.parameters=null."
        )
    return built
