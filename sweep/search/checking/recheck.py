"""Before a real run, make sure that a study's answer still holds for the script as it is now."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweep.base.errors import BadInput
from sweep.base.fingerprint import first_edit
from sweep.catalog.script import BATCH_KEYS, Checked
from sweep.config.overrides import Setting
from sweep.config.request import Request, Trial
from sweep.job.script_plan import undoing
from sweep.launch.choose import choose_launcher
from sweep.launch.progress import Progress
from sweep.runs.coordinator import Coordinator
from sweep.search.checking.same_maths import Probes, Unchecked

_TUNE_AGAIN = "Run `sweep tune` on the script as it is now."


def check_answer(
    request: Request, checked: Checked, folder: Path, progress: Progress
) -> dict[str, Any]:
    """Raise if it does not hold. Gives the parts of the real run's order that guard it there."""
    has_own_total = request.axes.keys() & {"accumulation", "global_batch_size"}
    parts: dict[str, Any] = {} if has_own_total else {"own_global_batch": checked.own_global_batch}
    parts["keeps_streams"] = checked.has_indexed_data
    if not request.axes.keys() & {*BATCH_KEYS, "padding"}:
        parts["token_limit"] = checked.token_limit
    if (change := _change(request, checked)) is None:
        return parts | {"model_signature": checked.model}
    progress.note(f"{change}, so the settings are checked against the untouched script first.")
    trial = _uncapped(request)
    launcher = choose_launcher(request, [trial.spec], folder, progress, kind="tune")
    with contextlib.closing(launcher), contextlib.closing(progress):
        launcher.prepare([trial.spec], [])
        probes = Probes(Coordinator(folder, launcher, {}, progress), **checked.probe | parts)
        try:
            problem = _problem(request, checked, probes, undoing(trial, checked.own))
        except Unchecked as error:
            problem = f"they could not be checked: {str(error).rstrip('.')}"
    if problem:
        raise BadInput(f"These settings are not applied, because {problem}. {_TUNE_AGAIN}")
    progress.note("They train as the untouched script does.")
    return parts


def _change(request: Request, checked: Checked) -> str | None:
    if not checked.files and not checked.model:
        return "The study did not note the script's version"
    if not request.is_stored_command():
        return "The command is not the study's"
    return (edit := first_edit(checked.files)) and f"Since the study, {edit}"


def _uncapped(request: Request, settings: Sequence[Setting] = ()) -> Trial:
    return request.trial([*request.first, *settings, Setting.of("memory_cap", None)])


def _problem(
    request: Request, checked: Checked, probes: Probes, undone: Sequence[Setting]
) -> str | None:
    changed, plain = _uncapped(request), _uncapped(request, undone)
    pairs = [(plain, changed)]
    if (batch := _batch_to_match(request, checked, probes, undone)) is not None:
        untouched = _uncapped(request, [*undone, *batch])
        pairs.append((untouched, _uncapped(request, batch)))
        across = probes.compare(untouched, changed, across_sizes=True)
        if across and across.is_same:
            undone = ()  # the other settings need no comparison of their own
    if undone and not (found := probes.maths(pairs)).is_same:
        return f"they would {found.describe()}"
    if batch is not None and (reason := probes.why_split_matters(untouched, changed)):
        return f"their batch size would change the training: {reason}"
    return None


def _batch_to_match(
    request: Request, checked: Checked, probes: Probes, undone: Sequence[Setting]
) -> list[Setting] | None:
    """The start's batch, or a smaller one if that does not fit. None if it need not be matched."""
    if not checked.start_batch or request.axes.keys() & {*BATCH_KEYS}:
        return None
    batch, plain = checked.start_batch, _uncapped(request, undone)
    settings = [Setting.of(*item) for item in batch.items()]
    if (untouched := _uncapped(request, [*undone, *settings])).config == plain.config:
        return None
    size, count = plain.spec.batch_size or 1, plain.spec.accumulation or 1
    if probes.fits(untouched) or size == 1:
        return settings
    parts = next(each for each in range(2, size + 1) if size % each == 0)
    return [Setting.of("batch_size", size // parts), Setting.of("accumulation", count * parts)]
