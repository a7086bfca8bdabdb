"""torch's Muon for the hidden matrices and AdamW for the rest, as one optimizer."""

from collections.abc import Iterable
from typing import Any

import torch


class MuonWithAdamW(torch.optim.Optimizer):
    """Groups marked `hidden` go to Muon, scaled so that both parts share one learning rate."""

    wants_hidden_groups = True

    def __init__(
        self,
        params: Iterable[dict[str, Any]],
        lr: float,
        weight_decay: float,
        momentum: float,
        betas: tuple[float, float],
    ) -> None:
        groups = list(params)
        common: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay}
        self._parts: list[torch.optim.Optimizer] = []
        if hidden := [group for group in groups if group["hidden"]]:
            self._parts.append(
                torch.optim.Muon(
                    hidden, momentum=momentum, adjust_lr_fn="match_rms_adamw", **common
                )
            )
        if rest := [group for group in groups if not group["hidden"]]:
            self._parts.append(torch.optim.AdamW(rest, betas=betas, fused=True, **common))
        super().__init__(groups, common)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self._parts:
            # Loading a checkpoint replaces the groups and the state, so hand them on each time.
            is_muon = isinstance(part, torch.optim.Muon)
            part.param_groups = [g for g in self.param_groups if g["hidden"] == is_muon]
            part.state = self.state
            part.step()
