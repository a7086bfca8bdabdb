"""Run tasks on this machine: one on each device at a time."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sweep.errors import BadInput, RunError
from sweep.host import host_memory
from sweep.jobs import Job
from sweep.launch.devices import Device, claim, usable_devices
from sweep.launch.group import POLL_SECONDS, Fields, Group, for_ranks, merge_ranks
from sweep.launch.locks import holding_devices
from sweep.launch.tasks import Finished, Listener, Task
from sweep.launch.workers import ForkServer
from sweep.sizes import parse_size
from sweep.spec import TrialSpec

_CHECK_SECONDS = 24 * 3600  # scanning a large data file is no trial, and has no limit of its own
Running = dict[Group, tuple[Task, list[Device]]]


class LocalLauncher:
    def __init__(self, preload: Sequence[str], listener: Listener) -> None:
        self._listener = listener
        self._held = contextlib.ExitStack()
        self.server = ForkServer(preload)
        self._scratch = Path(self._held.enter_context(tempfile.TemporaryDirectory()))
        self._groups_started = 0
        self.machine: dict[str, Any] = {}
        self.slots, self.waited_seconds = 1, 0.0

    def close(self) -> None:
        self.server.close()  # before the devices are let go
        self._held.close()

    def probe(self) -> dict[str, Any]:
        self._listener.running("Starting", "importing torch")
        self.machine = self.machine or self._ask(Job(kind="probe"), _CHECK_SECONDS)["machine"]
        return self.machine

    def check(self, specs: Sequence[TrialSpec], configs: Sequence[Any]) -> None:
        self._listener.running("Starting", "checking the model and the data")
        own_code = all(spec.model.kind == "custom" for spec in specs)
        job = Job(kind="check", configs=tuple(configs))
        self._ask(job, specs[0].timeout if own_code else _CHECK_SECONDS)

    def prepare(self, specs: Sequence[TrialSpec], configs: Sequence[Any]) -> dict[str, Any]:
        machine = self.probe()
        choices = {(spec.device, spec.parallel.world_size): spec for spec in specs}.values()
        devices = {device for spec in choices for device in self.devices_for(spec)}
        asked = time.monotonic()
        self.hold(devices)
        self.waited_seconds = time.monotonic() - asked
        if configs:
            self.check(specs, configs)
        self.slots = max(1, *(len(self.devices_for(s)) // s.parallel.world_size for s in choices))
        cards = sorted({device.card for device in devices})
        return {"cards": cards, **{key: machine[key] for key in ("cpu", "threads", "torch")}}

    def longest_example(self, config: dict[str, Any]) -> int:
        fields = self._ask(Job(kind="lengths", configs=(config,)), _CHECK_SECONDS)
        if fields["status"] != "ok":
            raise RunError(fields.get("traceback") or fields["message"])
        return int(fields["longest"])

    def hold(self, devices: Iterable[Device]) -> None:
        locks = [device.lock for device in devices]
        self._held.enter_context(holding_devices(locks, self._listener.note))

    def _ask(self, job: Job, seconds: float) -> Fields:
        group = Group(self.server, [job], None, seconds)
        while not group.is_over():
            self.server.poll(POLL_SECONDS)
        fields = merge_ranks(group.outcomes())
        if fields.get("bad_input"):
            raise BadInput(fields["message"])
        if fields["status"] != "ok" and job.kind == "probe":
            raise RunError(f"Cannot look at this machine's devices: {fields['message']}")
        return fields

    def devices_for(self, spec: TrialSpec) -> list[Device]:
        return usable_devices(spec, self.machine)

    def run(self, tasks: Iterable[Task]) -> Iterator[Finished]:
        return self._drive(tasks, self.place)

    def place(self, task: Task, running: Running) -> list[Device] | None:
        busy = {device for _, devices in running.values() for device in devices}
        devices = self.devices_for(task.spec)
        # A CPU trial would slow the host side of any other, and be slowed by it.
        if running and "cpu" in {device.name for device in (*busy, *devices)}:
            return None
        return claim(devices, busy, task.spec.parallel.world_size)

    def compile_ahead(self, tasks: Sequence[Task]) -> Iterator[Finished]:
        # On a GPU even a lone compile runs apart: tuning kernels takes memory that a warm start
        # does not, and a trial's figures must not depend on what was cached before it.
        if len(tasks) > 1 or any(self.devices_for(task.spec)[0].name != "cpu" for task in tasks):
            yield from self._drive(tasks, self.place_compile)

    def place_compile(self, task: Task, running: Running) -> list[Device] | None:
        """Several at once, as far as the cores and the expected memory allow."""
        if running and sum(self._share(each) for each, _ in [*running.values(), (task, [])]) > 1:
            return None
        return claim(self.devices_for(task.spec), set(), task.spec.parallel.world_size)

    def _share(self, task: Task) -> float:
        spec = task.spec
        if spec.parallel.world_size > 1 or "autotune" in (spec.compile.mode or ""):
            return 1.0  # tuning kernels beside other work would pick the wrong ones
        total = self.devices_for(spec)[0].total_bytes or host_memory()[0]
        cap = (
            parse_size(spec.memory_cap, "memory_cap").bytes_of(total) if spec.memory_cap else total
        )
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
        share = min(task.memory_bytes or total / 4, cap) / total
        # By blocks, a compile job holds one layer's activations at a time.
        lighter = spec.compile.scope == "blocks" and not spec.compile.wants_cuda_graphs
        return max(share / (2 if lighter else 1), 1 / min(cores, 8))

    def _drive(
        self, tasks: Iterable[Task], place: Callable[[Task, Running], list[Device] | None]
    ) -> Iterator[Finished]:
        running: Running = {}
        shared: set[Task] = set()
        waiting = iter(tasks)
        upcoming: Task | None = None
        try:
            while True:
                # Tasks may be made on demand, so ask for one no sooner than it could start.
                full = running and upcoming is None and self._is_full(running)
                while not full and (upcoming := upcoming or next(waiting, None)):
                    if (devices := place(upcoming, running)) is not None:
                        running[self.start(upcoming, devices)] = upcoming, devices
                        shared |= {task for task, _ in running.values() if len(running) > 1}
                    elif running:
                        break
                    else:
                        yield upcoming, _too_few_gpus(upcoming)
                    upcoming = None
                    full = self._is_full(running)
                if not running:
                    return
                self.server.poll(POLL_SECONDS)
                for group, (task, _) in list(running.items()):
                    self._listener.running(task.label, _phase_of(group))
                    if task.deadline is not None and time.monotonic() > task.deadline:
                        group.stop("interrupted", "The time budget ran out.")
                    if group.is_over():
                        del running[group]
                        yield task, _result(group, task, task in shared)
                        shared.discard(task)
        except KeyboardInterrupt:
            for group, (task, _) in running.items():
                self._interrupt(group, task)
            for group, (task, _) in running.items():
                yield task, _result(group, task, task in shared)
            raise
        finally:
            for group in running:
                group.stop("interrupted", "Interrupted.")

    def _is_full(self, running: Running) -> bool:
        return sum(task.job.kind != "compile" for task, _ in running.values()) >= self.slots

    def start(self, task: Task, devices: list[Device]) -> Group:
        self._groups_started += 1
        rendezvous = f"file://{self._scratch}/{self._groups_started}"
        jobs = for_ranks(task.job, [device.name for device in devices], rendezvous)
        return Group(self.server, jobs, task.log, task.seconds)

    def _interrupt(self, group: Group, task: Task) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C ends the wait
            if task.job.kind == "train":
                self._listener.note("Writing a checkpoint; Ctrl-C again stops at once.")
                for worker in group.workers:
                    worker.ask_to_stop()
                self._wait(group, task.spec.train.grace_seconds)
        group.stop("interrupted", "Interrupted.")
        self._wait(group, 1.0)

    def _wait(self, group: Group, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not group.is_over() and time.monotonic() < deadline:
            self.server.poll(POLL_SECONDS)


def _phase_of(group: Group) -> str:
    return str(group.workers[0].fields.get("progress") or group.phase)


def _result(group: Group, task: Task, shared: bool) -> Fields:
    fields = merge_ranks(group.outcomes())
    if task.job.kind == "compile":
        fields["compile_contended"] = shared
    return fields | {"wall_seconds": time.monotonic() - group.started}


def _too_few_gpus(task: Task) -> Fields:
    ranks = task.spec.parallel.world_size
    return {
        "status": "unsupported",
        "message": f"parallel.world_size={ranks} needs {ranks} devices of one kind.",
    }
