"""Run attempts on this machine: one on each device at a time."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from sweep.base.errors import BadInput, RunError
from sweep.base.files import remove_folder
from sweep.base.host import cpu_name, host_cores, host_memory
from sweep.catalog.spec import TrialSpec
from sweep.job.choose import job_of
from sweep.launch.devices import Device, claim, usable_devices
from sweep.launch.fork_client import ForkServer, Worker
from sweep.launch.launcher import Finished, Launch, Listener
from sweep.launch.locks import holding_devices
from sweep.launch.scratch import scratch_folder
from sweep.launch.supervisor import POLL_SECONDS, Fields, Supervisor, for_ranks, merge_ranks
from sweep.trial.memory.nvml import visible_gpus
from sweep.trial.order import WorkOrder

# The time limit for work that is not an attempt, such as scanning a large data file. A day
# stands for no limit.
_CHECK_SECONDS = 24 * 3600
_KILL_WAIT_SECONDS = 1.0  # how long to wait for killed workers to be reported as ended
_DISMISS_SECONDS = 30.0
_MOST_FAILURES_IN_SHARED = 2  # after this many, each trial gets a new process
# These decide how many launches may compile at once.
_MAX_COMPILES = 8  # never more than this, however many cores there are
_ASSUMED_MEMORY_SHARE = 0.25  # of the device, for a launch that comes without a guess
_OF_THE_MACHINE = ("cpu", "threads", "torch")  # a resumed run must agree in these
Running = dict[Supervisor, tuple[Launch, list[Device]]]


class LocalLauncher:
    def __init__(self, preload: Sequence[str], listener: Listener) -> None:
        self._listener = listener
        self._held = contextlib.ExitStack()
        self.server = ForkServer(preload)
        self._scratch = self._held.enter_context(scratch_folder())
        self._launches_started = 0
        self.machine: dict[str, Any] = {}
        self.slots, self.waited_seconds, self.shares_processes = 1, 0.0, True
        self._kept: tuple[Worker, object] | None = None  # and the key of the launches it can take
        self._failures_in_shared = 0

    def close(self) -> None:
        try:
            self._end_kept()
        finally:
            self.server.close()  # before the devices are let go
            self._held.close()

    def _end_kept(self) -> None:
        """Stop the reusable worker, and give it time to save the script's downloads."""
        if self._kept:
            (worker, _), self._kept = self._kept, None
            worker.dismiss()
            deadline = time.monotonic() + _DISMISS_SECONDS
            while worker.exit_code is None and time.monotonic() < deadline + _KILL_WAIT_SECONDS:
                if time.monotonic() > deadline or not worker.fields.get("goes_on"):
                    worker.kill()
                self.server.poll(POLL_SECONDS)

    def probe(self) -> dict[str, Any]:
        self._listener.running("Starting", "importing torch")
        if not self.machine:
            self.machine = self._ask(WorkOrder(kind="probe"), _CHECK_SECONDS)["machine"]
        return self.machine

    def check(self, specs: Sequence[TrialSpec], configs: Sequence[Any]) -> None:
        self._listener.running("Starting", "checking the model and the data")
        own_code = all(spec.model.runs_user_code for spec in specs)
        order = WorkOrder(kind="check", configs=tuple(configs))
        self._ask(order, specs[0].timeout if own_code else _CHECK_SECONDS)

    def prepare(self, specs: Sequence[TrialSpec], configs: Sequence[Any]) -> dict[str, Any]:
        if job_of(specs[0]).is_command:  # our own torch says nothing about the script's
            machine = {"cpu": cpu_name(), "gpus": visible_gpus()}
            self.machine = self.machine or machine
        else:
            machine = self.probe()
        choices = {(spec.device, spec.parallel.world_size): spec for spec in specs}.values()
        devices = {device for spec in choices for device in self.devices_for(spec)}
        asked = time.monotonic()
        self.hold(devices)
        self.waited_seconds = time.monotonic() - asked
        if configs:
            self.check(specs, configs)
        at_once = [len(self.devices_for(spec)) // spec.parallel.world_size for spec in choices]
        self.slots = max(1, *at_once)
        self.shares_processes, self._failures_in_shared = self.slots == 1, 0
        cards = sorted({device.card for device in devices})
        return {"cards": cards} | {key: machine[key] for key in _OF_THE_MACHINE if key in machine}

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
            if progress := supervisor.workers[0].fields.get("progress"):
                self._listener.running("Starting", progress)
        fields = merge_ranks(supervisor.outcomes())
        if fields.get("bad_input"):
            raise BadInput(fields["message"])
        if fields["status"] != "ok" and order.kind == "probe":
            raise RunError(f"Cannot look at this machine's devices: {fields['message']}")
        return fields

    def devices_for(self, spec: TrialSpec) -> list[Device]:
        return usable_devices(spec, self.machine)

    def run(self, launches: Iterable[Launch]) -> Iterator[Finished]:
        """What fails without a known cause after other launches is tried in a new process."""
        for launch, fields in self._drive(launches, self.place):
            has_failed = (
                fields["status"] in ("error", "diverged") and fields.get("phase") != "compile"
            )
            is_short = "short_script" in fields.get("warnings", ())
            if fields.get("followed") and (has_failed or (is_short and not fields.get("goes_on"))):
                self._failures_in_shared += has_failed
                self.shares_processes = self._failures_in_shared < _MOST_FAILURES_IN_SHARED
                again = self._drive([dataclasses.replace(launch, process="new")], self.place)
                yield from ((launch, fields) for _, fields in again)
            else:
                is_trial = launch.order.kind == "trial"
                if is_trial and launch.process != "own" and fields["status"] == "ok":
                    self.shares_processes &= bool(fields.get("goes_on") or is_short)
                yield launch, fields

    def place(self, launch: Launch, running: Running) -> list[Device] | None:
        """The devices on which a launch can start now, or None if there are none."""
        busy = {device for _, devices in running.values() for device in devices}
        devices = self.devices_for(launch.spec)
        # An attempt on the CPU would slow the host side of any other, and be slowed by it.
        if running and "cpu" in {device.name for device in (*busy, *devices)}:
            return None
        return claim(devices, busy, launch.spec.parallel.world_size)

    def compile_ahead(self, launches: Sequence[Launch]) -> Iterator[Finished]:
        # On a GPU, even a single trial is compiled in a process of its own. Tuning kernels takes
        # memory that a warm start does not, and an attempt's figures must not depend on what was
        # cached before it.
        devices = {launch: self.devices_for(launch.spec) for launch in launches}
        if len(launches) > 1 or any(each[0].name != "cpu" for each in devices.values()):
            for_each_card = {
                dataclasses.replace(launch, card=card): launch
                for launch in launches
                for card in dict.fromkeys(device.card for device in devices[launch])
            }
            for launch, fields in self._drive(for_each_card, self.place_compile):
                yield for_each_card[launch], fields

    def place_compile(self, launch: Launch, running: Running) -> list[Device] | None:
        """Like `place`, but compiles share a device as far as cores and expected memory allow."""
        if running:
            launches = [other for other, _ in running.values()] + [launch]
            if sum(self._share(each) for each in launches) > 1:
                return None
        devices = [each for each in self.devices_for(launch.spec) if each.card == launch.card]
        return claim(devices, set(), launch.spec.parallel.world_size)

    def _share(self, launch: Launch) -> float:
        """The share of the machine that compiling this launch takes. At 1 it runs alone."""
        spec = launch.spec
        if spec.parallel.world_size > 1 or "autotune" in (spec.compile.mode or ""):
            return 1.0  # tuning kernels beside other work would pick the wrong ones
        total = self.devices_for(spec)[0].total_bytes or host_memory()[0]
        cap = spec.cap_bytes(total) or total
        memory_share = min(launch.memory_bytes or total * _ASSUMED_MEMORY_SHARE, cap) / total
        if spec.compile.scope == "blocks" and not spec.compile.wants_cuda_graphs:
            memory_share /= 2  # compiling by blocks holds only one layer's activations at a time
        return max(memory_share, 1 / min(host_cores(), _MAX_COMPILES))

    def _drive(
        self, launches: Iterable[Launch], place: Callable[[Launch, Running], list[Device] | None]
    ) -> Iterator[Finished]:
        """Start each launch as soon as `place` finds it devices, and yield each as it ends."""
        running: Running = {}
        shared: set[Launch] = set()  # those that have run beside another at some time
        waiting = iter(launches)
        upcoming: Launch | None = None
        try:
            while True:
                # Launches may be made on demand, so ask for one no sooner than it could start.
                full = bool(running) and upcoming is None and self._is_full(running)
                while not full:
                    if upcoming is None:
                        upcoming = next(waiting, None)
                    if upcoming is None:
                        break
                    devices = place(upcoming, running)
                    if devices is not None:
                        running[self.start(upcoming, devices)] = upcoming, devices
                        if len(running) > 1:
                            shared.update(launch for launch, _ in running.values())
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
                    self._listener.introduce(supervisor.workers[0].fields.get("about"))
                    self._listener.running(launch.label, _phase_of(supervisor))
                    if launch.deadline is not None and time.monotonic() > launch.deadline:
                        supervisor.stop("interrupted", "Stopped to keep within the time budget.")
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
        attempts = [launch for launch, _ in running.values() if launch.order.kind != "compile"]
        return len(attempts) >= self.slots

    def start(self, launch: Launch, devices: list[Device]) -> Supervisor:
        job = job_of(launch.spec)
        key = job.start_key() if self.shares_processes and launch.process != "own" else None
        waiting = None
        if self._kept and launch.process == "any" and self._kept[1] == key:
            worker = self._kept[0]
            waiting = worker if worker.exit_code is None and worker.fields.get("goes_on") else None
        if not (waiting or launch.order.kind == "compile"):
            self._end_kept()
        order = dataclasses.replace(launch.order, may_go_on=key is not None)
        if job.is_command:  # only one runs at a time
            scratch = self._scratch / "script"
            if not waiting:
                remove_folder(scratch)
            orders = [dataclasses.replace(order, device=devices[0].name, scratch=str(scratch))]
        else:
            orders = self._for_ranks(order, launch, devices)
        supervisor = Supervisor(self.server, orders, launch.log, launch.seconds, waiting)
        if key is not None:
            self._kept = supervisor.workers[0], key
        return supervisor

    def _for_ranks(
        self, order: WorkOrder, launch: Launch, devices: list[Device]
    ) -> list[WorkOrder]:
        self._launches_started += 1
        rendezvous = f"file://{self._scratch}/{self._launches_started}"
        names = [device.name for device in devices]
        if self.machine.get("gpu_problem"):
            order = dataclasses.replace(order, visible_gpus=())
        elif launch.spec.devices is not None and names[0].startswith("cuda"):
            # The compile cache tells GPUs apart by their numbers, so each attempt counts from 0.
            indices = tuple(int(name.partition(":")[2]) for name in names)
            order = dataclasses.replace(order, visible_gpus=indices)
            names = [f"cuda:{rank}" for rank in range(len(names))]
        return for_ranks(order, names, rendezvous)

    def _interrupt(self, supervisor: Supervisor, launch: Launch) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C ends the wait
            if launch.order.kind == "train":
                self._listener.note("Writing a checkpoint; Ctrl-C again stops at once.")
                for worker in supervisor.workers:
                    worker.ask_to_stop()
                self._wait(supervisor, launch.spec.train.grace_seconds)
        supervisor.stop("interrupted", "Interrupted.")
        self._wait(supervisor, _KILL_WAIT_SECONDS)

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
    return fields | {
        "followed": supervisor.followed,
        "wall_seconds": time.monotonic() - supervisor.started,
    }


def _too_few_gpus(launch: Launch) -> Fields:
    ranks = launch.spec.parallel.world_size
    return {
        "status": "unsupported",
        "message": f"parallel.world_size={ranks} needs {ranks} devices of one kind.",
    }
