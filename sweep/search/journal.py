"""A study as Optuna stores it, for its dashboard and its plots. The records remain the source.

Each trial has two constraints, which are met at 0 or below: its memory less the cap in GiB, and 1
unless it is the confirmed winner. So `study.best_trial` is never just a lucky screening trial.
"""

import html
import json
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from sweep.base.errors import BadInput
from sweep.base.files import writing
from sweep.base.sizes import GIB
from sweep.job.space import Point, Space
from sweep.records.record import Record
from sweep.records.verdict import Entry

_NAME = "stepsweep"  # of the one study in a run folder's own journal
_CONSTRAINTS = "constraints"  # the system attribute that Optuna and its dashboard read
_FIGURE = (
    "dashboard:plot_data:importances:0"  # as optuna_dashboard.save_plotly_graph_object names it
)


def open_storage(url: str | None, folder: Path) -> BaseStorage:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if url is None:
        return _own_journal(folder / "optuna.journal")
    try:
        return optuna.storages.get_storage(url)
    except Exception as error:  # each database's driver has errors of its own
        reason = str(error.__cause__ or error).splitlines()[0]
        raise BadInput(
            f"tune.storage cannot be opened: {reason}. Give a URL such as sqlite:///studies.db."
        ) from None


def _own_journal(path: Path) -> BaseStorage:
    """A killed run may have left a lock or half a line. No other run can be in this folder."""
    with writing(path):
        Path(f"{path}.lock").unlink(missing_ok=True)
        with path.open("ab+") as file:
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
        try:
            return JournalStorage(JournalFileBackend(str(path)))
        except (ValueError, KeyError):  # the records will fill a new one
            path.rename(f"{path}.damaged")
            return JournalStorage(JournalFileBackend(str(path)))


class Journal:
    """`name` tells this run from the others in a storage of the user's."""

    def __init__(self, storage: BaseStorage, name: str | None, space: Space, size_key: str) -> None:
        self._storage, self._name, self._size_key = storage, name or _NAME, size_key
        self._distributions: dict[str, BaseDistribution] = {
            size_key: CategoricalDistribution(space.sizes),
            **{key: CategoricalDistribution(list(labels)) for key, labels in space.choices.items()},
        }
        self._study = self._load()
        self._known = {trial.user_attrs.get("attempts") for trial in self._study.trials}

    def _load(self) -> optuna.Study:
        return optuna.create_study(
            storage=self._storage, study_name=self._name, direction="maximize", load_if_exists=True
        )

    def add(self, point: Point, entry: Entry, rate: float, *, is_winner: bool = False) -> None:
        """Add a trial that the journal lacks. One without a rate is pruned."""
        record = entry.record
        attempts = " ".join(f"{each.trial}-{each.attempt}" for each in entry.attempts)
        if is_winner:
            self._dethrone(attempts)
        if attempts in self._known and not (is_winner and not self._has_winner()):
            return
        self._known.add(attempts)
        peak, cap = entry.peak_bytes, record.memory and record.memory.cap_bytes
        over = (peak - cap) / GIB if peak and cap else 0.0
        if record.status == "oom" and over <= 0:  # by how much is not known
            over = 1.0
        attributes = _attributes(record) | {"attempts": attempts, "winner": is_winner}
        trial = optuna.trial.create_trial(
            params={self._size_key: point.size, **dict(point.variant)},
            distributions=self._distributions,
            value=rate or None,
            state=TrialState.COMPLETE if rate else TrialState.PRUNED,
            user_attrs=attributes | {"peak_memory_gib": peak and peak / GIB},
            system_attrs={_CONSTRAINTS: [over, float(not is_winner)]},
        )
        if record.ended:  # Optuna keeps local times
            ended = datetime.fromisoformat(record.ended).astimezone().replace(tzinfo=None)
            trial.datetime_start = ended - timedelta(seconds=record.wall_seconds)
            trial.datetime_complete = ended
        self._study.add_trial(trial)

    def show_importances(self, shares: dict[str, float]) -> None:
        """As an attribute of the study, and as a Plotly figure for the dashboard."""
        if shares == self._study.user_attrs.get("importances", {}):
            return
        self._study.set_user_attr("importances", shares)
        names = list(reversed(shares))
        bars = {"x": [shares[name] for name in names], "y": list(map(html.escape, names))}
        layout = {
            "title": {"text": "Importance, fitted to all measured points"},
            "yaxis": {"automargin": True},
        }
        figure = {"data": [{"type": "bar", "orientation": "h", **bars}], "layout": layout}
        self._storage.set_study_system_attr(self._id(), _FIGURE, json.dumps(figure))

    def _has_winner(self) -> bool:
        return any(map(_may_be_best, self._study.trials))

    def _dethrone(self, attempts: str) -> None:
        """A resumed study may have another winner, or another figure for the same one.

        Optuna lets no finished trial change, so the study is written anew with all that it holds.
        """
        trials = self._study.trials
        stale = [t for t in trials if _may_be_best(t) and t.user_attrs.get("attempts") != attempts]
        if not stale:
            return
        for trial in stale:
            trial.user_attrs["winner"] = False
            trial.system_attrs[_CONSTRAINTS] = [trial.system_attrs.get(_CONSTRAINTS, [0.0])[0], 1.0]
        notes = self._storage.get_study_system_attrs(self._id())
        attributes = self._study.user_attrs
        optuna.delete_study(study_name=self._name, storage=self._storage)
        self._study = self._load()
        self._study.add_trials(trials)
        for key, value in attributes.items():
            self._study.set_user_attr(key, value)
        for key, value in notes.items():  # such as the dashboard's
            self._storage.set_study_system_attr(self._id(), key, value)

    def _id(self) -> int:
        return self._storage.get_study_id_from_name(self._name)


def _may_be_best(trial: FrozenTrial) -> bool:
    is_feasible = max(trial.system_attrs.get(_CONSTRAINTS, [0])) <= 0
    return trial.state == TrialState.COMPLETE and is_feasible


def _attributes(record: Record) -> dict[str, Any]:
    return {
        "trial": record.trial,
        "role": record.role,
        "status": record.status,
        "accumulation": record.config["accumulation"],
    }
