"""What one trial's guard lets through. The script's parent writes it, and each Python reads it."""

import json
import os
from pathlib import Path
from typing import Literal, NamedTuple

KernelGuard = Literal["redirect", "deny", "none"]
PROGRAMS = "programs"  # in script.allow
_RULES, _NOTES = "guard.json", "guard-notes.jsonl"


class Rules(NamedTuple):
    kernel: KernelGuard
    real_paths: list[str]  # writes below these are not redirected
    hosts: list[str]  # these may be written to
    allows_programs: bool

    def save(self, scratch: Path) -> None:
        (scratch / _RULES).write_text(json.dumps(self))

    @staticmethod
    def load(scratch: Path) -> "Rules":
        return Rules(*json.loads((scratch / _RULES).read_text()))


def note(scratch: Path, kind: str, value: str) -> None:
    """Tell the script's parent of a `download` or a `cache` to keep, or of a `request` kept in."""
    with (scratch / _NOTES).open("a") as file:
        file.write(json.dumps([kind, value]) + "\n")


def notes(scratch: Path, kind: str) -> list[str]:
    if not os.path.exists(path := scratch / _NOTES):
        return []
    lines = (json.loads(line) for line in path.read_text().splitlines() if line.endswith("]"))
    return list(dict.fromkeys(value for each, value in lines if each == kind))
