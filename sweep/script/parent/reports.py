"""What the script's parent needs: the script's environment, and what its processes report."""

import contextlib
import json
import os
import pickle
import signal
from pathlib import Path
from typing import Any

from sweep.base.host import only_gpus
from sweep.catalog.script import split_variables
from sweep.catalog.spec import TrialSpec
from sweep.script.link import ORDER
from sweep.trial.memory import nvml
from sweep.trial.order import WorkOrder

SITE = str(Path(__file__).parents[1] / "site")
Fields = dict[str, Any]


def prepare(order: WorkOrder, spec: TrialSpec) -> tuple[list[str], dict[str, str]]:
    """Leave the first order for the script. Gives its command, and variables that lead it there."""
    assert order.scratch is not None and spec.script is not None
    leave_order(order, spec)
    assigned, words = split_variables(spec.script.words(order.configs[0]))
    variables = dict(os.environ) | assigned
    paths = [SITE, *filter(None, [variables.get("PYTHONPATH")])]
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "STEPSWEEP_SCRATCH": order.scratch}
    variables[nvml.FILE_VARIABLE] = nvml.library_file()
    if spec.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif ":" in spec.device and "CUDA_VISIBLE_DEVICES" not in assigned:
        variables["CUDA_VISIBLE_DEVICES"] = only_gpus([int(spec.device.partition(":")[2])])
    return words, variables


def leave_order(order: WorkOrder, spec: TrialSpec) -> None:
    path = Path(order.scratch or "", ORDER)
    _events_of(order).mkdir(parents=True)
    gpus_before = pickle.loads(path.read_bytes())[-1] if order.number else nvml.every_gpu()
    asked = order, spec, _filled_files(order, spec), gpus_before
    path.with_suffix(".new").write_bytes(pickle.dumps(asked))
    path.with_suffix(".new").replace(path)


def _filled_files(order: WorkOrder, spec: TrialSpec) -> dict[str, str]:
    assert spec.script is not None
    copies = {}
    for number, name in enumerate(spec.script.templates):
        template, copy = Path(name).read_bytes(), Path(order.scratch or "", f"config-{number}")
        if (filled := spec.script.filled(template, order.configs[0])) != template:
            copy.write_bytes(filled)
            copies[os.path.abspath(name)] = str(copy)
    return copies


def _events_of(order: WorkOrder) -> Path:
    return Path(order.scratch or "", "events", str(order.number))


class Reports:
    """Each process of the script appends its record's fields to a file of its own."""

    def __init__(self, order: WorkOrder) -> None:
        self._folder = _events_of(order)
        self._read_bytes: dict[str, int] = {}
        self._by_process: dict[str, Fields] = {}

    def read(self) -> Fields:
        """The fields of rank 0, with the memory of the fullest rank and the failure of any."""
        for entry in os.scandir(self._folder):
            done = self._read_bytes.get(entry.name, 0)
            if entry.stat().st_size > done:
                with open(entry, "rb") as file:
                    file.seek(done)
                    *lines, _unfinished = file.read().split(b"\n")
                self._read_bytes[entry.name] = done + sum(map(len, lines)) + len(lines)
                for line in lines:
                    with contextlib.suppress(ValueError):  # a full disk has cut it short
                        self._by_process.setdefault(entry.name, {}).update(json.loads(line))
        every = list(self._by_process.values())
        merged: Fields = {}
        for fields in every:
            if not fields.get("rank"):
                merged |= fields
        if "warnings" in merged:  # a later stage may be a process of its own
            own = (fields.get("warnings", {}) for fields in every if not fields.get("rank"))
            merged["warnings"] = {name: text for each in own for name, text in each.items()}
        memories = [fields["memory"] for fields in every if fields.get("memory")]
        if "memory" in merged:
            fullest = max(memories, key=lambda memory: memory["peak_bytes"] or 0)
            if (fullest["peak_bytes"] or 0) > (merged["memory"]["peak_bytes"] or 0):
                merged["memory"] = fullest | {"held_bytes": merged["memory"]["held_bytes"]}
        for fields in every:
            if fields.get("status", "ok") != "ok":
                merged |= {key: fields[key] for key in _OF_A_FAILURE if key in fields}
                break
        merged.pop("rank", None)
        return merged


_OF_A_FAILURE = ("status", "message", "phase", "traceback", "bad_input", "memory")


def how_it_ended(code: int) -> str:
    if code < 0:
        return f"was ended by {signal.Signals(-code).name}"
    return f"failed with exit status {code}"


def without_steps(fields: Fields) -> str:
    """Why a script that ended well has no figures. Its last phase says how far it came."""
    if not fields.get("phase"):
        return (
            "The script ended without stepping a torch optimizer, so there is nothing to measure."
        )
    if not (steps := fields.get("all_steps_seen") or fields.get("steps_seen")):
        return "The script made an optimizer, but ended without calling its step()."
    if "all_steps_seen" not in fields:
        return (
            f"The script exited without Python's clean-up, as os._exit does, after at least "
            f"{steps:,} steps. The figures of its later steps are lost."
        )
    return (
        f"The script ended after {steps} optimizer step{'s' * (steps > 1)}, which is too few to "
        "time, because the first ones are slower. Let it train for longer; a trial ends it early."
    )


def for_record(fields: Fields) -> Fields:
    """Without the fields that only the script's parent reads."""
    return {key: value for key, value in fields.items() if not key.endswith("steps_seen")}
