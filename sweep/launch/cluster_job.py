"""What runs inside a cluster job, in each of its tasks."""

import contextlib
import dataclasses
import json
import signal
from collections.abc import Sequence
from pathlib import Path

from sweep.config.overrides import Setting
from sweep.config.request import Request
from sweep.errors import BadInput
from sweep.launch.choose import follow_leader
from sweep.launch.local import LocalLauncher
from sweep.launch.tasks import Task, modules_to_preload
from sweep.launch.team import TeamLauncher, follow, membership
from sweep.progress import Progress
from sweep.store import write_atomically


def run_task(result: Path, task: Task) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # submitit would ignore it
    member, progress, preload = membership(), Progress(), modules_to_preload([task.spec])
    address_file = result.with_suffix(".team")
    if member and member.rank:
        return follow(member, address_file, preload, progress)
    if member:
        launcher: LocalLauncher = TeamLauncher(preload, progress, member, address_file)
    else:
        launcher = LocalLauncher(preload, progress)
    # Without a result the submitter reads the cause from Slurm, or waits for the requeued job.
    with contextlib.closing(launcher), contextlib.suppress(KeyboardInterrupt):
        try:
            launcher.prepare([task.spec], [])
        except BadInput as error:
            fields = {"status": "error", "message": str(error), "bad_input": True}
        else:
            ahead = dataclasses.replace(task, job=dataclasses.replace(task.job, kind="compile"))
            compiled = dict(launcher.compile_ahead([ahead] * task.spec.compile.enabled))
            fields = {"compile_seconds": compiled.get(ahead, {}).get("compile_seconds")}
            fields |= dict(launcher.run([task]))[task]
        write_atomically(result, json.dumps(fields))
    return None


def run_tune(
    result: Path,
    overrides: list[str],
    config_dirs: Sequence[str],
    config_file: str | None,
    folder: Path,
) -> None:
    from sweep.tuning.studies import run_studies

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    request = Request(overrides, config_dirs=config_dirs, config_file=config_file)
    request.stay_local = True
    request.axes["out"] = [Setting.of("out", str(folder))]
    fields: dict[str, object] = {"status": "ok"}
    with contextlib.suppress(KeyboardInterrupt):  # a requeued job resumes the study
        try:
            if follow_leader(request, "tune"):
                return
            run_studies(request, Progress())
        except BadInput as error:
            fields = {"status": "error", "message": str(error), "bad_input": True}
        write_atomically(result, json.dumps(fields))
