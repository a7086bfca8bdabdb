"""Send trials, or whole studies, to Slurm through submitit."""

import contextlib
import hashlib
import json
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweep.errors import BadInput, RunError, Unsupported, optional_import
from sweep.launch.group import Fields
from sweep.launch.local import LocalLauncher
from sweep.launch.tasks import Finished, Listener, Task, modules_to_preload
from sweep.spec import TrialSpec
from sweep.store import write_atomically

_POLL_SECONDS = 0.25
_QUEUE_SECONDS = 3.0  # between questions to Slurm's controller
_SHARED_KEYS = {"timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node", "mem_gb"}
_SHARED_KEYS |= {"nodes", "name", "stderr_to_stdout"}


@dataclass
class Submitted:
    job_id: str
    result: Path  # the job writes it when it is done
    handle: Any = None  # submitit's; None for a job that an earlier run submitted
    missed: int = 0  # how often in a row the queue did not list it


class Cluster:
    """`node` is Hydra's `hydra.launcher` config."""

    def __init__(self, node: dict[str, Any], folder: Path, versions: dict[str, str]) -> None:
        self._versions = versions  # of the user's files
        self._is_slurm = node["_target_"].endswith("SlurmLauncher")
        self._home = folder.resolve() / "cluster"
        self._asked = 0.0
        self._states: dict[str, str] = {}
        self.parallelism = int(node.get("array_parallelism", 1))
        self._node = {
            key: value
            for key, value in node.items()
            if key not in ("_target_", "submitit_folder", "array_parallelism", "max_num_timeout")
            and value not in (None, {})
            and not str(value).startswith("${")
        }
        if not str(node["submitit_folder"]).startswith("${") or node.get("max_num_timeout"):
            raise BadInput(
                "hydra.launcher.submitit_folder and max_num_timeout have no effect: Slurm's files "
                "go into the run folder, and the same command with the same `out` resumes."
            )

    @property
    def tasks(self) -> int:
        return int(self._node["nodes"] * self._node["tasks_per_node"])

    def submit(self, name: str, function: Callable[..., None], *arguments: Any) -> Submitted:
        """`function(result, *arguments)` runs in each task.

        A job that a killed run left behind is adopted, if it was given the very same work.
        """
        work = hashlib.sha256(repr((arguments, self._versions)).encode()).hexdigest()[:12]
        result = self._home / f"{name}-{work}.result"
        ticket = result.with_suffix(".job")
        if ticket.exists():
            job_id = ticket.read_text()
            if result.exists() or (self._is_slurm and job_id in (self._queue() or {})):
                return Submitted(job_id, result)
        try:
            submitit = optional_import("submitit", "slurm")
            kind = "slurm" if self._is_slurm else "local"
            executor = submitit.AutoExecutor(folder=self._home / "%j", cluster=kind)
            executor.update_parameters(
                **{"name": "stepsweep"}
                | {k if k in _SHARED_KEYS else f"{kind}_{k}": v for k, v in self._node.items()}
            )
            handle = executor.submit(function, result, *arguments)
        except (Unsupported, RuntimeError, ValueError, OSError) as error:
            raise RunError(f"Cannot submit the job: {' '.join(str(error).split())}") from None
        write_atomically(ticket, str(handle.job_id))
        return Submitted(str(handle.job_id), result, handle)

    def _queue(self) -> dict[str, str] | None:
        """Not submitit's own view: that needs accounting, and waits for ever without it."""
        command = ["squeue", "--me", "--noheader", "--format=%i %T"]
        try:
            listing = subprocess.run(
                command, capture_output=True, text=True, timeout=60, check=True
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
            local = {job.job_id: "running" for job in jobs if not self._is_slurm and _alive(job)}
            if (states := self._queue() if self._is_slurm else local) is not None:
                self._states = states
                for job in jobs:
                    job.missed = 0 if job.job_id in states else job.missed + 1
        for job in jobs:
            if job.result.exists():
                yield job, json.loads(job.result.read_text())
            elif job.missed >= 2:  # a shared file system may show the result late
                yield job, self._post_mortem(job)
            else:
                continue
            for suffix in (".job", ".result"):
                job.result.with_suffix(suffix).unlink(missing_ok=True)

    def _post_mortem(self, job: Submitted) -> Fields:
        logs = sorted((self._home / job.job_id).glob("*_log.*"))
        text = "".join(path.read_text(errors="replace")[-4000:] for path in logs)
        ended = f"Slurm ended job {job.job_id}"
        if "oom-kill" in text or "oom_kill" in text:
            return {"status": "oom", "message": f"{ended} for its host memory; raise mem_gb."}
        if "TIME LIMIT" in text or "timed-out" in text:
            return {"status": "timeout", "message": f"{ended} at its limit; raise timeout_min."}
        if "Traceback" in text and "CANCELLED" not in text:
            return {"status": "error", "message": f"Job {job.job_id} failed.", "traceback": text}
        return {"status": "interrupted", "message": f"{ended}: it was cancelled or preempted."}

    def cancel(self, jobs: Iterable[Submitted]) -> None:
        for job in jobs:
            if self._is_slurm:
                subprocess.run(["scancel", job.job_id], capture_output=True, check=False)
            elif job.handle is not None:
                job.handle.cancel(check=False)
            job.result.with_suffix(".job").unlink(missing_ok=True)


def _alive(job: Submitted) -> bool:
    return job.handle is not None and not job.handle.done(force_check=True)


class ClusterLauncher:
    """One job for each attempt."""

    def __init__(self, cluster: Cluster, listener: Listener) -> None:
        self._cluster, self._listener = cluster, listener
        self.slots = cluster.parallelism

    def prepare(self, specs: Sequence[TrialSpec], configs: Sequence[Any]) -> dict[str, Any]:
        with contextlib.closing(LocalLauncher(modules_to_preload(specs), self._listener)) as here:
            version = here.probe()["torch"]
            here.check(specs, configs)
        return {"cards": ["those of the cluster"], "torch": version}

    def run(self, tasks: Iterable[Task]) -> Iterator[Finished]:
        from sweep.launch.cluster_job import run_task

        running: dict[str, tuple[Task, Submitted]] = {}
        waiting = iter(tasks)
        try:
            while True:
                while len(running) < self.slots and (task := next(waiting, None)):
                    assert task.log is not None
                    job = self._cluster.submit(task.log.stem, run_task, task)
                    running[job.job_id] = task, job
                if not running:
                    return
                for job, fields in self._cluster.poll([job for _, job in running.values()]):
                    yield running.pop(job.job_id)[0], fields
                for task, job in list(running.values())[:10]:
                    state = f"job {job.job_id} is {self._cluster.state(job)}"
                    self._listener.running(task.label, state)
        except KeyboardInterrupt:
            self._cluster.cancel(job for _, job in running.values())
            while running:
                yield running.popitem()[1][0], {"status": "interrupted", "message": "Interrupted."}
            raise
        finally:
            self._cluster.cancel(job for _, job in running.values())

    def compile_ahead(self, tasks: Sequence[Task]) -> Iterator[Finished]:
        return iter(())  # each job does that on its own node

    def longest_example(self, config: dict[str, Any]) -> int:
        raise RunError("A study runs inside one job, and does not submit trials.")

    def close(self) -> None:
        pass
