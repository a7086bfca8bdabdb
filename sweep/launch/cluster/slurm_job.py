"""What runs inside a Slurm job, in each of its tasks."""

import contextlib
import dataclasses
import json
import signal
from collections.abc import Iterator
from pathlib import Path

from sweep.base.errors import BadInput, RunError
from sweep.base.files import write_atomically
from sweep.job.choose import job_of
from sweep.launch.cluster.torchrun import TorchrunLauncher, follow, membership
from sweep.launch.foreground import ForegroundLauncher
from sweep.launch.launcher import Launch, modules_to_preload
from sweep.launch.local import LocalLauncher
from sweep.launch.progress import Progress
from sweep.launch.supervisor import Fields

# A job that is told to stop saves its fields under this suffix. They are not its result, since
# Slurm may yet requeue the job.
STOPPED = ".stopped"


@contextlib.contextmanager
def reporting(result: Path) -> Iterator[Fields]:
    """Give a dict to fill in, which rank 0 then saves for the process that submitted the job."""
    signalled = False

    def interrupt(*_: object) -> None:
        nonlocal signalled
        if not signalled:  # Slurm may signal again, which must not cut a checkpoint short
            signalled = True
            raise KeyboardInterrupt

    # submitit would ignore SIGTERM, and on SIGUSR2 give up without saving anything.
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


def run_launch(result: Path, launch: Launch) -> None:
    member = membership()
    progress = Progress()
    preload = modules_to_preload([launch.spec])
    address_file = result.with_suffix(".team")
    with reporting(result) as fields:
        if member and member.rank:
            follow(member, address_file, preload, progress)
            return
        if launch.order.kind == "train" and job_of(launch.spec).is_command:
            *_, (_, outcome) = ForegroundLauncher().run([launch])  # it hears Slurm's signals
            fields |= outcome
            return
        if member:
            launcher: LocalLauncher = TorchrunLauncher(preload, progress, member, address_file)
        else:
            launcher = LocalLauncher(preload, progress)
        with contextlib.closing(launcher):
            launcher.prepare([launch.spec], [])
            ahead = dataclasses.replace(
                launch, order=dataclasses.replace(launch.order, kind="compile")
            )
            compiles = launch.spec.compile.enabled and job_of(launch.spec).has_our_loop
            to_compile = [ahead] if compiles else []
            compiled = dict(launcher.compile_ahead(to_compile))
            fields["compile_seconds"] = compiled.get(ahead, {}).get("compile_seconds")
            for _, outcome in launcher.run([launch]):
                fields |= outcome
