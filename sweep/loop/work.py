"""Carry out work orders with the built-in loop. Each builds its model anew."""

import traceback
from typing import Any

import torch
from torch._dynamo.utils import counters

from sweep.base.undo import Undo
from sweep.loop.assembly import assemble
from sweep.loop.check import check_configs, longest_example
from sweep.loop.data.files import scan
from sweep.loop.measuring.gradients import sketch_gradients
from sweep.loop.measuring.precompile import fill_compile_cache
from sweep.loop.measuring.trial import LoopTrial
from sweep.loop.training.real_run import train
from sweep.trial.channel import Channel
from sweep.trial.failures import describe, spares_the_process
from sweep.trial.memory.meters import release_memory
from sweep.trial.order import WorkOrder

_LEFT_BYTES = 2**25  # of reserved memory; more that outlives a trial would distort the next


class Driver:
    def work(self, order: WorkOrder, channel: Channel) -> dict[str, Any]:
        """The last fields of the record, with its status."""
        scan.listeners[:] = [lambda bar: channel.send(progress=bar)]
        undo, fields = Undo(), dict[str, Any](status="ok", phase="")
        try:
            _carry_out(order, channel, undo)
        except BaseException as error:  # the user's code may call sys.exit too
            fields = {"phase": channel.phase, **describe(error, channel.phase)}
            if not fields.get("bad_input"):
                traceback.print_exc()
            if channel.step and fields["status"] in ("error", "oom"):
                fields["message"] = f"At step {channel.step:,}: {fields['message']}"
        goes_on = order.may_go_on and spares_the_process(fields) and _clears_up(order, undo)
        return fields | {"goes_on": goes_on}

    def close(self) -> None:
        """All that it holds ends with the worker."""


def _carry_out(order: WorkOrder, channel: Channel, undo: Undo) -> None:
    if order.kind == "check":
        check_configs(order.configs)
    elif order.kind == "lengths":
        channel.send(longest=longest_example(order.configs[0]))
    elif order.kind == "compile":
        fill_compile_cache(order, channel)
    elif order.is_probe:
        sketch_gradients(assemble(order, channel, undo), order)
    elif order.kind == "trial":
        LoopTrial(assemble(order, channel, undo), order).measure()
    else:
        train(order, channel)


def _clears_up(order: WorkOrder, undo: Undo) -> bool:
    device = torch.device(order.device)
    try:
        undo.close()
        counters.clear()
        release_memory(device)
    except RuntimeError:  # a recording that failed may have left CUDA unusable
        return False
    return device.type != "cuda" or torch.cuda.memory_reserved(device) < _LEFT_BYTES
