"""A worker's whole life: one work order, and how it ended."""

import os
import traceback
from typing import IO

from sweep.base.errors import BadInput
from sweep.base.host import only_gpus
from sweep.loop.check import check_configs, longest_example
from sweep.loop.data.files import scan
from sweep.loop.measuring.gradients import sketch_gradients
from sweep.loop.measuring.precompile import fill_compile_cache
from sweep.loop.measuring.trial import run_trial
from sweep.loop.training.real_run import train
from sweep.script.parent.host import run_script
from sweep.trial.channel import Channel
from sweep.trial.environment import describe_machine
from sweep.trial.failures import describe
from sweep.trial.order import WorkOrder


def work(order: WorkOrder, stream: IO[str]) -> None:
    channel = Channel(stream)
    scan.listeners.append(lambda bar: channel.send(progress=bar))
    if order.visible_gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = only_gpus(order.visible_gpus)
    try:
        if order.kind == "probe":
            channel.send(machine=describe_machine())
        elif order.kind == "check":
            check_configs(order.configs)
        elif "script" in order.configs[0]:
            channel.send(**run_script(order, channel))
            return
        elif order.kind == "lengths":
            channel.send(longest=longest_example(order.configs[0]))
        elif order.kind == "compile":
            fill_compile_cache(order, channel)
        elif order.is_probe:
            sketch_gradients(order, channel)
        elif order.kind == "trial":
            run_trial(order, channel)
        else:
            train(order, channel)
    except BaseException as error:  # the user's code may call sys.exit too
        if not isinstance(error, BadInput):
            traceback.print_exc()
        fields = {"phase": channel.phase, **describe(error, channel.phase)}
        if channel.step and fields["status"] in ("error", "oom"):
            fields["message"] = f"At step {channel.step:,}: {fields['message']}"
        channel.send(**fields)
    else:
        channel.send(status="ok", phase="")
