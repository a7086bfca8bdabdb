"""Read run folders."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweep.base.errors import BadInput
from sweep.config.stored import read_records
from sweep.records.folder import read_manifest, record_paths, runs_inside
from sweep.records.record import Record
from sweep.records.verdict import Entry, choose_winner, entries_of


@dataclass(frozen=True, kw_only=True)
class Run:
    folder: Path
    name: str
    records: list[Record]
    manifest: dict[str, Any]
    damage: list[str]

    @property
    def title(self) -> str:
        """One study of `tune -m` is named by the settings that set it apart."""
        return str(self.manifest.get("title") or self.name)

    @property
    def warnings(self) -> list[str]:
        """About the folder, and not about any trial."""
        return [*self.damage, *filter(None, [self.manifest.get("cannot_go_on")])]

    @property
    def kind(self) -> str:
        role = self.records[0].role
        return role if role in ("grid", "train") else "tune"

    @functools.cached_property
    def entries(self) -> list[Entry]:
        return entries_of(self.records)

    @functools.cached_property
    def varied(self) -> list[str]:
        return list(dict.fromkeys(key for record in self.records for key in record.varied))

    @functools.cached_property
    def cards(self) -> list[str]:
        return list(dict.fromkeys(entry.card for entry in self.entries if entry.ok))

    @functools.cached_property
    def unit(self) -> str:
        """Throughput is in samples, unless every trial counts tokens."""
        units = {record.unit for record in self.records if record.ok}
        return "tokens" if units == {"tokens"} else "samples"

    @functools.cached_property
    def comparable(self) -> bool:
        """One ranking can hold all entries only if they share a kind of card and a unit."""
        return len({(entry.card, entry.record.unit) for entry in self.entries if entry.ok}) <= 1

    @functools.cached_property
    def best(self) -> Entry | None:
        """The best entry is a study's confirmed winner, or a grid's fastest sound configuration."""
        if self.kind == "tune":
            return choose_winner(self.entries)
        sound = [entry for entry in self.entries if entry.is_sound and entry.rate.value]
        return max(sound, key=lambda e: e.rate.value) if sound and self.comparable else None

    @property
    def baseline(self) -> Entry | None:
        return next((entry for entry in self.entries if entry.record.role == "baseline"), None)

    @property
    def searched_nothing(self) -> bool:
        """Whether a limit ended a study before it had measured anything but its start."""
        roles = {record.role for record in self.records if record.finished}
        notes = (record.study for record in self.records if record.study)
        return "screen" not in roles and any(note.cut_short for note in notes)

    @property
    def start_won(self) -> bool:
        best, start = self.best, self.baseline
        return bool(best and start and best.record.varied == start.record.varied)


def _run_folders(folder: Path) -> list[Path]:
    """Return the folder itself, or the studies that `tune -m` put inside it."""
    return [folder] if record_paths(folder) else runs_inside(folder)


def holds_runs(folder: Path) -> bool:
    return bool(_run_folders(folder))


def load_runs(folders: Sequence[Path]) -> list[Run]:
    found = []
    for folder in folders:
        if not holds_runs(folder):
            raise BadInput(f"{folder} is not a run folder: it has no records in trials/.")
        found += _run_folders(folder)
    names = [folder.resolve().name for folder in found]
    runs = []
    for folder, name in zip(found, names, strict=True):
        damage: list[str] = []
        if not (records := list(read_records(folder, damage.append))):
            raise BadInput(f"{folder} has no whole record. {' '.join(damage[:1])}")
        runs.append(
            Run(
                folder=folder,
                name=name if names.count(name) == 1 else str(folder),
                records=records,
                manifest=read_manifest(folder),
                damage=damage,
            )
        )
    return runs
