"""Every speed setting, declared once. The search, `apply`, reports and exports loop over these.

A study's records list their settings in the order of `EVERY_SETTING`.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal

from sweep.base.checking import Flag, Share
from sweep.catalog.declaration import Effect, Export, Situation, SpeedSetting
from sweep.catalog.exports import checkpointing_export, compile_export
from sweep.catalog.groups import Compile, Parallel, Precision
from sweep.catalog.part_settings import PART_SETTINGS

_MOST_PADDING = 0.9  # of a batch; a larger share says little more about the gain
_LEAN_CALLS = ("kv_cache", "lora")


def _has_convolutions(situation: Situation, *more_kinds: str) -> bool:
    kinds = {"Conv2d", "Conv3d", "ConvTranspose2d", *more_kinds}
    return not kinds.isdisjoint(situation.facts.module_kinds)


def _can_replay(situation: Situation) -> bool:
    """CUDA graphs replay one shape, on weights that stay where they are."""
    return situation.on_gpu and not (situation.facts.varied_shapes or situation.sharded)


def _compile_candidates(situation: Situation) -> list[str]:
    repeats = situation.facts.has_layers and not situation.facts.layers_differ
    # The compiler's own graphs overwrite their outputs, which a script does not expect.
    graphs = _can_replay(situation) and situation.has_our_loop
    possible = {
        "blocks": repeats,
        "true": True,
        "blocks-lean": repeats and situation.on_gpu,
        "blocks-reduce-overhead": repeats and graphs,
        "reduce-overhead": graphs,
    }
    return [option for option, applies in possible.items() if applies]


def _compile_traits(value: Compile, others: Mapping[str, Any]) -> dict[str, float]:
    is_unusual = value.mode not in (None, "default", "reduce-overhead") or bool(value.options)
    return {
        "compiled": value.enabled,
        "whole": value.scope == "model",
        "graphs": value.wants_cuda_graphs,
        "lean": value.memory_budget is not None,
        f"compile={value.preset}": is_unusual,
    }


def _compile_priors(situation: Situation) -> dict[str, Effect]:
    """A language model works in its layers and its head. Others do much between their layers.

    So does an encoder-decoder, where many layers read the encoder's output.
    """
    if situation.has_large_head and not situation.facts.is_encoder_decoder:
        return {}
    return {"whole": Effect((-0.04, 0.06), (-0.15, 0.25), (0, 0.15))}


COMPILE = SpeedSetting(
    key="compile",
    title="Compilation",
    values=Compile,
    stage="last",
    brings=_LEAN_CALLS,
    candidates=_compile_candidates,
    traits=_compile_traits,
    priors={
        "compiled": Effect((-0.25, 0.2), (-0.4, 0.3), (-0.25, 0.2), cpu=(-0.05, 0.2)),
        "whole": Effect((0.02, 0.03), (-0.15, 0.25), (0, 0.15)),
        "graphs": Effect((0.02, 0.02), (-1.3, 0.6), (0.15, 0.2)),
        "lean": Effect((0.012, 0.008), (0, 0.02), (-0.2, 0.06)),
    },
    priors_for=_compile_priors,
    may_fit=lambda value: not value.wants_cuda_graphs,
    advised=True,
    compile_scope=lambda value: value.scope,
    export=compile_export,
)


def _fused_loss_traits(value: bool, others: Mapping[str, Any]) -> dict[str, float]:
    compiled = "compile" in others and others["compile"].enabled
    return {"fused": value, "compiled and fused": value and compiled}


# There it has won in every recorded grid, compiled or not.
_FUSED_ON_A_GPU = {
    "fused": Effect((-0.16, 0.06), (0, 0.05), (-0.5, 0.35), memory_bend=(-0.02, 0.05)),
    "compiled and fused": Effect((0.02, 0.03), (0, 0.05), (0.05, 0.15)),
}
FUSED_LOSS = SpeedSetting(
    key="fused_loss",
    title="Fused output projection and loss",
    values=Flag,
    candidates=lambda situation: [True] if situation.has_large_head else [],
    needs="a large linear head",
    brings=_LEAN_CALLS,
    traits=_fused_loss_traits,
    priors={
        # Its buffer has one size, which looks like activations that grow more slowly than a batch.
        "fused": Effect(
            (-0.12, 0.13), (0, 0.05), (-0.5, 0.35), cpu=(-0.05, 0.2), memory_bend=(-0.02, 0.05)
        ),
        # The compiler fuses part of a plain loss too, so the two gains overlap.
        "compiled and fused": Effect((0.02, 0.06), (0, 0.05), (0.05, 0.15)),
    },
    priors_for=lambda situation: (
        _FUSED_ON_A_GPU if situation.on_gpu and situation.has_large_head else {}
    ),
    leanest=True,
    advised=True,
)


def _attention_candidates(situation: Situation) -> list[str]:
    """Both kernels take only inputs of 16 bits."""
    facts, is_torchs = situation.facts, situation.on_gpu and not situation.packs
    applies = is_torchs and facts.has_attention and not facts.attends_in_fp32
    others = [name for name in ("cudnn", "flash") if facts.attention_kernels != (name,)]
    return others if applies else []


def _attention_priors(situation: Situation) -> dict[str, Effect]:
    """Asking for torch's own choice changes nothing. It chooses cuDNN only where that is fast."""
    same = Effect((0, 0), (0, 0), (0, 0))
    match situation.facts.attention_kernels:
        case ("flash",):
            return {"attention=flash": same}
        case ("cudnn",):
            flash = ATTENTION.priors["attention=flash"]._replace(device=(0.04, 0.02))
            return {"attention=cudnn": same, "attention=flash": flash}
    return {}


ATTENTION = SpeedSetting(
    key="attention",
    title="Attention kernel",
    values=Literal["auto", "cudnn", "flash", "efficient", "math"],
    candidates=_attention_candidates,
    needs="torch's attention kernels in 16 bits on a GPU",
    priors={
        "attention=cudnn": Effect((0, 0.03), (0, 0.03), (0, 0.02)),
        "attention=flash": Effect((0.025, 0.04), (0, 0.03), (0, 0.02)),
    },
    priors_for=_attention_priors,
)


def _checkpointing_candidates(situation: Situation) -> list[float | bool]:
    """Without its padding a batch is small, and the host may be too slow for half of it."""
    shares: list[float | bool] = [0.25, 0.5, True] if situation.can_unpad else [0.5, True]
    return shares if situation.facts.has_layers else []


ACTIVATION_CHECKPOINTING = SpeedSetting(
    key="activation_checkpointing",
    title="Recomputed activations",
    values=Flag | Share,
    candidates=_checkpointing_candidates,
    needs="repeated layers",
    brings=_LEAN_CALLS,
    traits=lambda share, others: {"checkpointed": share, "all checkpointed": share == 1},
    priors={
        "checkpointed": Effect((0.25, 0.05), (0.35, 0.15), (-1.0, 0.3)),
        "all checkpointed": Effect((0, 0.01), (0, 0.02), (-0.5, 0.4)),
    },
    leanest=True,
    export=checkpointing_export,
)

ALLOCATOR = SpeedSetting(
    key="allocator",
    title="CUDA allocator",
    values=Literal["default", "expandable"],
    stage="process",
    candidates=lambda situation: ["expandable"] if situation.on_gpu else [],
    needs="a GPU",
    priors={"allocator=expandable": Effect((0.003, 0.003), (0, 0.01), (-0.1, 0.08))},
    leanest="expandable",
    is_checked=False,
    changes_graph=False,
    export=lambda value, trainer: Export(
        lost=["allocator=expandable (set PYTORCH_ALLOC_CONF=expandable_segments:True)"]
    ),
)


CHANNELS_LAST = SpeedSetting(
    key="channels_last",
    title="Channels-last memory format",
    values=Flag,
    candidates=lambda situation: (
        [True] if _has_convolutions(situation, "Conv1d") and not situation.sharded else []
    ),
    needs="convolutions, without FSDP",
    priors={"channels_last=true": Effect((-0.25, 0.25), (0, 0.1), (0, 0.05), cpu=(-0.05, 0.2))},
    advised=True,
)


def _cudnn_benchmark_candidates(situation: Situation) -> list[bool]:
    # cuDNN times its kernels anew for each shape, which would go on for as long as shapes vary.
    applies = situation.on_gpu and not situation.facts.varied_shapes
    return [True] if applies and _has_convolutions(situation) else []


CUDNN_BENCHMARK = SpeedSetting(
    key="cudnn_benchmark",
    title="Convolution kernels chosen by timing",
    values=Flag,
    candidates=_cudnn_benchmark_candidates,
    needs="2D or 3D convolutions of one shape on a GPU",
    needs_start=True,  # cuDNN keeps the first kernel that it has chosen for each shape
    priors={"cudnn_benchmark=true": Effect((-0.01, 0.025), (0, 0.02), (0.05, 0.15))},
    changes_graph=False,
    export=lambda value, trainer: Export({"benchmark": True}) if trainer == "lightning" else None,
)


def _cuda_graph_traits(value: bool, others: Mapping[str, Any]) -> dict[str, float]:
    has_graphs = "compile" in others and others["compile"].wants_cuda_graphs
    return {"replayed": value and not has_graphs}


def _cuda_graph_priors(situation: Situation) -> dict[str, Effect]:
    """A graph also closes the gaps between kernels, which add up where the kernels are short."""
    if not situation.has_our_loop:  # its loss and its update stay eager, and so may a whole call
        return {"replayed": Effect((0, 0.02), (-1.2, 0.5), (0.6, 0.25))}
    if situation.has_large_head:
        return {}
    return {"replayed": Effect((-0.01, 0.015), (-3, 0.5), (0.1, 0.15))}


CUDA_GRAPH = SpeedSetting(
    key="cuda_graph",
    title="Kernels replayed as CUDA graphs",
    values=Flag,
    stage=None,
    brings=_LEAN_CALLS,
    candidates=lambda situation: (
        [True] if _can_replay(situation) and not situation.distributed else []
    ),
    needs="batches of one shape on one GPU",
    traits=_cuda_graph_traits,
    priors={"replayed": Effect((0.003, 0.006), (-3, 0.5), (0.1, 0.15))},
    priors_for=_cuda_graph_priors,
    changes_graph=False,
)


def _padding_priors(situation: Situation) -> dict[str, Effect]:
    """The time and the activations that go to padding are saved, or most of them."""
    real = math.log(1 - min(situation.facts.padding_share, _MOST_PADDING))
    return {
        "padding=none": Effect((0.9 * real, 0.15), (0.1, 0.15), (0.7 * real, 0.4)),
        "padding=sorted": Effect((0.4 * real, 0.1), (0.6, 0.3), (0.4 * real, 0.3)),
    }


PADDING = SpeedSetting(
    key="padding",
    title="Padding taken out",
    values=Literal["script", "sorted", "none"],
    stage="last",
    brings=_LEAN_CALLS,
    candidates=lambda situation: ["none", "sorted"] if situation.can_unpad else [],
    priors={"padding=none": Effect(), "padding=sorted": Effect()},
    priors_for=_padding_priors,
    advised="none",
)

# These three are searched only among values that the user lists.
_STATE: dict[str, Any] = {
    "stage": None,
    "is_checked": False,
    "changes_state": True,
    "may_fit": lambda value: True,
}
PRECISION = SpeedSetting(
    key="precision",
    title="Precision",
    values=Precision,
    keeps_maths=False,
    needs_start=True,
    **_STATE,
)
OPTIMIZER = SpeedSetting(
    key="optimizer",
    title="Optimizer",
    values=dict[str, Any],
    keeps_maths=False,
    changes_graph=False,
    **_STATE,
)
PARALLEL = SpeedSetting(key="parallel", title="Parallelism", values=Parallel, **_STATE)

_ALL = (
    *(COMPILE, FUSED_LOSS, ATTENTION, ACTIVATION_CHECKPOINTING, ALLOCATOR, CHANNELS_LAST),
    *(CUDNN_BENCHMARK, CUDA_GRAPH, *PART_SETTINGS, PADDING, PRECISION, OPTIMIZER, PARALLEL),
)
EVERY_SETTING = {each.key: each for each in _ALL}
SETTINGS = {key: each for key, each in EVERY_SETTING.items() if each.drivers != "script"}
SCRIPT_SETTINGS = {key: each for key, each in EVERY_SETTING.items() if each.drivers != "loop"}
