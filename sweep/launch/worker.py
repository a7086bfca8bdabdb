"""A worker's whole life: its work orders, and how each ended."""

import json
import os
import traceback
from importlib import import_module
from typing import IO, Any

from sweep.base.host import only_gpus
from sweep.config.spec import parse_spec
from sweep.job.choose import job_of
from sweep.trial.channel import Channel
from sweep.trial.failures import describe
from sweep.trial.order import WorkOrder


def work(orders: IO[str], events: IO[str]) -> None:
    """Each line of `orders` is one. A next one comes only after a result that has `goes_on`."""
    driver: Any = None
    for number, line in enumerate(orders):
        order, channel = WorkOrder(**json.loads(line) | {"number": number}), Channel(events)
        if order.visible_gpus is not None and not number:
            os.environ["CUDA_VISIBLE_DEVICES"] = only_gpus(order.visible_gpus)
        try:
            if order.kind == "probe":
                from sweep.trial.environment import describe_machine  # deferred: it imports torch

                return channel.send(machine=describe_machine(), status="ok")
            driver = driver or import_module(job_of(parse_spec(order.configs[0])).driver).Driver()
            fields = driver.work(order, channel)
        except Exception as error:
            fields = {"phase": channel.phase, **describe(error, channel.phase)}
            if not fields.get("bad_input"):
                traceback.print_exc()
        if not fields.get("goes_on"):
            break
        channel.send(**fields)
        fields = {}
    if driver:
        driver.close()
    return channel.send(**fields) if fields else None
