"""Replay the forward and backward passes of a script's model as CUDA graphs.

The script's own code around them runs as before, and gets copies of what a graph writes. Whatever
a replay could get wrong runs eagerly. The built-in loop records its whole step itself.
"""

from sweep.base.errors import Unsupported
from sweep.speed.cuda_graph.cuda import Cuda
from sweep.speed.cuda_graph.replayer import Replayer
from sweep.speed.structure import wrap_forward
from sweep.speed.target import Target

MOST_STEPS_TO_A_REPLAY = 12  # a model that is called once in a step is first replayed in the sixth


def apply(value: bool, target: Target) -> None:
    if not target.is_foreign:
        return
    if target.device.type != "cuda":
        raise Unsupported("cuda_graph needs a GPU.")
    if target.spec.compile.wants_cuda_graphs:
        raise Unsupported("cuda_graph cannot hold the compiler's own graphs; use one of them.")
    for entry in target.entries:
        target.replayers.append(replayer := Replayer(Cuda(target.device)))
        wrap_forward(entry, replayer.wrap)
        target.undo.callback(replayer.forget)


def why_nothing_replays(target: Target) -> str | None:
    if any(each.replays for each in target.replayers):
        return None
    reasons = (each.obstacle for each in target.replayers)
    reason = next(filter(None, reasons), "its inputs or its state change from call to call")
    return f"cuda_graph cannot replay this model, because {reason}."
