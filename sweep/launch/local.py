"""Run tasks on this machine: one on each device at a time."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sweep.base.errors import BadInput, RunError
from sweep.base.host_memory import host_memory
from sweep.base.sizes import parse_size
from sweep.catalog.spec import TrialSpec
from sweep.launch.devices import Device, claim, usable_devices
from sweep.launch.fork_client import ForkServer
from sweep.launch.launcher import Finished, Launch, Listener
from sweep.launch.locks import holding_devices
from sweep.launch.supervisor import POLL_SECONDS, Fields, Supervisor, for_ranks, merge_ranks
from sweep.worker.order import WorkOrder

_CHECK_SECONDS = 24 * 3600  # scanning a large data file is no trial, and has no limit of its own
Running = dict[Supervisor, tuple[Launch, list[Device]]]


class LocalLauncher:
    def __init__(self, preload: Sequence[str], listener: Listener) -> None:
        self._listener = listener
        self._held = contextlib.ExitStack()
        self.server = ForkServer(preload)
        self._scratch = Path(self._held.enter_context(tempfile.TemporaryDirectory()))
        self._launches_started = 0
        self.machine: dict[str, Any] = {}
        self.slots, self.waited_seconds = 1, 0.0

    def close(self) -> None:
        self.server.close()  # before the devices are let go
        self._held.close()

    def probe(self) -> dict[str, Any]:
        self._listener.running("Starting", "importing torch")
        self.machine = self.machine or self._ask(WorkOrder(kind="probe"), _CHECK_SECONDS)["machine"]
        return self.machine

    def check(self, specs: Sequence[TrialSpec], configs: Sequence[Any]) -> None:
        self._listener.running("Starting", "checking the model and the data")
        own_code = all(spec.model.runs_user_code for spec in specs)
        order = WorkOrder(kind="check", configs=tuple(configs))
        self._ask(order, specs[0].timeout if own_code else _CHECK_SECONDS)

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
        fields = self._ask(WorkOrder(kind="lengths", configs=(config,)), _CHECK_SECONDS)
        if fields["status"] != "ok":
            raise RunError(fields.get("traceback") or fields["message"])
        return int(fields["longest"])

    def hold(self, devices: Iterable[Device]) -> None:
        locks = [device.lock for device in devices]
        self._held.enter_context(holding_devices(locks, self._listener.note))

    def _ask(self, order: WorkOrder, seconds: float) -> Fields:
        supervisor = Supervisor(self.server, [order], None, seconds)
        while not supervisor.is_over():
            self.server.poll(POLL_SECONDS)
        fields = merge_ranks(supervisor.outcomes())
        if fields.get("bad_input"):
            raise BadInput(fields["message"])
        if fields["status"] != "ok" and order.kind == "probe":
            raise RunError(f"Cannot look at this machine's devices: {fields['message']}")
        return fields

    def devices_for(self, spec: TrialSpec) -> list[Device]:
        return usable_devices(spec, self.machine)

    def run(self, launches: Iterable[Launch]) -> Iterator[Finished]:
        return self._drive(launches, self.place)

    def place(self, launch: Launch, running: Running) -> list[Device] | None:
        busy = {device for _, devices in running.values() for device in devices}
        devices = self.devices_for(launch.spec)
        # A CPU trial would slow the host side of any other, and be slowed by it.
        if running and "cpu" in {device.name for device in (*busy, *devices)}:
            return None
        return claim(devices, busy, launch.spec.parallel.world_size)

    def compile_ahead(self, launches: Sequence[Launch]) -> Iterator[Finished]:
        # On a GPU even a lone compile runs apart: tuning kernels takes memory that a warm start
        # does not, and a trial's figures must not depend on what was cached before it.
        if len(launches) > 1 or any(
            self.devices_for(launch.spec)[0].name != "cpu" for launch in launches
        ):
            yield from self._drive(launches, self.place_compile)

    def place_compile(self, launch: Launch, running: Running) -> list[Device] | None:
        """Several at once, as far as the cores and the expected memory allow."""
        if running and sum(self._share(each) for each, _ in [*running.values(), (launch, [])]) > 1:
            return None
        return claim(self.devices_for(launch.spec), set(), launch.spec.parallel.world_size)

    def _share(self, launch: Launch) -> float:
        spec = launch.spec
        if spec.parallel.world_size > 1 or "autotune" in (spec.compile.mode or ""):
            return 1.0  # tuning kernels beside other work would pick the wrong ones
        total = self.devices_for(spec)[0].total_bytes or host_memory()[0]
        cap = (
            parse_size(spec.memory_cap, "memory_cap").bytes_of(total) if spec.memory_cap else total
        )
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
        share = min(launch.memory_bytes or total / 4, cap) / total
        # By blocks, a compile job holds one layer's activations at a time.
        lighter = spec.compile.scope == "blocks" and not spec.compile.wants_cuda_graphs
        return max(share / (2 if lighter else 1), 1 / min(cores, 8))

    def _drive(
        self, launches: Iterable[Launch], place: Callable[[Launch, Running], list[Device] | None]
    ) -> Iterator[Finished]:
        running: Running = {}
        shared: set[Launch] = set()
        waiting = iter(launches)
        upcoming: Launch | None = None
        try:
            while True:
                # Tasks may be made on demand, so ask for one no sooner than it could start.
                full = running and upcoming is None and self._is_full(running)
                while not full and (upcoming := upcoming or next(waiting, None)):
                    if (devices := place(upcoming, running)) is not None:
                        running[self.start(upcoming, devices)] = upcoming, devices
                        shared |= {launch for launch, _ in running.values() if len(running) > 1}
                    elif running:
                        break
                    else:
                        yield upcoming, _too_few_gpus(upcoming)
                    upcoming = None
                    full = self._is_full(running)
                if not running:
                    return
                self.server.poll(POLL_SECONDS)
                for supervisor, (launch, _) in list(running.items()):
                    self._listener.running(launch.label, _phase_of(supervisor))
                    if launch.deadline is not None and time.monotonic() > launch.deadline:
                        supervisor.stop("interrupted", "The time budget ran out.")
                    if supervisor.is_over():
                        del running[supervisor]
                        yield launch, _result(supervisor, launch, launch in shared)
                        shared.discard(launch)
        except KeyboardInterrupt:
            for supervisor, (launch, _) in running.items():
                self._interrupt(supervisor, launch)
            for supervisor, (launch, _) in running.items():
                yield launch, _result(supervisor, launch, launch in shared)
            raise
        finally:
            for supervisor in running:
                supervisor.stop("interrupted", "Interrupted.")

    def _is_full(self, running: Running) -> bool:
        return sum(launch.order.kind != "compile" for launch, _ in running.values()) >= self.slots

    def start(self, launch: Launch, devices: list[Device]) -> Supervisor:
        self._launches_started += 1
        rendezvous = f"file://{self._scratch}/{self._launches_started}"
        orders = for_ranks(launch.order, [device.name for device in devices], rendezvous)
        return Supervisor(self.server, orders, launch.log, launch.seconds)

    def _interrupt(self, supervisor: Supervisor, launch: Launch) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C ends the wait
            if launch.order.kind == "train":
                self._listener.note("Writing a checkpoint; Ctrl-C again stops at once.")
                for worker in supervisor.workers:
                    worker.ask_to_stop()
                self._wait(supervisor, launch.spec.train.grace_seconds)
        supervisor.stop("interrupted", "Interrupted.")
        self._wait(supervisor, 1.0)

    def _wait(self, supervisor: Supervisor, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not supervisor.is_over() and time.monotonic() < deadline:
            self.server.poll(POLL_SECONDS)


def _phase_of(supervisor: Supervisor) -> str:
    return str(supervisor.workers[0].fields.get("progress") or supervisor.phase)


def _result(supervisor: Supervisor, launch: Launch, shared: bool) -> Fields:
    fields = merge_ranks(supervisor.outcomes())
    if launch.order.kind == "compile":
        fields["compile_contended"] = shared
    return fields | {"wall_seconds": time.monotonic() - supervisor.started}


def _too_few_gpus(launch: Launch) -> Fields:
    ranks = launch.spec.parallel.world_size
    return {
        "status": "unsupported",
        "message": f"parallel.world_size={ranks} needs {ranks} devices of one kind.",
    }
