"""The script's link to the stepsweep that started it: what it was asked, and how it answers."""

import contextlib
import functools
import os
import pickle
import re
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import sweep
from sweep.base.undo import Undo
from sweep.catalog.spec import TrialSpec
from sweep.trial.channel import Channel
from sweep.trial.failures import describe
from sweep.trial.order import WorkOrder

SCRATCH = Path(os.environ.get("STEPSWEEP_SCRATCH", ""))
ORDER, TRACE = "order.pickle", "trace.json"  # in the scratch folder
_EXIT_REFUSED = 2
_POLL_SECONDS = 0.01
undo = Undo()  # takes back what the current order has changed


class Asked(NamedTuple):
    order: WorkOrder
    spec: TrialSpec
    filled_files: dict[str, str]  # for each config with placeholders, its filled copy
    gpus_before: dict[str, Any]  # their usage before the script started


class _Unpickler(pickle.Unpickler):
    """Our package has another name here than in the process that wrote the order."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(re.sub(r"^sweep\b", sweep.__name__, module), name)


@functools.cache
def asked() -> Asked:
    with (SCRATCH / ORDER).open("rb") as file:
        return Asked(*_Unpickler(file).load())


def order() -> WorkOrder:
    return asked().order


def spec() -> TrialSpec:
    return asked().spec


def undo_of_settings() -> Undo:
    """Where no order follows, nothing is taken back, so the script's objects need not be held."""
    return undo if order().may_go_on else Undo()


def await_order() -> None:
    """Wait for the next. If there is none, the script's parent ends it meanwhile."""
    done = order().number
    sys.stdout.flush()
    while order().number == done:
        time.sleep(_POLL_SECONDS)
        asked.cache_clear()


def given(key: str) -> Any:
    """A value as it was written, or None if it is left to the script."""
    node: Any = order().configs[0]
    for part in key.split("."):
        node = node.get(part) if isinstance(node, dict) else None
    return None if node == "script" else node


class _RealRunsChannel(Channel):
    def send(self, **fields: Any) -> None:
        with contextlib.suppress(OSError):  # a full scratch disk must not end days of training
            super().send(**fields)


@functools.cache
def _channel_of(process: int, number: int) -> Channel:
    kind = _RealRunsChannel if order().kind == "train" else Channel
    return kind((SCRATCH / "events" / str(number) / f"{process}.jsonl").open("a"))


def channel() -> Channel:
    return _channel_of(os.getpid(), order().number)


def failure(error: BaseException) -> dict[str, Any]:
    return {"phase": channel().phase, **describe(error, channel().phase)}


def give_up(error: BaseException) -> NoReturn:
    """Report a failure of ours, and end the script, which must not catch it and train on."""
    channel().send(**(fields := failure(error)))
    message = fields.get("traceback") or fields["message"]
    sys.stdout.flush()
    print(f"stepsweep: {message}", file=sys.stderr, flush=True)
    os._exit(_EXIT_REFUSED)
