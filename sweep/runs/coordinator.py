"""One run in one folder: hand attempts to a launcher, and save each as a record."""

import contextlib
import dataclasses
import importlib
import json
import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from sweep.base.checking import build
from sweep.base.errors import BadInput, RunError
from sweep.base.files import write_atomically, writing
from sweep.base.secrets import masked, masked_text, secrets_in
from sweep.base.tree import without
from sweep.catalog.settings import SETTINGS
from sweep.config.request import Request, Trial
from sweep.config.stored import read_records
from sweep.job.choose import job_of
from sweep.launch.choose import choose_launcher
from sweep.launch.launcher import Launch, Launcher, Process
from sweep.launch.locks import holding_folder
from sweep.launch.progress import Progress
from sweep.records.folder import (
    attempt_path,
    new_folder,
    record_paths,
    save_manifest,
    save_record,
    without_secrets,
)
from sweep.records.record import Record, Role
from sweep.runs.resume import cannot_mix, describe_run, keys_added_since, other_software, reconcile
from sweep.trial.order import WorkOrder

# Trials that agree in these keys share one check before the run, and one compilation.
_CHECKED = ("model", "data", "seq_len", "token_budget", "compile")
_COMPILED = (*_CHECKED, "batch_size", "device", *(k for k in SETTINGS if SETTINGS[k].changes_graph))
_WITHOUT_EFFECT = [key for key in SETTINGS if not SETTINGS[key].changes_graph]


@dataclass(frozen=True, kw_only=True)
class Attempt:
    number: int  # the trial's
    trial: Trial
    role: Role
    shown: dict[str, str] | None = None  # its settings in messages, if not the trial's
    stop_below: float | None = None
    deadline: float | None = None
    amend: Callable[[Record], Record] | None = None  # applied before the record is saved
    order: dict[str, Any] = field(default_factory=dict)  # more parts of its `WorkOrder`
    process: Process = "own"


def label_of(trial: Trial, shown: dict[str, str] | None = None) -> str:
    settings = (shown or trial.varied).items()
    return " ".join(f"{key}={value}" for key, value in settings) or job_of(trial.spec).name


def _identity(trial: Trial, keys: Sequence[str]) -> str:
    config = without(trial.config, _WITHOUT_EFFECT)
    return json.dumps([config.get(key) for key in keys], sort_keys=True, default=str)


def folder_for(out: str | None, kind: str) -> Path:
    folder = Path(out).expanduser() if out else new_folder(kind)
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"out={out} is a file; name a folder.")
    return folder


class Coordinator:
    def __init__(
        self, folder: Path, launcher: Launcher, machine: dict[str, Any], progress: Progress
    ) -> None:
        self.folder, self.launcher, self.progress = folder, launcher, progress
        self.machine = machine
        self._attempts: Counter[int] = Counter()
        self._compiled: dict[str, dict[str, Any]] = {}
        self._refused: set[str] = set()  # by the compile cache
        self._sources: dict[str, str] = {}
        self._software: dict[str, Any] = {}  # the environment of the figures from before a resume
        self._lessons: dict[str, dict[str, Any]] = {}  # parts of a work order, by the workload
        self._starts = 0

    def earlier_records(self) -> Iterator[Record]:
        """What the folder holds already. Damaged records are renamed, and so measured again."""
        whole = set()
        for record in read_records(self.folder, self.progress.warn):
            self._attempts[record.trial] = max(self._attempts[record.trial], record.attempt)
            if record.role != "train" or job_of(record).has_our_loop:  # or it is another leg
                self._sources = (record.facts.source_files if record.facts else {}) | self._sources
                self._software = self._software or (record.environment if record.ok else {})
            self._learn_from(record)
            whole.add(attempt_path(self.folder, record.trial, record.attempt, ".json"))
            yield record
        for path in set(record_paths(self.folder)) - whole:
            with writing(path):
                path.rename(path.with_suffix(".damaged"))

    def compile_ahead(
        self,
        trials: Iterable[Trial],
        memory_bytes: Callable[[Trial], float | None] = lambda trial: None,
        deadline: float | None = None,
    ) -> None:
        """Fill the compile cache. A failure here does not count: the trial will tell."""
        # Two copies of a script must not run at once, so a script compiles in its trials.
        compiling = (t for t in trials if t.spec.compile.enabled and job_of(t.spec).has_our_loop)
        wanted = {_identity(trial, _COMPILED): trial for trial in compiling}
        launches = {
            Launch(
                order=WorkOrder(kind="compile", configs=(trial.config,)),
                spec=trial.spec,
                label=f"Compiling {label_of(trial, without(trial.varied, ['accumulation']))}",
                log=None,
                seconds=trial.spec.timeout,
                deadline=deadline,
                memory_bytes=memory_bytes(trial),
            ): key
            for key, trial in wanted.items()
            if key not in self._compiled
        }
        for launch, fields in self.launcher.compile_ahead(list(launches)):
            self.progress.forget(launch.label)
            kept = ("compile_seconds", "compile_contended") if fields.get("compile_seconds") else ()
            self._compiled[launches[launch]] = {name: fields[name] for name in kept}
            if fields.get("cache_refused"):
                self._refused.add(launches[launch])

    def must_compile_again(self, trial: Trial) -> bool:
        """Whether the cache refused what was compiled ahead for it."""
        return _identity(trial, _COMPILED) in self._refused

    def measure(self, attempts: Iterable[Attempt]) -> Iterator[Record]:
        started: dict[Launch, tuple[Attempt, int]] = {}

        def launches() -> Iterator[Launch]:
            for attempt in attempts:
                self._attempts[attempt.number] += 1
                launch = self._launch(attempt, self._attempts[attempt.number])
                started[launch] = attempt, self._attempts[attempt.number]
                yield launch

        for launch, fields in self.launcher.run(launches()):
            if fields.pop("so_far", False):  # in case this process is killed
                with contextlib.suppress(RunError):  # a full disk must not cut the script loose
                    save_record(self.folder, self._record(*started[launch], fields))
                continue
            self.progress.introduce(fields.get("about"))
            fields["script_start"] = self._count_start(fields)
            record = self._record(*started.pop(launch), fields)
            if change := other_software(self._software, record.environment):
                raise cannot_mix(self.folder, change)
            _mask_log(launch)
            save_record(self.folder, record)
            self._learn_from(record)
            self.progress.finished(launch.label, record)
            yield record

    def ask(
        self, trial: Trial, label: str, process: Process = "own", **parts: Any
    ) -> dict[str, Any]:
        """Run a work order that leaves no record, and give what the worker sent."""
        order = WorkOrder(configs=(trial.config,), **parts)
        launch = Launch(
            order=order,
            spec=trial.spec,
            label=label,
            log=None,
            seconds=trial.spec.timeout,
            process=process,
        )
        ((_, fields),) = self.launcher.run([launch])
        self.progress.forget(label)
        self._count_start(fields)
        return fields

    def try_out(self, trial: Trial, label: str) -> Record:
        """Measure a trial that is no part of the run, and keep no record of it."""
        lessons = self._lessons.get(job_of(trial.spec).workload(), {})
        fields = self.ask(trial, label, "any", kind="trial", **lessons)
        return self._record(Attempt(number=0, trial=trial, role="screen"), 1, fields)

    def _count_start(self, fields: dict[str, Any]) -> int:
        """The number of the process that sent `fields`."""
        fields.pop("goes_on", None)
        self._starts += not fields.pop("followed", False)
        return self._starts

    def _learn_from(self, record: Record) -> None:
        self._starts = max(self._starts, record.script_start or 0)
        if record.ok and record.facts:
            job = job_of(record)
            self._lessons.setdefault(job.workload(), job.order_after(record))

    def _launch(self, attempt: Attempt, count: int) -> Launch:
        trial, is_training = attempt.trial, attempt.role == "train"
        log = attempt_path(self.folder.resolve(), attempt.number, count, ".log")
        with writing(log):
            log.parent.mkdir(exist_ok=True)
        role = "" if attempt.role == "grid" else f"{attempt.role} "
        return Launch(
            order=WorkOrder(
                kind="train" if is_training else "trial",
                configs=(trial.config,),
                stop_below=attempt.stop_below,
                trace_path=str(log.with_suffix(".trace.json")),
                folder=str(self.folder.resolve()),
                **self._lessons.get(job_of(trial.spec).workload(), {}),
                **attempt.order,
            ),
            spec=trial.spec,
            label=role + label_of(trial, attempt.shown) + (f" #{count}" if count > 1 else ""),
            log=log,
            seconds=math.inf if is_training else trial.spec.timeout,
            deadline=attempt.deadline,
            process=attempt.process,
        )

    def _record(self, attempt: Attempt, count: int, fields: dict[str, Any]) -> Record:
        trial = attempt.trial
        fields.pop("progress", None)
        fields.pop("about", None)
        record = build(
            Record,
            {
                **fields,
                **self._compiled.get(_identity(trial, _COMPILED), {}),
                "trial": attempt.number,
                "attempt": count,
                "role": attempt.role,
                "config": trial.config,
                "varied": trial.varied,
                "command": trial.command,
                "ended": datetime.now(UTC).isoformat(timespec="seconds"),
            },
        )
        for path, version in (record.facts.source_files if record.facts else {}).items():
            if self._sources.setdefault(path, version) != version:
                message = f"{path} changed during the run, so this figure is of another workload."
                record = dataclasses.replace(record, status="error", message=message)
        record = without_secrets(record)  # first, so that it compares with the earlier records
        return without_secrets(attempt.amend(record)) if attempt.amend else record


@contextlib.contextmanager
def open_run(
    request: Request,
    kind: str,
    trials: Sequence[Trial],
    folder: Path,
    progress: Progress,
    *,
    searched: dict[str, Any] | None = None,
    alternatives: Sequence[Trial] = (),
    title: str | None = None,
    later_imports: Sequence[str] = (),
) -> Iterator[Coordinator]:
    """Check the trials, take the folder and the devices, and write the report at the end.

    `alternatives` are trials that a study may run. They are checked, and get their devices.
    `later_imports` are made while the launcher imports torch, so that nothing waits for them later.

    After Ctrl-C it reports what had finished, and raises `Interrupted`.
    """
    distinct = {
        _identity(t, _CHECKED) + str([*t.spec.optimizer, t.spec.optimizer["_target_"]]): t.config
        for t in (*trials, *alternatives)
        if job_of(t.spec).has_our_loop
    }
    specs = [trial.spec for trial in (*trials, *alternatives)]
    adds_a_leg = kind == "train" and job_of(specs[0]).is_command
    with contextlib.ExitStack() as held:
        held.enter_context(holding_folder(folder))
        held.callback(_remove_if_unused, folder)
        manifest = describe_run(kind, trials, searched or {}, keys_added_since(folder, trials))
        reconcile(folder, manifest, progress.note, adds_a_leg=adds_a_leg)
        launcher = choose_launcher(request, specs, folder, progress, kind=kind)
        with contextlib.closing(launcher), contextlib.closing(progress):
            for name in later_imports:
                importlib.import_module(name)
            manifest["machine"] = launcher.prepare(specs, list(distinct.values()))
            progress.forget("Starting")
            reconcile(folder, manifest, progress.note, adds_a_leg=adds_a_leg)
            command = request.command("" if kind == "grid" else kind)
            manifest["command"] = masked_text(command, secrets_in(trials[0].config))
            manifest["title"] = title
            manifest["report"] = trials[0].config["report"]
            save_manifest(folder, manifest)
            _save_hydra_snapshot(request, trials[0], folder)
            interrupted = False
            try:
                yield Coordinator(folder, launcher, manifest["machine"], progress)
            except KeyboardInterrupt:
                interrupted = True
        save_manifest(folder, manifest | {"ended": not interrupted})
        if record_paths(folder):
            from sweep.analysis.report import write_report  # deferred: pandas is slow to import

            write_report(folder)
    if interrupted:
        raise Interrupted(folder)


def _mask_log(launch: Launch) -> None:
    if launch.log and launch.log.exists():
        text = launch.log.read_text(errors="replace")
        if (safe := masked_text(text, secrets_in(launch.order.configs))) != text:
            write_atomically(launch.log, safe)


def _save_hydra_snapshot(request: Request, first: Trial, folder: Path) -> None:
    """The three files that a Hydra app leaves. `config` is that of the run's first trial."""
    hydra = request.hydra_node()
    files = {"config": first.config, "hydra": {"hydra": hydra}, "overrides": [*request.overrides]}
    if subfolder := hydra["output_subdir"]:
        for name, content in files.items():
            text = yaml.safe_dump(masked(content), sort_keys=False)
            write_atomically(folder / subfolder / f"{name}.yaml", text)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after what had finished was saved and reported."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder


def _remove_if_unused(folder: Path) -> None:
    if [path.name for path in folder.iterdir()] == [".lock"]:
        shutil.rmtree(folder, ignore_errors=True)
