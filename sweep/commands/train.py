"""Start or resume a real training run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import yaml

from sweep.base.errors import BadInput
from sweep.base.files import write_atomically
from sweep.base.secrets import masked
from sweep.base.tree import differences
from sweep.config.request import Request, Trial
from sweep.job.choose import job_of
from sweep.launch.progress import Progress
from sweep.records.defaults import filled
from sweep.records.folder import record_paths
from sweep.records.record import Record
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
    promise = _promise(request, trial)
    weights, doubt = trial.spec.model.about_weights()

    def with_promise(record: Record) -> Record:
        note = record.training and dataclasses.replace(record.training, promise=promise)
        warnings = record.warnings | {"random_base": doubt} if doubt else record.warnings
        return dataclasses.replace(record, training=note, warnings=warnings)

    folder = folder_for(trial.spec.out, "train")
    with open_run(request, "train", [trial], folder, progress) as run:
        guards = _check_answer(request, folder, progress)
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


def _check_answer(request: Request, folder: Path, progress: Progress) -> dict[str, Any]:
    """Settings that no study chose are the user's own, and are applied as they are."""
    checked, example, path = request.checked, None, Path(request.config_file or "")
    if path.name == "best.yaml" and record_paths(path.parent):
        from sweep.analysis.load import load_runs  # deferred: pandas is slow to import
        from sweep.analysis.table import checked_in

        (study,) = load_runs([path.parent])
        checked, example = checked or checked_in(study), study.best and study.best.record
    return check_answer(request, checked, example, folder, progress) if checked else {}


def _promise(request: Request, trial: Trial) -> dict[str, Any]:
    """The figures beside a study's best.yaml, and the settings in which this run departs."""
    path = Path(request.config_file or "").with_suffix(".json") if request.config_file else None
    if path is None or not path.is_file():
        return {}
    try:
        best = json.loads(path.read_text(encoding="utf-8"))
        promised = measured_settings(filled(best["config"]))
        figures = ("samples_per_second", "tokens_per_second", "peak_memory_gib", "device_name")
        promise = {name: best[name] for name in figures}
    except (ValueError, KeyError, TypeError):  # some other file of that name
        return {}
    changed = differences(promised, measured_settings(trial.config))
    return promise | {"changed": [k for k in changed if not k.startswith(("train.", "measure."))]}
