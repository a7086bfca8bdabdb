"""The `report` command: rebuild a run's report, or set several runs side by side."""

from pathlib import Path

from sweep.records.folder import existing_folders


def report(runs: list[str], out: str | None) -> None:
    folders = existing_folders(runs)
    from sweep.analysis.report import rebuild  # deferred: pandas is slow to import

    rebuild(folders, Path(out) if out else None)
