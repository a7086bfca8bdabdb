"""The coordinator's side of the fork server: start workers, and hear from them."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sweep
from sweep.base.errors import RunError
from sweep.base.files import writing
from sweep.trial.order import WorkOrder

_LOG_BYTES = 2**19  # a log keeps this much of the output's start, and as much of its end
_READ_BYTES = 2**16  # one read empties a full pipe of Linux's default size
_LAST_READS = 64  # bounds the reading after a worker's end, since its children may write for ever
_SERVER_POLL_SECONDS = 1.0  # one wait for the server's answer; any news cuts it short
_SERVER_EXIT_SECONDS = 5  # a server that takes longer to shut down is killed
_QUOTED_ERROR_BYTES = 2000  # an error message quotes this much of the end of the server's output
# The server runs this under `python -P`, which keeps the user's folder off the path while torch
# is imported. That folder may hold a file such as `random.py`, which would hide the real module.
_BOOT = (
    "import runpy, sys; sys.path += [sys.argv.pop(1)]; "
    "runpy.run_module('sweep.launch.fork_server', run_name='__main__')"
)


class _Log:
    """A worker's output. Of a long one, the file keeps only the start and the end."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._written, self._dropped = path, 0, 0
        self.tail = b""
        self._append(b"", "wb")

    def _append(self, data: bytes, mode: str = "ab") -> None:
        if self._path is not None:
            with writing(self._path), self._path.open(mode) as file:
                file.write(data)

    def write(self, data: bytes) -> None:
        if head := data[: max(0, _LOG_BYTES - self._written)]:
            self._append(head)
        self._written += len(data)
        self.tail = (self.tail + data)[-_LOG_BYTES:]

    def close(self) -> None:
        if (unwritten := self._written - _LOG_BYTES) > 0:
            dropped = unwritten - _LOG_BYTES
            note = f"\n[{dropped:,} bytes left out]\n".encode() if dropped > 0 else b""
            self._append(note + self.tail[-unwritten:])
        self._path = None


class Worker:
    """The coordinator's handle on one worker process."""

    def __init__(self, pid: int, orders: int, events: int, output: int) -> None:
        self.pid, self.log = pid, _Log(None)
        self.fields: dict[str, Any] = {}  # what it has reported of its latest order
        self.exit_code: int | None = None
        self.pipes = {events: self._hear, output: lambda data: self.log.write(data)}
        self._orders, self._partial = open(orders, "w", encoding="utf-8"), b""  # noqa: SIM115

    def give(self, order: WorkOrder, log_path: Path | None) -> None:
        self.log = _Log(log_path)
        if self.exit_code is None:
            self.fields = {}
        with contextlib.suppress(OSError, ValueError):  # it has died, which is noticed soon
            print(json.dumps(vars(order)), file=self._orders, flush=True)

    def dismiss(self) -> None:
        """It gets no more orders, and so ends."""
        with contextlib.suppress(OSError):
            self._orders.close()

    def close_log(self) -> None:
        """Read what is left in its pipes. This does not wait, as children may hold them open."""
        for pipe in list(self.pipes):
            for _ in range(_LAST_READS):
                if not self.read(pipe):
                    break
        self.log.close()

    def _hear(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            self.fields |= json.loads(line)

    def read(self, pipe: int) -> bool:
        """Take what is waiting in one of the worker's pipes, and say whether there was any."""
        try:
            data = os.read(pipe, _READ_BYTES)
        except BlockingIOError:
            return False
        if data:
            self.pipes[pipe](data)
        else:
            del self.pipes[pipe]
            os.close(pipe)
        return bool(data)

    def finish(self, exit_code: int) -> None:
        self.exit_code = exit_code
        self.dismiss()
        self.close_log()
        while self.pipes:
            os.close(self.pipes.popitem()[0])

    def kill(self) -> None:
        if self.exit_code is None:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)

    def ask_to_stop(self) -> None:
        if self.exit_code is None:
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGTERM)


class ForkServer:
    def __init__(self, preload: Sequence[str]) -> None:
        self._preload = preload
        self._workers: dict[int, Worker] = {}
        self._boot()

    def _boot(self) -> None:
        self._connection, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._buffer, self._ready, self._lost = b"", False, False
        self._started: int | None = None
        self._early_exits: dict[int, int] = {}
        home = str(Path(sweep.__file__).parents[1])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pu", "-c", _BOOT, home, str(theirs.fileno()), *self._preload],
                stdin=subprocess.DEVNULL,
                stdout=self._errors,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the coordinator alone
            )

    def start(self, order: WorkOrder, log_path: Path | None) -> Worker:
        if self._lost:
            self.close()
            self._boot()
        while not self._ready:
            self._await_server()
        (their_orders, orders), (events, their_events) = os.pipe(), os.pipe()
        output, their_output = os.pipe()
        theirs = [their_orders, their_events, their_output]
        # Descriptors cannot be sent without data. The server ignores the byte's value.
        socket.send_fds(self._connection, [b"j"], theirs)
        for each in theirs:
            os.close(each)
        for each in (events, output):
            os.set_blocking(each, False)
        self._started = None
        while self._started is None:
            self._await_server()
        worker = Worker(self._started, orders, events, output)
        self._workers[worker.pid] = worker
        worker.give(order, log_path)
        if worker.pid in self._early_exits:
            self._workers.pop(worker.pid).finish(self._early_exits.pop(worker.pid))
        return worker

    def _await_server(self) -> None:
        self.poll(_SERVER_POLL_SECONDS)
        if self._lost:
            self._errors.seek(0)
            output = self._errors.read()[-_QUOTED_ERROR_BYTES:].decode(errors="replace")
            raise RunError(f"Workers cannot start, because an import failed:\n{output}")

    def poll(self, seconds: float) -> None:
        """Wait up to `seconds` for news, and pass it on to the workers' handles."""
        owners = {pipe: worker for worker in self._workers.values() for pipe in worker.pipes}
        poller = select.poll()
        for pipe in owners:
            poller.register(pipe, select.POLLIN)
        if not self._lost:
            poller.register(self._connection.fileno(), select.POLLIN)
        ready = [descriptor for descriptor, _ in poller.poll(seconds * 1000)]
        for pipe in owners.keys() & ready:
            owners[pipe].read(pipe)
        if self._connection.fileno() in ready:
            self._hear_server()

    def _hear_server(self) -> None:
        try:
            data = self._connection.recv(_READ_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            self._lost = True
            while self._workers:
                worker = self._workers.popitem()[1]
                worker.kill()
                worker.fields |= {"status": "error", "message": "The workers' parent was killed."}
                worker.finish(1)
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        for message in map(json.loads, lines):
            self._ready = True
            self._started = message.get("started", self._started)
            if message.get("ended") in self._workers:
                self._workers.pop(message["ended"]).finish(message["code"])
            elif "ended" in message:
                self._early_exits[message["ended"]] = message["code"]

    def close(self) -> None:
        """End the server and every process below it."""
        self._connection.close()
        self._process.send_signal(signal.SIGUSR1 if self._ready else signal.SIGKILL)
        try:
            self._process.wait(_SERVER_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        while self._workers:
            worker = self._workers.popitem()[1]
            worker.kill()
            with contextlib.suppress(RunError):
                worker.finish(-signal.SIGKILL)
        self._errors.close()
