"""What runs inside a cluster job, in each of its tasks."""

import contextlib
import dataclasses
import json
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from sweep.config.overrides import Setting
from sweep.config.request import Request
from sweep.errors import BadInput, RunError
from sweep.launch.choose import follow_leader
from sweep.launch.cluster import STOPPED
from sweep.launch.group import Fields
from sweep.launch.local import LocalLauncher
from sweep.launch.tasks import Task, modules_to_preload
from sweep.launch.team import TeamLauncher, follow, membership
from sweep.progress import Progress
from sweep.store import write_atomically


@contextlib.contextmanager
def _reporting(result: Path) -> Iterator[Fields]:
    """Rank 0 saves these fields for the submitter."""
    signalled = False

    def interrupt(*_: object) -> None:
        nonlocal signalled
        if not signalled:  # Slurm repeats itself, which must not cut a checkpoint short
            signalled = True
            raise KeyboardInterrupt

    # submitit would ignore the first, and on the second give up without saving anything.
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, interrupt)
    fields: Fields = {}
    member = membership()
    try:
        yield fields
    except (BadInput, RunError) as error:
        fields |= {"status": "error", "message": str(error)}
        fields["bad_input"] = isinstance(error, BadInput)
    except KeyboardInterrupt:
        result = result.with_suffix(STOPPED)
    signalled = True
    if member is None or member.rank == 0:
        write_atomically(result, json.dumps(fields))
    elif fields:
        raise RunError(fields["message"])


def run_task(result: Path, task: Task) -> None:
    member, progress, preload = membership(), Progress(), modules_to_preload([task.spec])
    address_file = result.with_suffix(".team")
    with _reporting(result) as fields:
        if member and member.rank:
            follow(member, address_file, preload, progress)
            return
        if member:
            launcher: LocalLauncher = TeamLauncher(preload, progress, member, address_file)
        else:
            launcher = LocalLauncher(preload, progress)
        with contextlib.closing(launcher):
            launcher.prepare([task.spec], [])
            ahead = dataclasses.replace(task, job=dataclasses.replace(task.job, kind="compile"))
            compiled = dict(launcher.compile_ahead([ahead] * task.spec.compile.enabled))
            fields["compile_seconds"] = compiled.get(ahead, {}).get("compile_seconds")
            for _, outcome in launcher.run([task]):
                fields |= outcome


def run_tune(
    result: Path,
    overrides: list[str],
    config_dirs: Sequence[str],
    config_file: str | None,
    folder: Path,
) -> None:
    from sweep.tuning.studies import run_studies

    with _reporting(result) as fields:
        request = Request(overrides, config_dirs=config_dirs, config_file=config_file)
        request.stay_local = True
        request.axes["out"] = [Setting.of("out", str(folder))]
        if not follow_leader(request, "tune"):
            run_studies(request, Progress())
            fields["status"] = "ok"
