"""The `tune` command: one study, or with -m one for each combination of values."""

import contextlib
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweep.base.errors import BadInput, RunError
from sweep.config.overrides import Setting
from sweep.config.request import Request
from sweep.job.loop_plan import SEARCHED
from sweep.job.plan import Plan
from sweep.job.planning import plan_for
from sweep.launch.choose import cluster_for, follow_leader
from sweep.launch.cluster.slurm import Cluster
from sweep.launch.cluster.slurm_job import reporting
from sweep.launch.progress import Progress
from sweep.records.folder import record_paths, runs_inside
from sweep.runs.coordinator import Interrupted, folder_for, open_run

_REPORT_SECONDS = 3.0  # kept back from a time budget, but never more than a tenth of it


def run_studies(request: Request, progress: Progress) -> Path:
    if request.multirun and request.swept:
        combinations: list[Sequence[Setting]] = list(request.combinations())
        plans = [plan_for(request.narrowed(each), each, []) for each in combinations]
    else:
        request.refuse_lists(list(filter(request.can_search, request.swept)))
        combinations = [request.first]
        plans = [plan_for(request, request.first, request.swept)]
    keys = ("batch_size", *(key for key in SEARCHED if "." not in key))
    held = [key for key in keys if request.only_file_gives(key)]
    if held:
        progress.warn(
            f"{request.config_file or 'Your config'} sets {', '.join(held)}, so the study holds "
            f"{'them' if len(held) > 1 else 'it'} fixed. Give the model's settings alone to search."
        )
    folder = folder_for(plans[0].start.spec.out, "tune")
    folders = [folder]
    if len(plans) > 1:
        folders = [folder / _name(n, each, request.swept) for n, each in enumerate(combinations)]
    try:
        if cluster := cluster_for(request, [plan.start.spec for plan in plans], folder):
            _send(cluster, request, combinations, folders, progress)
        else:
            for plan, place, settings in zip(plans, folders, combinations, strict=True):
                title = None
                if len(plans) > 1:
                    title = " ".join(
                        f"{s.key}={s.label}" for s in settings if s.key in request.swept
                    )
                    progress.note(f"Study of {title}")
                _run_study(request, plan, place, progress, title)
    except Interrupted:
        raise Interrupted(folder) from None
    finally:
        if len(plans) > 1 and runs_inside(folder):
            from sweep.analysis.report import write_overview

            write_overview([folder], folder)
    return folder


def _name(number: int, settings: Sequence[Setting], swept: Sequence[str]) -> str:
    values = "_".join(Path(s.label).name for s in settings if s.key in swept)
    return f"{number}-{re.sub(r'[^A-Za-z0-9._-]+', '-', values)[:60]}"


def _run_study(
    request: Request, plan: Plan, folder: Path, progress: Progress, title: str | None
) -> None:
    budget = plan.start.spec.time_budget
    deadline = time.monotonic() + max(budget - _REPORT_SECONDS, budget * 0.9) if budget else None
    study: dict[str, Any] = {
        "searched": plan.identity(),
        "alternatives": plan.alternatives,
        "later_imports": ("sweep.search.study", "sweep.analysis.report"),
    }
    with open_run(request, "tune", [plan.start], folder, progress, title=title, **study) as run:
        if len(run.machine["cards"]) > 1:
            raise BadInput(
                f"A study cannot rank {' against '.join(run.machine['cards'])}; "
                "choose one kind with devices=[...]."
            )
        if deadline is not None:
            deadline += run.launcher.waited_seconds
        progress.deadline = deadline
        from sweep.search.study import run_study  # deferred: Optuna is slow to import

        run_study(plan, run, deadline)


def _send(
    cluster: Cluster,
    request: Request,
    combinations: Sequence[Sequence[Setting]],
    folders: Sequence[Path],
    progress: Progress,
) -> None:
    """A study is one job, so that all its trials are compared on the same hardware."""
    jobs = {}
    failures: list[str] = []
    stopped = False
    with contextlib.closing(progress):
        try:
            for settings, folder in zip(combinations, folders, strict=True):
                lines = list(map(str, settings)) if len(folders) > 1 else list(request.overrides)
                sources = request.config_dirs, request.config_file, request.script_command
                job = cluster.submit(folder.name, _tune_in_job, lines, *sources, folder)
                jobs[job.job_id] = job, folder
            while jobs:
                for job, fields in cluster.poll([job for job, _ in jobs.values()]):
                    name = str(jobs.pop(job.job_id)[1])
                    progress.forget(name)
                    if fields.get("bad_input"):
                        raise BadInput(fields["message"])
                    if fields["status"] == "interrupted":
                        stopped = True
                        progress.warn(f"{name}: {fields['message']}")
                    elif fields["status"] != "ok":
                        failures.append(f"{name}: {fields['message']}")
                for job, folder in jobs.values():
                    done = len(record_paths(folder))
                    state = f"job {job.job_id} is {cluster.state(job)}, {done} attempts done"
                    progress.running(str(folder), state)
        except KeyboardInterrupt:
            raise Interrupted(folders[0]) from None
        finally:
            cluster.cancel(job for job, _ in jobs.values())
    # A study that left no records would otherwise hide behind the others' success.
    if failures:
        raise RunError(" ".join(failures))
    if stopped:
        raise Interrupted(folders[0])


def _tune_in_job(
    result: Path,
    overrides: list[str],
    config_dirs: Sequence[str],
    config_file: str | None,
    script_command: Sequence[str],
    folder: Path,
) -> None:
    """What each task of a study's Slurm job runs."""
    with reporting(result) as fields:
        request = Request(
            overrides,
            config_dirs=config_dirs,
            config_file=config_file,
            script_command=script_command,
            searches=True,
        )
        request.stay_local = True
        request.axes["out"] = [Setting.of("out", str(folder))]
        if not follow_leader(request, "tune"):
            run_studies(request, Progress())
            fields["status"] = "ok"
