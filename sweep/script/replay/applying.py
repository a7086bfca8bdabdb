"""Apply `cuda_graph` to a script's models and optimizers, after all other settings."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sweep.base.errors import Unsupported
from sweep.script.patching import around, is_first_to
from sweep.script.replay.cuda import Cuda
from sweep.script.replay.replayer import Replayer
from sweep.script.replay.updates import replay_updates
from sweep.speed.structure import wrap_forward
from sweep.speed.target import Target

MOST_STEPS_TO_A_REPLAY = 12  # a model that is called once in a step is first replayed in the sixth


def replay_models(target: Target, optimizers: Sequence[Any]) -> list[Replayer]:
    if target.device.type != "cuda":
        raise Unsupported("cuda_graph needs a GPU.")
    if target.spec.compile.wants_cuda_graphs:
        raise Unsupported("cuda_graph cannot hold the compiler's own graphs; use one of them.")
    replayers = [Replayer(entry, Cuda(target.device)) for entry in target.entries]
    for entry, replayer in zip(target.entries, replayers, strict=True):
        wrap_forward(entry, replayer.wrap)
        target.undo.callback(replayer.forget)
    for optimizer in optimizers:
        replay_updates(optimizer, Cuda(target.device), target.undo)
    if is_first_to("keep backward passes in this thread", target.undo):
        target.undo.callback(around(torch.autograd, "backward", _in_this_thread))
    return replayers


@torch.compiler.disable
def _in_this_thread(backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Handing a pass to autograd's own thread takes about as long as replaying it."""
    with torch.autograd.set_multithreading_enabled(False):
        backward(*args, **kwargs)


def why_nothing_replays(replayers: Sequence[Replayer]) -> str | None:
    if any(each.replays for each in replayers):
        return None
    reasons = (each.obstacle for each in replayers)
    reason = next(filter(None, reasons), "its inputs or its state change from call to call")
    return f"cuda_graph cannot replay this model, because {reason}."
