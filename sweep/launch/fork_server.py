"""The process that workers are forked from.

For the built-in loop it imports torch once, so that a worker is ready at once. It must never run a
tensor operation or touch CUDA, since neither thread pools nor a CUDA context survive a fork.
It also outlives a killed coordinator just long enough to end every worker.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

import psutil

from sweep.base.bytecode import keep_bytecode

# Options of Linux's prctl, from <linux/prctl.h>.
_SET_PDEATHSIG = 1  # have a signal sent to this process when its parent dies
_SET_CHILD_SUBREAPER = 36  # adopt the orphans among this process's descendants
_OOM_SCORE = "1000"  # the highest: when memory runs out, the kernel kills such a process first
_ORDER_DESCRIPTORS = 3  # a worker has a pipe for its orders, one for events and one for output
_WAKEUP_BYTES = 4096  # each signal writes one byte to the wakeup socket, so this takes many at once
_SHUTDOWN_SECONDS = 1  # how long the server keeps killing descendants before it exits anyway
_SHUTDOWN_PAUSE_SECONDS = 0.01  # between two rounds of that


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _preload(modules: list[str]) -> str | None:
    """Import the modules. If one of them initializes CUDA, stop there and return its name."""
    environment = dict(os.environ)
    # Lets libraries ask whether there is a GPU without initializing CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # Importing torchao initializes CUDA, and transformers imports it wherever it is installed.
    sys.modules["torchao"] = None  # type: ignore[assignment]
    gc.disable()  # imports make many objects and next to no garbage
    try:
        importlib.import_module("sweep.launch.worker")
        for name in modules:
            with contextlib.suppress(Exception):  # a worker that needs it reports the failure
                importlib.import_module(name)
            if "torch" in sys.modules and _forks_are_spoilt():
                return name
    finally:
        del sys.modules["torchao"], os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
        os.environ.update(environment)
        gc.enable()
    if "torch._inductor.compile_fx" in modules:
        # These hash the installed code, which takes a second each. Workers inherit the results.
        with contextlib.suppress(Exception):
            sys.modules["torch._inductor.codecache"].torch_key()
            importlib.import_module("triton.runtime.cache").triton_key()
    gc.freeze()  # collections in a worker then leave the shared pages alone
    return None


def _forks_are_spoilt() -> bool:
    """Whether CUDA has been initialized here, so that a forked child could not use it."""
    if (pid := os.fork()) == 0:
        os._exit(sys.modules["torch"].cuda._is_in_bad_fork())
    return os.waitpid(pid, 0)[1] != 0


def _become_worker(order_fd: int, events_fd: int, output_fd: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        _prctl(_SET_PDEATHSIG, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text(_OOM_SCORE)
        os.dup2(output_fd, 1)
        os.dup2(output_fd, 2)
        for descriptor in (order_fd, events_fd):
            os.set_inheritable(descriptor, False)
        faulthandler.enable()
        from sweep.launch.worker import work

        sys.path.insert(0, os.getcwd())  # for the user's own modules, however we were started
        with open(order_fd, encoding="utf-8") as orders, open(events_fd, "w") as events:
            work(orders, events)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os._exit(0)


class _Server:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._workers: set[int] = set()

    def serve(self) -> NoReturn:
        woken, wake = socket.socketpair()
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._say(ready=True)
        while True:
            readable = select.select([self._connection, woken], [], [])[0]
            if woken in readable:
                woken.recv(_WAKEUP_BYTES)
                self._reap()
            if self._connection in readable:
                message, descriptors, _, _ = socket.recv_fds(
                    self._connection, 1, _ORDER_DESCRIPTORS
                )
                if not message:
                    self.shut_down()
                if (pid := os.fork()) == 0:
                    for ours in (self._connection, woken, wake):
                        ours.close()
                    _become_worker(*descriptors)
                # The worker makes the same call, so its group exists whichever of us runs first.
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)
                self._workers.add(pid)
                for descriptor in descriptors:
                    os.close(descriptor)
                self._say(started=pid)

    def _say(self, **message: Any) -> None:
        self._connection.sendall(json.dumps(message).encode() + b"\n")

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                was_worker = pid in self._workers
                self._workers.discard(pid)
                if was_worker:
                    _kill_group(pid)
                if not self._workers:  # what is left has escaped its worker's group
                    _kill_descendants()
                if was_worker:
                    self._say(ended=pid, code=os.waitstatus_to_exitcode(status))

    def shut_down(self, *_: object) -> NoReturn:
        """Kill every worker and all that they started, then exit.

        There is no grace period here. Only a `train` worker has work to save, and its
        coordinator, if still alive, has already given it the time for that.
        """
        for pid in self._workers:
            _kill_group(pid)
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while _kill_descendants() and time.monotonic() < deadline:
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            time.sleep(_SHUTDOWN_PAUSE_SECONDS)
        os._exit(0)


def _kill_group(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _kill_descendants() -> bool:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return bool(descendants)


def main() -> None:
    descriptor, *modules = sys.argv[1:]
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    server = _Server(connection)
    _prctl(_SET_CHILD_SUBREAPER, 1)  # orphans of workers become our children, not init's
    _prctl(_SET_PDEATHSIG, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, server.shut_down)
    # Slurm may signal every process of a job. The coordinator decides what follows.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if select.select([connection], [], [], 0)[0]:  # the coordinator has died already
        return
    keep_bytecode()
    if culprit := _preload(modules):  # start again, and leave that import to each worker
        connection.set_inheritable(True)
        os.execv(sys.executable, [word for word in sys.orig_argv if word != culprit])
    try:
        server.serve()
    except OSError:
        server.shut_down()


if __name__ == "__main__":
    main()
