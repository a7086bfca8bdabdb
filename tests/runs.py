"""Run folders of made-up records, for tests in which the measuring is not the point."""

import copy
import dataclasses
import functools
import itertools
import signal

from sweep.analysis.load import load_runs
from sweep.base.sizes import GIB
from sweep.cli import main
from sweep.config.overrides import parse_override
from sweep.config.request import Request
from sweep.records.folder import save_record
from sweep.records.notes import StudyNote
from sweep.records.record import Block, Facts, Memory, Record

SEQ_LEN = 1000
H100 = {"device": "NVIDIA H100", "device_type": "cuda", "torch": "2.11.0", "python": "3.12.3"}
A100 = H100 | {"device": "NVIDIA A100"}
CPU = H100 | {"device": "Some CPU", "device_type": "cpu"}
SHARES = {"data": 0.01, "forward": 0.32, "backward": 0.62, "optimizer": 0.05}
FAILURES = {
    "oom": "Out of memory in the forward pass.",
    "error": "ValueError: the shapes do not match.",
    "timeout": "No result after 900 s.",
    "interrupted": "Interrupted.",
}


@functools.cache
def _request():
    return Request([])  # one for all, since it keeps the groups that it has composed


@functools.cache
def _trial(words):
    settings = [parse_override(word, _request().composer.loader)[0] for word in words.split()]
    return _request().trial(settings, [setting.key for setting in settings])


def attempt(
    settings="batch_size=8",
    rate=100_000.0,
    gib=4.0,
    *,
    fixed="",
    status="ok",
    spread=0.001,
    padding=0.0,
    shares=SHARES,
    counts_tokens=True,
    memory=None,
    **fields,
):
    """One process that made `rate` tokens a second. `settings` were varied, and `fixed` not."""
    trial = _trial(f"{fixed} {settings}")
    config, peak = copy.deepcopy(trial.config), int(gib * GIB)
    samples = config["global_batch_size"] or 64
    seconds = samples * (SEQ_LEN if counts_tokens else 1) / rate
    tokens = {
        "tokens": samples * SEQ_LEN,
        "padded_tokens": round(samples * SEQ_LEN / (1 - padding)),
    }
    blocks = tuple(
        Block(steps=1, seconds=seconds * factor, samples=samples, **tokens if counts_tokens else {})
        for factor in (1 - spread, 1, 1 + spread)
    )
    cap = int(config["memory_cap"].removesuffix("GiB")) if config["memory_cap"] else 78
    sizes = {"cap_bytes": cap * GIB, "device_bytes": 80 * GIB}
    if status == "ok":
        sizes |= {"peak_bytes": peak, "allocated_bytes": peak * 3 // 4, "reserved_bytes": peak}
        sizes |= {"weights_bytes": GIB // 4, "gradients_bytes": GIB // 4}
        sizes |= {"optimizer_bytes": GIB // 2}
        phases = {phase: share * seconds for phase, share in shares.items()}
        outcome = {"blocks": blocks, "phase_seconds": phases, "host_share": 0.3}
    else:
        outcome = {"message": FAILURES[status], "phase": "forward"}
    keys = [word.lstrip("+").partition("=")[0] for word in settings.split()]
    record = Record(
        trial=0,
        attempt=1,
        role="grid",
        status=status,
        config=config,
        varied={key: trial.varied[key] for key in keys},
        command=trial.command,
        ended="2026-01-02T03:04:05+00:00",
        environment=H100,
        precision="bf16",
        facts=Facts(parameters=10**6, trainable_parameters=10**6, samples_per_step=samples),
        memory=Memory(**{"kind": "process"} | sizes | (memory or {})),
        **outcome,
    )
    return dataclasses.replace(record, **fields)


def repeated(settings, rates, gib=4.0, **options):
    return [attempt(settings, rate, gib, **options) for rate in rates]


def studied(role, settings, rates, gib=4.0, *, note=None, **options):
    """A trial of a study under a cap of 16 GiB."""
    given = dict(word.split("=") for word in settings.split())
    point = {"batch_size": "", "compile": "false", "fused_loss": "false"}
    note = {"next_size": 2 * int(given["batch_size"])} | (note or {})
    study = StudyNote(point={key: given.get(key, point[key]) for key in point}, **note)
    options.setdefault("fixed", "memory_cap=16GiB global_batch_size=512")
    return repeated(settings, rates, gib, role=role, study=study, **options)


def write_run(folder, trials):
    """Each trial is a record, or a list of its attempts."""
    for number, attempts in enumerate(trials):
        for count, record in enumerate(attempts if isinstance(attempts, list) else [attempts], 1):
            save_record(folder, dataclasses.replace(record, trial=number, attempt=count))
    return folder


def loaded(folder, trials):
    (run,) = load_runs([write_run(folder, trials)])
    return run


def grid(**axes):
    """Larger batches are faster until they pass 16 GiB. Later values of other keys help too."""
    trials = []
    for values in itertools.product(*axes.values()):
        given = dict(zip(axes, values, strict=True))
        size = given.get("batch_size", 8)
        places = [axes[key].index(value) for key, value in given.items() if key != "batch_size"]
        boost = 1 + sum(place * 0.25 / (n + 1) for n, place in enumerate(places))
        gib = 2 + 0.6 * size / boost
        trials.append(
            attempt(
                " ".join(f"{key}={value}" for key, value in given.items()),
                400_000 * boost * size / (size + 4),
                gib,
                fixed="memory_cap=16GiB",
                status="ok" if gib <= 16 else "oom",
            )
        )
    return trials


def study():
    """It starts at 200,000 tokens a second, and recommends a setting that makes 450,000."""
    fast, lean = "compile=blocks fused_loss=true", "compile=blocks"
    return [
        studied("baseline", "batch_size=8", [199_000, 200_000, 201_000], 10),
        studied("screen", "batch_size=16", [1], status="oom"),
        studied("screen", f"batch_size=8 {lean}", [300_000], 8),
        studied("screen", f"batch_size=16 {lean}", [360_000], 14),
        studied("screen", f"batch_size=16 {fast}", [425_000], 8),
        studied("screen", f"batch_size=32 {fast}", [455_000], 14, compile_seconds=12.0),
        studied("screen", f"batch_size=64 {fast}", [1], status="oom"),
        studied("confirm", f"batch_size=32 {fast}", [449_000, 450_000, 451_000], 14, watts=600.0),
        studied("confirm", f"batch_size=16 {fast}", [419_000, 420_000, 421_000], 8),
    ]


def command(*words):
    """The command line in this process, which spares its imports. Gives the exit status."""
    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        return main(list(map(str, words)))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
