"""The script's link to the stepsweep that started it: what it was asked, and how it answers."""

import functools
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from sweep.trial.order import WorkOrder

if TYPE_CHECKING:
    from sweep.catalog.spec import TrialSpec
    from sweep.trial.channel import Channel

SCRATCH = Path(os.environ.get("STEPSWEEP_SCRATCH", ""))
_EXIT_REFUSED = 2


@functools.cache
def order() -> WorkOrder:
    return WorkOrder(**json.loads((SCRATCH / "order.json").read_text()))


def given(key: str) -> Any:
    """An unchecked value, or None if it is left to the script. This imports nothing heavy."""
    node: Any = order().configs[0]
    for part in key.split("."):
        node = node.get(part) if isinstance(node, dict) else None
    return None if node == "script" else node


@functools.cache
def spec() -> "TrialSpec":
    from sweep.catalog.spec import parse_spec

    return parse_spec(order().configs[0])


def gpus_before() -> dict[str, Any]:
    return dict(json.loads((SCRATCH / "gpus.json").read_text()))


def _events_path() -> Path:
    return SCRATCH / "events" / f"{os.getpid()}.jsonl"


def send_plainly(**fields: Any) -> None:
    """Like `channel().send`, in a Python that may lack our dependencies."""
    with _events_path().open("a") as file:
        file.write(json.dumps(fields) + "\n")


@functools.cache
def _channel_of(process: int) -> "Channel":
    from sweep.trial.channel import Channel

    return Channel(_events_path().open("a"))


def channel() -> "Channel":
    return _channel_of(os.getpid())


def give_up(error: BaseException) -> NoReturn:
    """Report a failure of ours, and end the script, which must not catch it and train on."""
    from sweep.trial.failures import describe

    fields = describe(error, channel().phase)
    channel().send(**{"phase": channel().phase, **fields})
    leave(fields.get("traceback") or fields["message"])


def leave(message: str) -> NoReturn:
    sys.stdout.flush()
    print(f"stepsweep: {message}", file=sys.stderr, flush=True)
    os._exit(_EXIT_REFUSED)
