"""The speed settings that are parts of a group, such as `data.workers`."""

import math
from collections.abc import Mapping
from typing import Any

from sweep.base.checking import Count, Flag, Natural
from sweep.catalog.declaration import Effect, Situation, SpeedSetting


def _of_the_loader(mean: float, spread: float) -> Effect:
    return Effect((0.002, 0.002), (0, 0.01), (0, 0.001), loader=(mean, spread))


def _worker_traits(count: int, others: Mapping[str, Any]) -> dict[str, float]:
    """Workers divide the loader's time, until they run out of cores."""
    doublings = math.log2(count) if count else 0
    many = max(0, doublings - 2) ** 2
    return {"workers": count > 0, "worker doublings": doublings, "many workers": many}


# The search learns of the loader only once a step has waited for it.
_PART: dict[str, Any] = {"stage": None, "is_checked": False, "changes_graph": False}
LOADER_WORKERS = SpeedSetting(
    key="data.workers",
    title="Loader workers",
    values=Natural,
    candidates=lambda situation: (
        () if situation.facts.workers_held_by else situation.facts.worker_counts
    ),
    needs="an indexed data set",
    traits=_worker_traits,
    priors={
        # Batches must travel between processes, and workers take cores from the model.
        "workers": _of_the_loader(0.1, 0.5)._replace(
            device=(0.02, 0.1), host=(0.03, 0.1), cpu=(0.15, 0.35)
        ),
        "worker doublings": _of_the_loader(-0.62, 0.08),
        "many workers": _of_the_loader(0.03, 0.05),
    },
    **_PART,
)
PINNED_MEMORY = SpeedSetting(
    key="data.pin_memory",
    title="Batches in pinned memory",
    values=Flag,
    candidates=lambda situation: (
        [True, False] if situation.on_gpu and situation.facts.worker_counts else []
    ),
    traits=lambda value, others: {"unpinned": not value},
    priors={"unpinned": _of_the_loader(0.05, 0.08)._replace(device=(0.04, 0.03))},
    **_PART,
)
PREFETCH = SpeedSetting(
    key="data.prefetch",
    title="Batches that each worker prepares ahead",
    values=Count,
    candidates=lambda situation: [4] if situation.facts.worker_counts else [],
    traits=lambda count, others: {
        "prefetch": math.log2(count / 2) if others.get("data.workers", 1) else 0
    },
    priors={"prefetch": _of_the_loader(0, 0.02)},
    **_PART,
)
LOADER_SETTINGS = (LOADER_WORKERS, PINNED_MEMORY, PREFETCH)
# A step's time does not show its gain, so a study turns it on beside any other change.
PERSISTENT_WORKERS = SpeedSetting(
    key="data.persistent_workers",
    title="Loader workers kept between epochs",
    values=Flag,
    drivers="script",
    **_PART,
)


def _non_blocking_priors(situation: Situation) -> dict[str, Effect]:
    """A plain loop mostly reads its loss in each step, and the GPU then idles until the next."""
    device = (-0.005, 0.012) if situation.has_trainer else (-0.04, 0.05)
    return {"data.non_blocking=true": Effect(device, (-0.03, 0.06), (0, 0.001))}


NON_BLOCKING = SpeedSetting(
    key="data.non_blocking",
    title="No waits for copies to the GPU, or for a look at the loss",
    values=Flag,
    candidates=lambda situation: [True] if situation.on_gpu else [],
    priors_for=_non_blocking_priors,
    drivers="script",
    stage=None,
    changes_graph=False,
)
RESHARD = SpeedSetting(
    key="parallel.reshard",
    title="Weights freed between forward and backward",
    values=Flag,
    candidates=lambda situation: [False] if situation.sharded else [],
    priors={"parallel.reshard=false": Effect((-0.05, 0.07), (-0.05, 0.05), (0.3, 0.4))},
    drivers="loop",
    **_PART,
)
REDUCE_EACH = SpeedSetting(
    key="parallel.reduce_each",
    title="Gradients reduced in each micro-batch",
    values=Flag,
    candidates=lambda situation: [False] if situation.sharded else [],
    priors={"parallel.reduce_each=false": Effect((-0.05, 0.07), (-0.05, 0.05), (0.5, 0.5))},
    drivers="loop",
    **_PART,
)
FUSED_OPTIMIZER = SpeedSetting(
    key="optimizer.fused",
    title="Fused optimizer kernel",
    values=Flag,
    candidates=lambda situation: [True],
    priors={"optimizer.fused=true": Effect((-0.03, 0.05), (-0.05, 0.1), (-0.03, 0.1))},
    leanest=True,
    drivers="script",
    stage=None,
    changes_graph=False,
)

PART_SETTINGS = (
    *(*LOADER_SETTINGS, PERSISTENT_WORKERS, NON_BLOCKING),
    *(RESHARD, REDUCE_EACH, FUSED_OPTIMIZER),
)
