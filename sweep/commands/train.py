"""Start or resume a real training run."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import yaml

from sweep.base.errors import BadInput
from sweep.base.files import write_atomically
from sweep.base.fingerprint import digest
from sweep.base.secrets import masked
from sweep.base.tree import differences, without
from sweep.catalog.script import Checked
from sweep.config.request import Request, Trial
from sweep.config.sources import read_yaml
from sweep.config.stored import filled
from sweep.job.choose import job_of
from sweep.launch.progress import Progress
from sweep.records.folder import record_paths
from sweep.records.record import PROMISED, Record
from sweep.runs.coordinator import Attempt, folder_for, open_run
from sweep.runs.resume import measured_settings
from sweep.search.checking.recheck import check_answer


def run_training(request: Request, progress: Progress) -> Path:
    if request.swept:
        raise BadInput(f"{request.swept[0]} is a list, and `train` runs one configuration.")
    trial = request.trial(request.first, verb="train")
    lengths = [key for key in ("tokens", "epochs") if getattr(trial.spec.train, key)]
    if "train.steps" in request.axes and lengths:
        raise BadInput(f"train.{lengths[0]} stands in place of train.steps; give only one of them.")
    for key in ("repeats", "profile", "time_budget", "timeout"):
        if key in request.axes:
            progress.warn(f"{key} is for trials, and has no effect on `train`.")
    if promise := _promise(request):
        promise["changed"] = _departures(request, trial, promise.pop("version", None))
    if promise.get("changes") and not promise["changed"]:
        progress.note(f"Changes: {promise['changes']}")
    weights, doubt = trial.spec.model.about_weights()

    def with_promise(record: Record) -> Record:
        note = record.training and dataclasses.replace(record.training, promise=promise)
        warnings = record.warnings | {"random_base": doubt} if doubt else record.warnings
        return dataclasses.replace(record, training=note, warnings=warnings)

    folder = folder_for(trial.spec.out, "train")
    with open_run(request, "train", [trial], folder, progress) as run:
        checked = _checked(request)
        guards = check_answer(request, checked, folder, progress) if checked else {}
        earlier = list(run.earlier_records())
        done = max((record.training.steps for record in earlier if record.training), default=0)
        is_finished = False  # a script runs again, and decides for itself whether it resumes
        has_checkpoints = job_of(trial.spec).has_our_loop
        if earlier and has_checkpoints:
            if not lengths and done > trial.spec.train.steps:
                raise BadInput(
                    f"out={folder} has trained {done:,} steps already; raise train.steps."
                )
            is_finished = earlier[-1].ok and earlier[-1].config["train"] == trial.config["train"]
        if not is_finished:
            if has_checkpoints:
                resumes = any(folder.glob("checkpoints/step-*"))
                progress.note(
                    "The weights are those of the last checkpoint." if resumes else weights
                )
            if doubt:
                progress.warn(doubt)
            saved = yaml.safe_dump(masked(trial.config) | {"out": None}, sort_keys=False)
            write_atomically(folder / "config.yaml", saved)
            run.compile_ahead([trial])
            attempt = Attempt(number=0, trial=trial, role="train", amend=with_promise, order=guards)
            list(run.measure([attempt]))
    return folder


def _promise(request: Request) -> dict[str, Any]:
    """Before format 3, it stood only in the best.json beside a config."""
    path = Path(request.config_file or "none").with_suffix(".json")
    if request.composer.promise or not (request.config_file and path.is_file()):
        return dict(request.composer.promise)
    with contextlib.suppress(ValueError, KeyError, TypeError):  # some other file of that name
        best = json.loads(path.read_text(encoding="utf-8"))
        return {name: best[name] for name in PROMISED}
    return {}


def _checked(request: Request) -> Checked | None:
    """Before format 3, only a study's records said what it had checked."""
    path = Path(request.config_file or "")
    is_whole = request.composer.promise and request.checked
    if is_whole or path.name != "best.yaml" or not record_paths(path.parent):
        return request.checked
    from sweep.analysis.answer import checked_in  # deferred: pandas is slow to import
    from sweep.analysis.load import load_runs

    return checked_in(load_runs([path.parent])[0])


def _departures(request: Request, trial: Trial, version: str | None) -> list[str]:
    """What is not as it was when the study made its promise."""
    saved = without(read_yaml(request.config_file or ""), ["promise", "script.checked"])
    changed = differences(measured_settings(filled(saved)), measured_settings(trial.config))
    edited = [f"settings in {request.config_file}"] * (version not in (None, digest(saved)))
    return edited + [key for key in changed if not key.startswith(("train.", "measure."))]
