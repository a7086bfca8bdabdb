"""A worker's whole life: one job, and how it ended."""

import traceback
from typing import IO

from sweep.errors import BadInput
from sweep.jobs import Job
from sweep.worker.channel import Channel
from sweep.worker.check import check_configs, longest_example
from sweep.worker.environment import describe_machine
from sweep.worker.failures import describe
from sweep.worker.precompile import fill_compile_cache
from sweep.worker.train import train
from sweep.worker.trial import run_trial


def work(job: Job, stream: IO[str]) -> None:
    channel = Channel(stream)
    try:
        if job.kind == "probe":
            channel.send(machine=describe_machine())
        elif job.kind == "check":
            check_configs(job.configs)
        elif job.kind == "lengths":
            channel.send(longest=longest_example(job.configs[0]))
        else:
            {"compile": fill_compile_cache, "trial": run_trial, "train": train}[job.kind](
                job, channel
            )
    except BaseException as error:  # the user's code may call sys.exit too
        if not isinstance(error, BadInput):
            traceback.print_exc()
        channel.send(**{"phase": channel.phase, **describe(error, channel.phase)})
    else:
        channel.send(status="ok", phase="")
