"""What each setting is expected to do before any trial, as the logarithm of a factor.

The spreads are wide, and a trial or two overrides them. They decide what is tried first.
"""

from typing import NamedTuple

from sweep.records.record import GRAPH_MODES
from sweep.search.space import Variant

Normal = tuple[float, float]  # mean and standard deviation


class Effect(NamedTuple):
    device: Normal  # on the device's time for a sample
    host: Normal  # on the time that launching a micro-batch takes
    memory: Normal  # on the activations


_UNKNOWN = Effect((0, 0.3), (0, 0.3), (0, 0.3))
_EFFECTS = {
    "compiled": Effect((-0.25, 0.2), (-0.4, 0.3), (-0.25, 0.2)),
    "compiled and fused": Effect((0.02, 0.06), (0, 0.05), (0.05, 0.15)),
    "whole": Effect((0.02, 0.06), (-0.15, 0.25), (0, 0.15)),
    "graphs": Effect((0.02, 0.02), (-1.3, 0.6), (0.15, 0.2)),
    "lean": Effect((0.012, 0.008), (0, 0.02), (-0.2, 0.06)),
    "fused_loss=true": Effect((-0.12, 0.13), (0, 0.05), (-0.5, 0.35)),
    "attention=cudnn": Effect((0, 0.03), (0, 0.03), (0, 0.02)),
    "attention=flash": Effect((0.025, 0.04), (0, 0.03), (0, 0.02)),
    "checkpointed": Effect((0.25, 0.05), (0.35, 0.15), (-1.0, 0.3)),  # times the share of layers
    "all checkpointed": Effect((0, 0.01), (0, 0.02), (-0.5, 0.4)),
    "allocator=expandable": Effect((0.003, 0.003), (0, 0.01), (-0.1, 0.08)),
}


def effect_of(trait: str, on_gpu: bool) -> Effect:
    effect = _EFFECTS.get(trait, _UNKNOWN)
    if not on_gpu and trait in ("compiled", "fused_loss=true"):
        return effect._replace(device=(-0.05, 0.2))
    return effect


def traits_of(variant: Variant) -> dict[str, float]:
    """Settings share traits, so that measuring one compile mode says much about the others."""
    settings = dict(variant)
    mode = settings.pop("compile", "false")
    share = settings.pop("activation_checkpointing", "false")
    checkpointed = float({"false": "0", "true": "1"}.get(share, share))
    compiled = mode != "false"
    traits = {
        "compiled": compiled,
        "compiled and fused": compiled and settings.get("fused_loss") == "true",
        "whole": compiled and not mode.startswith("blocks"),
        "graphs": mode.endswith(GRAPH_MODES),
        "lean": mode == "blocks-lean",
        "checkpointed": checkpointed,
        "all checkpointed": checkpointed == 1,
    }
    if compiled and mode.removeprefix("blocks").strip("-") not in (
        "",
        "true",
        "lean",
        "reduce-overhead",
    ):
        settings["compile"] = mode
    plain = {"fused_loss=false", "attention=auto", "allocator=default"}
    others = {f"{key}={value}" for key, value in settings.items()} - plain
    return {name: float(x) for name, x in traits.items() if x} | dict.fromkeys(sorted(others), 1.0)
