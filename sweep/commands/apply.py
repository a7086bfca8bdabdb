"""`sweep.apply`: a study's settings in the user's own loop."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from sweep.config.saved import read_spec
from sweep.speed.update.optimizer import ParamGroups
from sweep.speed.update.setup import Setup, set_up

if TYPE_CHECKING:
    import torch
    from torch import nn


def apply(
    config: str | os.PathLike[str],
    model: nn.Module,
    *,
    layers: Iterable[nn.Module] | None = None,
    head: nn.Module | None = None,
    param_groups: ParamGroups | None = None,
    device: str | torch.device | None = None,
) -> Setup:
    """Give `model` the settings in `config`, a study's best.yaml, and move it to the device.

    `layers` and `head` are found in the model if they are not given. The attention kernel, the
    allocator mode and TF32 are set for the whole process.

        setup = sweep.apply("best.yaml", model)
        for _ in range(steps):
            for _ in range(setup.accumulation):
                with setup.forward():
                    loss = model(**next(batches)).loss
                setup.backward(loss / setup.accumulation)
            setup.update()
    """
    spec = read_spec(os.fspath(config))
    return set_up(spec, model, layers=layers, head=head, param_groups=param_groups, device=device)
