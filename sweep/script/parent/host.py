"""Start the user's script from a worker, end it once it is measured, and say how it went."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path

import psutil

from sweep.base.secrets import masked_text, secrets_in
from sweep.catalog.script import is_python, isolating_flag
from sweep.catalog.spec import TrialSpec
from sweep.config.spec import parse_spec
from sweep.script.guard.launch import Guard
from sweep.script.link import TRACE
from sweep.script.parent import reports as script_process
from sweep.script.parent.reports import SITE, Fields, Reports, for_record
from sweep.trial.channel import Channel
from sweep.trial.failures import describe_output
from sweep.trial.order import WorkOrder

_POLL_SECONDS = 0.05
_READ_BYTES = 2**16
_TAIL_BYTES, _TAIL_LINES = 20_000, 30  # of the script's output, to find and to show its error
_AHEAD_SECONDS = 0.5  # of the launcher's own timeout, so that the message has the script's output
_EXIT_SECONDS = 10  # killed processes take a moment to give their GPU memory back
_COMPILE_WORKER = "torch/_inductor/compile_worker/"  # torch starts it with a PYTHONPATH of its own
_BEFORE_STEPS = "the script's start, before it made an optimizer"


class Driver:
    """It starts the script for its first order, and hands the running script any later ones."""

    def __init__(self) -> None:
        self._ending = contextlib.ExitStack()

    def work(self, order: WorkOrder, channel: Channel) -> Fields:
        """The last fields of the record, with its status."""
        spec, scratch = parse_spec(order.configs[0]), Path(order.scratch or "")
        if order.number:
            self._output.forget()
            script_process.leave_order(order, spec)
        else:
            self._start(order, spec, channel)
        output = self._output
        fields = _follow(self._process, output, order, spec, channel)
        while fields.get("goes_on") and output.wait(0):
            pass
        output.flush()
        if order.trace_path and (scratch / TRACE).exists():
            shutil.move(scratch / TRACE, order.trace_path)
        if fields["status"] in ("error", "timeout") and "traceback" not in fields:
            fields["traceback"] = output.last_lines()
            if advice := self._guard.advice(output.text(), fields["message"]):
                fields["message"] = fields["message"].rstrip(".") + "." + advice
        return for_record(fields) | ({"phase": ""} if fields["status"] == "ok" else {})

    def _start(self, order: WorkOrder, spec: TrialSpec, channel: Channel) -> None:
        assert spec.script is not None and order.scratch is not None
        words, variables = script_process.prepare(order, spec)
        unbuffered = variables | {"PYTHONUNBUFFERED": "1"}
        self._guard = Guard(Path(order.scratch), spec.script.allow, unbuffered)
        channel.enter(_BEFORE_STEPS)
        self._process = self._guard.start(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self._ending.callback(self._guard.finish)
        self._ending.callback(_end_descendants)
        self._output = _Output(self._process, secrets_in(order.configs[0]))

    def close(self) -> None:
        self._ending.close()


class _Output:
    """Pass the script's output on to the attempt's log, without secrets, and keep its end."""

    def __init__(self, process: subprocess.Popen[bytes], secrets: Collection[str]) -> None:
        assert process.stdout is not None
        self._pipe, self._secrets = process.stdout.fileno(), secrets
        self._tail = self._unfinished = b""

    def wait(self, seconds: float = _POLL_SECONDS) -> bool:
        """Wait briefly for output, and say whether there was any."""
        data = b""
        if select.select([self._pipe], [], [], seconds)[0]:
            if not (data := os.read(self._pipe, _READ_BYTES)):  # it has closed its output
                time.sleep(_POLL_SECONDS)
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            # A secret may arrive in two reads, so only whole lines are passed on.
            waiting = self._unfinished + data
            end = (
                max(waiting.rfind(b"\n"), waiting.rfind(b"\r"), len(waiting) - _READ_BYTES - 1) + 1
            )
            self._write(waiting[:end])
            self._unfinished = waiting[end:]
        return bool(data)

    def flush(self) -> None:
        self._write(self._unfinished)
        self._unfinished = b""

    def forget(self) -> None:
        self._tail = b""

    def _write(self, data: bytes) -> None:
        sys.stdout.buffer.write(masked_text(data.decode(errors="replace"), self._secrets).encode())
        sys.stdout.buffer.flush()

    def text(self) -> str:
        return self._tail.decode(errors="replace")

    def last_lines(self) -> str:
        # Of a progress bar, which redraws its line after a carriage return, only the last stays.
        lines = (line.rstrip().rpartition("\r")[2] for line in self.text().split("\n"))
        return "\n".join([line for line in lines if line][-_TAIL_LINES:])


def _follow(
    process: subprocess.Popen[bytes],
    output: _Output,
    order: WorkOrder,
    spec: TrialSpec,
    channel: Channel,
) -> Fields:
    reports, sent = Reports(order), Fields()
    deadline = time.monotonic() + spec.timeout - _AHEAD_SECONDS
    while True:
        code, has_more = process.poll(), output.wait()
        fields = reports.read()
        if "status" in fields:
            return fields
        if fields != sent:  # so that the record has them if this worker is killed
            channel.send(**for_record(sent := fields))
        if not (order.number or fields.get("phase")) and (command := _python_without_us()):
            message = (
                f"`{command}` ignores or replaces PYTHONPATH, so stepsweep cannot get into it."
            )
            return {"status": "error", "message": message, "bad_input": True}
        if time.monotonic() > deadline:
            phase = fields.get("phase", _BEFORE_STEPS)
            message = f"Not done after {spec.timeout:g} s, in {phase}; raise `timeout`."
            return fields | {"status": "timeout", "message": message}
        if code is not None and not has_more:
            return fields | _ending(code, fields, output)


def _ending(code: int, fields: Fields, output: _Output) -> Fields:
    phase = fields.get("phase", _BEFORE_STEPS)
    if code == 0 and (fields.get("blocks") or fields.get("has_result")):
        return {"status": "ok"}
    if code == -signal.SIGKILL:
        message = f"Killed in {phase} by SIGKILL, which is how the kernel ends a process "
        return {"status": "oom", "message": message + "when memory runs out."}
    if code and (known := describe_output(output.text(), phase)):
        return known
    if code == 0:
        message = script_process.without_steps(fields)
    elif "EOFError" in output.last_lines():
        message = "The script waits for input, and a trial has none; pass it as an argument."
    else:
        last = output.last_lines().rpartition("\n")[2]
        message = f"The script {script_process.how_it_ended(code)}: {last}".removesuffix(": ")
    return {"status": "error", "message": message, "bad_input": True}


def _python_without_us() -> str | None:
    """The command of a Python that would run unguarded, because it skips our sitecustomize."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            words, variables = child.cmdline(), child.environ()
            files = [word for word in words[1:] if word.endswith(".py")]
            runs_a_file = files and _COMPILE_WORKER not in files[0]
            skips_our_path = isolating_flag(words) or SITE not in variables.get("PYTHONPATH", "")
            if variables and runs_a_file and is_python(words[0]) and skips_our_path:
                return " ".join(words)
    return None


def _end_descendants() -> None:
    descendants = psutil.Process().children(recursive=True)
    for each in descendants:
        with contextlib.suppress(psutil.Error):
            each.kill()
    psutil.wait_procs(descendants, timeout=_EXIT_SECONDS)
