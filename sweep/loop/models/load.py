"""Build the workload that a configuration names."""

from importlib import import_module

import torch

from sweep.base.errors import BadInput
from sweep.catalog.models import KINDS
from sweep.catalog.spec import TrialSpec
from sweep.loop.models.built import Built
from sweep.speed.structure import count_parameters

_BUILDERS = {kind: import_module(f"sweep.loop.models.{kind}") for kind in KINDS}


def load_workload(spec: TrialSpec, device: torch.device, *, hold_out: bool = False) -> Built:
    """On the meta device this checks the settings and scans the data, and allocates nothing.

    `hold_out` sets some examples aside for evaluation, if the user named none.
    """
    model = spec.model
    built: Built = _BUILDERS[model.kind].build(spec, model, device, hold_out)
    count = built.base_parameters or count_parameters(built.workload.model)
    if model.parameters not in (None, count):
        raise BadInput(
            f"model={model.preset} has {count:,} parameters, but model.parameters states "
            f"{model.parameters:,}. If you changed its shape on purpose, add model.parameters=null."
        )
    return built
