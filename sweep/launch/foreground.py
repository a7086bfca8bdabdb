"""Run the user's own script to its end, on the user's terminal, and pass signals on to it."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sweep.catalog.spec import TrialSpec
from sweep.launch.launcher import Finished, Launch
from sweep.launch.scratch import scratch_folder
from sweep.script.parent import reports as script_process
from sweep.script.parent.reports import Fields, Reports

_PASSED_ON = (
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2),
)
_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)  # a terminal sends these to the script by itself
_SIGNAL_STATUS = 128  # shells report a death by signal as this plus its number
_LOOK_SECONDS = 2.0  # between looks for new figures
_SO_FAR = {"so_far": True, "status": "interrupted", "message": "It is running, or was killed."}


class ForegroundLauncher:
    slots, waited_seconds, shares_processes = 1, 0.0, False

    def prepare(self, specs: Sequence[TrialSpec], configs: Sequence[Any]) -> dict[str, Any]:
        return {}  # only the script knows which devices it uses

    def run(self, launches: Iterable[Launch]) -> Iterator[Finished]:
        for launch in launches:
            started = time.monotonic()
            with scratch_folder() as scratch:
                for fields in _run(launch, str(scratch)):
                    yield launch, fields | {"wall_seconds": time.monotonic() - started}

    def compile_ahead(self, launches: Sequence[Launch]) -> Iterator[Finished]:
        return iter(())

    def longest_example(self, config: dict[str, Any]) -> int:
        raise NotImplementedError("Only a study of the built-in loop asks for this.")

    def close(self) -> None:
        """Nothing is held between runs."""


def _run(launch: Launch, scratch: str) -> Iterator[Fields]:
    """Each result but the last has `so_far`, and stands only if stepsweep itself is killed."""
    order = dataclasses.replace(launch.order, scratch=scratch)
    words, variables = script_process.prepare(order, launch.spec)
    reports, saved = Reports(order), None
    process = subprocess.Popen(words, env=variables, close_fds=False)
    with _passing_signals(process) as received:
        while (code := _wait(process)) is None:
            if (fields := reports.read()).get("training") != saved:
                saved = fields["training"]
                yield script_process.for_record(fields) | _SO_FAR
    fields = reports.read()
    if "status" not in fields:
        fields |= _ending(code, fields, bool(received))
    status = code if code >= 0 else _SIGNAL_STATUS - code
    fields["training"] = fields.get("training", {"steps": 0, "seconds": {}}) | {
        "exit_status": status
    }
    yield script_process.for_record(fields)


def _wait(process: subprocess.Popen[bytes]) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_LOOK_SECONDS)
    return process.returncode


def _ending(code: int, fields: Fields, was_signalled: bool) -> Fields:
    if code:
        status = "interrupted" if was_signalled else "error"
        return {"status": status, "message": f"The script {script_process.how_it_ended(code)}."}
    is_whole = fields.get("blocks") and "all_steps_seen" in fields
    message = "" if is_whole else script_process.without_steps(fields)
    return {"status": "ok", "phase": "", "message": message}


@contextlib.contextmanager
def _passing_signals(process: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    received: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        if not (number in _FROM_KEYS and _owns_terminal()):
            process.send_signal(number)

    heard = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in heard}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _owns_terminal() -> bool:
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
