"""Send attempts, or whole studies, to Slurm through submitit."""

import contextlib
import hashlib
import json
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweep.base.errors import BadInput, RunError, Unsupported, optional_import
from sweep.base.files import write_atomically
from sweep.catalog.spec import TrialSpec
from sweep.job.choose import job_of
from sweep.launch.cluster.slurm_job import STOPPED, run_launch
from sweep.launch.launcher import Finished, Launch, Listener, modules_to_preload
from sweep.launch.local import LocalLauncher
from sweep.launch.supervisor import Fields

_POLL_SECONDS = 0.25  # between looks for the jobs' result files
_QUEUE_SECONDS = 3.0  # between questions to Slurm's controller
_CANCEL_SECONDS = 90.0  # the longest wait for cancelled jobs to save their work
_SQUEUE_TIMEOUT_SECONDS = 60  # after this, the state of the queue counts as unknown
# A job without a result counts as ended once the queue has not listed it this often in a row.
# Once is not enough, because a shared file system may show the result late.
_MISSES_TO_END = 2
_LOG_TAIL_CHARACTERS = 4000  # this much of each log's end is searched for why a job died
_HASH_CHARACTERS = 12  # this much of the hash of a job's work goes into its files' names
_SHOWN_JOBS = 10  # the progress display lists no more jobs than this
# submitit takes these parameters as they are. Any other needs the prefix `slurm_` or `local_`.
_SHARED_KEYS = {
    "timeout_min",
    "cpus_per_task",
    "gpus_per_node",
    "tasks_per_node",
    "mem_gb",
    "nodes",
    "name",
    "stderr_to_stdout",
}
# These keys of Hydra's launcher config are not passed on to submitit.
_WITHHELD_KEYS = ("_target_", "submitit_folder", "array_parallelism", "max_num_timeout")


@dataclass
class Submitted:
    job_id: str
    result: Path  # the job writes it when it is done
    handle: Any = None  # submitit's; None for a job that an earlier run submitted
    missed: int = 0  # how often in a row the queue did not list it


class Cluster:
    """Submits, watches and cancels the jobs of one run folder.

    `node` is Hydra's `hydra.launcher` config. `versions` identifies the contents of the user's
    files, so that a job which was given older ones is not adopted.
    """

    def __init__(self, node: dict[str, Any], folder: Path, versions: dict[str, str]) -> None:
        self._versions = versions
        self._is_slurm = node["_target_"].endswith("SlurmLauncher")
        self._home = folder.resolve() / "cluster"
        self._asked = 0.0
        self._states: dict[str, str] = {}
        self.parallelism = int(node.get("array_parallelism", 1))
        self._node = {
            key: value
            for key, value in node.items()
            if key not in _WITHHELD_KEYS
            and value not in (None, {})
            and not str(value).startswith("${")
        }
        if not str(node.get("submitit_folder", "${")).startswith("${") or node.get(
            "max_num_timeout"
        ):
            raise BadInput(
                "hydra.launcher.submitit_folder and max_num_timeout have no effect: Slurm's files "
                "go into the run folder, and the same command with the same `out` resumes."
            )

    def _parameters(self, kind: str) -> dict[str, Any]:
        node = {"name": "stepsweep", **self._node}
        if self._is_slurm:
            # Slurm may signal every process of a job, and submitit's SIGUSR2 would kill the
            # workers, so ask for SIGTERM. The default warning time would use up the whole of a
            # short job, so it is cut to a quarter of the time limit.
            limit_seconds = node["timeout_min"] * 60
            delay = min(node["signal_delay_s"], limit_seconds // 4)
            given = node.get("additional_parameters", {})
            node["additional_parameters"] = {"signal": f"TERM@{delay}", **given}
            if "cpus_per_task" in node:  # since Slurm 22.05, srun may not inherit it from sbatch
                node["srun_args"] = [f"--cpus-per-task={node['cpus_per_task']}"]
        parameters = {}
        for key, value in node.items():
            name = key if key in _SHARED_KEYS else f"{kind}_{key}"
            parameters[name] = value
        return parameters

    def submit(self, name: str, function: Callable[..., None], *arguments: Any) -> Submitted:
        """Submit a job that calls `function(result, *arguments)` in each of its tasks.

        A job that a killed run left behind is adopted, if it was given the very same work.
        """
        described = repr((arguments, self._versions))
        work = hashlib.sha256(described.encode()).hexdigest()[:_HASH_CHARACTERS]
        result = self._home / f"{name}-{work}.result"
        ticket = result.with_suffix(".job")
        if ticket.exists():
            job_id = ticket.read_text()
            if result.exists() or (self._is_slurm and self._may_be_queued(job_id)):
                return Submitted(job_id, result)
        _forget(result)  # a job may have written after it was cancelled
        try:
            submitit = optional_import("submitit", "slurm")
            kind = "slurm" if self._is_slurm else "local"
            executor = submitit.AutoExecutor(folder=self._home / "%j", cluster=kind)
            executor.update_parameters(**self._parameters(kind))
            handle = executor.submit(function, result, *arguments)
        except (Unsupported, RuntimeError, ValueError, OSError) as error:
            raise RunError(f"Cannot submit the job: {' '.join(str(error).split())}") from None
        write_atomically(ticket, str(handle.job_id))
        return Submitted(str(handle.job_id), result, handle)

    def cancel_superseded(self, name: str, current: Submitted) -> None:
        """End jobs left behind with other settings, which would write to the same files."""
        tickets = set(self._home.glob(f"{name}-*.job")) - {current.result.with_suffix(".job")}
        self.cancel(Submitted(path.read_text(), path.with_suffix(".result")) for path in tickets)

    def _may_be_queued(self, job_id: str) -> bool:
        queue = self._queue()
        return queue is None or job_id in queue

    def _queue(self) -> dict[str, str] | None:
        """The state of each of the user's jobs, by its id, or None if Slurm does not answer.

        This asks squeue. submitit's own view needs accounting, and waits for ever without it.
        """
        command = ["squeue", "--me", "--all", "--noheader", "--format=%i %T"]
        try:
            listing = subprocess.run(
                command, capture_output=True, text=True, timeout=_SQUEUE_TIMEOUT_SECONDS, check=True
            )
        except (subprocess.SubprocessError, OSError):
            return None  # a busy controller is not a dead job
        return dict(line.split()[:2] for line in listing.stdout.splitlines())

    def state(self, job: Submitted) -> str:
        return self._states.get(job.job_id, "submitted").lower()

    def poll(self, jobs: Sequence[Submitted]) -> Iterator[tuple[Submitted, Fields]]:
        """The jobs that have ended, with what they wrote or why they did not."""
        time.sleep(_POLL_SECONDS)
        if time.monotonic() > self._asked + _QUEUE_SECONDS:
            self._asked = time.monotonic()
            if self._is_slurm:
                states = self._queue()
            else:
                states = {job.job_id: "running" for job in jobs if self._runs_here(job)}
            if states is not None:
                self._states = states
                for job in jobs:
                    job.missed = 0 if job.job_id in states else job.missed + 1
        for job in jobs:
            if job.result.exists():
                fields = json.loads(job.result.read_text())
                if fields["status"] == "error":  # other tasks may still wait to join rank 0
                    self._stop(job)
            elif job.missed >= _MISSES_TO_END:
                fields = _last_words(job) | self._post_mortem(job)
            else:
                continue
            yield job, fields
            _forget(job.result)
            self._remove_arguments(job)

    def _remove_arguments(self, job: Submitted) -> None:
        """They may hold secrets."""
        for path in (self._home / job.job_id).glob("*.pkl"):
            path.unlink(missing_ok=True)

    def _post_mortem(self, job: Submitted) -> Fields:
        """Tell from its logs why a job ended without a result."""
        folder = self._home / job.job_id
        logs = sorted(folder.glob("*_log.*"))
        text = "".join(path.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:] for path in logs)
        name = f"Job {job.job_id}"
        if "oom-kill" in text or "oom_kill" in text:
            advice = "raise hydra.launcher.mem_gb, with another `out`"
            return {"status": "oom", "message": f"{name} ran out of host memory; {advice}."}
        # A job that ran out of time is `interrupted`. The status `timeout` is final, and would
        # keep the same `out` from trying again under a longer limit.
        advice = "raise hydra.launcher.timeout_min"
        if "TIME LIMIT" in text:
            message = f"{name} reached its time limit; {advice}."
        elif re.search(r"JOB \d+ ON \S+ CANCELLED", text) or not logs:
            message = f"{name} was cancelled or preempted."
        elif "CANCELLED" in text or job.result.with_suffix(STOPPED).exists():
            # The warning before the time limit cancels the step, and gives no reason.
            message = f"{name} was told to stop. If it was near its time limit, {advice}."
        elif "Traceback" in text or "error:" in text:
            message = f"{name} failed; its logs are in {folder}."
            return {"status": "error", "message": message, "traceback": text}
        else:
            message = f"{name} ended without a result; its logs are in {folder}."
        return {"status": "interrupted", "message": message}

    def _stop(self, job: Submitted) -> None:
        if self._is_slurm:
            subprocess.run(["scancel", job.job_id], capture_output=True, check=False)
        elif job.handle is not None:
            job.handle.cancel(check=False)

    def cancel(self, jobs: Iterable[Submitted]) -> None:
        """Cancel jobs and wait for them to end, so that the same command can follow at once."""
        ending = list(jobs)
        for job in ending:
            job.result.with_suffix(".job").unlink(missing_ok=True)
            self._stop(job)
            self._remove_arguments(job)
        deadline, pause = time.monotonic() + _CANCEL_SECONDS, _POLL_SECONDS
        with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C ends the wait
            while ending and time.monotonic() < deadline:
                time.sleep(pause)
                pause = min(2 * pause, _QUEUE_SECONDS)
                if self._is_slurm:
                    queue = self._queue() or {}
                    ending = [job for job in ending if job.job_id in queue]
                else:
                    ending = [job for job in ending if self._runs_here(job)]

    def _runs_here(self, job: Submitted) -> bool:
        return not self._is_slurm and job.handle is not None and not job.handle.done()


def _last_words(job: Submitted) -> Fields:
    """The fields that a job saved when it was told to stop, if it saved any."""
    path = job.result.with_suffix(STOPPED)
    return json.loads(path.read_text()) if path.exists() else {}


def _forget(result: Path) -> None:
    for suffix in (".job", ".result", STOPPED):
        result.with_suffix(suffix).unlink(missing_ok=True)


class ClusterLauncher:
    """Runs each attempt as a Slurm job of its own."""

    def __init__(self, cluster: Cluster, listener: Listener) -> None:
        self._cluster, self._listener = cluster, listener
        self.slots, self.waited_seconds, self.shares_processes = cluster.parallelism, 0.0, False

    def prepare(self, specs: Sequence[TrialSpec], configs: Sequence[Any]) -> dict[str, Any]:
        if job_of(specs[0]).is_command:
            return {"cards": ["those of the cluster"]}
        with contextlib.closing(LocalLauncher(modules_to_preload(specs), self._listener)) as here:
            version = here.probe()["torch"]
            here.check(specs, configs)
        return {"cards": ["those of the cluster"], "torch": version}

    def run(self, launches: Iterable[Launch]) -> Iterator[Finished]:
        running: dict[str, tuple[Launch, Submitted]] = {}
        waiting = iter(launches)
        try:
            while True:
                while len(running) < self.slots and (launch := next(waiting, None)):
                    assert launch.log is not None
                    job = self._cluster.submit(launch.log.stem, run_launch, launch)
                    running[job.job_id] = launch, job
                    self._cluster.cancel_superseded(launch.log.stem, job)
                if not running:
                    return
                for job, fields in self._cluster.poll([job for _, job in running.values()]):
                    yield running.pop(job.job_id)[0], fields
                for launch, job in list(running.values())[:_SHOWN_JOBS]:
                    state = f"job {job.job_id} is {self._cluster.state(job)}"
                    self._listener.running(launch.label, state)
        except KeyboardInterrupt:
            self._listener.note("Cancelling the jobs; Ctrl-C again stops waiting for them.")
            self._cluster.cancel(job for _, job in running.values())
            while running:
                launch, job = running.popitem()[1]
                yield (
                    launch,
                    _last_words(job) | {"status": "interrupted", "message": "Interrupted."},
                )
            raise
        finally:
            self._cluster.cancel(job for _, job in running.values())

    def compile_ahead(self, launches: Sequence[Launch]) -> Iterator[Finished]:
        return iter(())  # each job compiles on its own node

    def longest_example(self, config: dict[str, Any]) -> int:
        raise RunError("A study runs inside one job, and does not submit trials.")

    def close(self) -> None:
        pass
