"""What the benchmarks share: stepsweep's trials, and plain loops in processes of their own."""

import argparse
import contextlib
import math
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

from sweep.analysis.load import Run, load_runs
from sweep.config.request import Request, Trial
from sweep.launch.launcher import modules_to_preload
from sweep.launch.local import LocalLauncher
from sweep.launch.progress import Progress
from sweep.records.record import Record
from sweep.records.verdict import Entry
from sweep.runs.coordinator import Attempt, Coordinator

OUT = Path("outputs/benchmarks")
_LORA = "model.lora.r=16 model.lora.target_modules=all-linear global_batch_size=8 memory_cap=12GiB"
_NEOX = (  # the shape of Pythia 410M
    "model_type:gpt_neox,num_hidden_layers:24,hidden_size:1024,intermediate_size:4096,"
    "num_attention_heads:16,vocab_size:50304"
)
_GEMMA = (  # the shape of Gemma 3 270M
    "model_type:gemma3_text,num_hidden_layers:18,hidden_size:640,intermediate_size:2048,"
    "num_attention_heads:4,num_key_value_heads:1,vocab_size:262144,sliding_window:512"
)
_PHI = (  # the shape of Phi-1.5
    "model_type:phi,num_hidden_layers:24,hidden_size:2048,intermediate_size:8192,"
    "num_attention_heads:32,vocab_size:51200"
)
JOBS = {
    "A": "model=gpt2-124m global_batch_size=512 memory_cap=16GiB",
    "B": "model=llama-50m global_batch_size=128",
    "C": "model=llama-1b global_batch_size=16 memory_cap=40GiB",
    "D": "model=gpt2-124m global_batch_size=512",
    "H": f"model=hf model.config={{{_NEOX}}} seq_len=2048 global_batch_size=32 memory_cap=24GiB",
    "I": f"model=hf model.config={{{_GEMMA}}} seq_len=1024 global_batch_size=64 memory_cap=16GiB",
    "J": f"model=hf model.config={{{_PHI}}} seq_len=1024 global_batch_size=32 memory_cap=48GiB",
}
LORA_JOBS = {
    "F": f"model=llama-1b {_LORA}",
    "G": f"model=llama-8b {_LORA} model.quantize=nf4",
}
HAND_PICKED = {  # for plain_loop.measure
    "A": ("gpt2-124m", 16, 32, "blocks"),
    "B": ("llama-50m", 64, 2, "blocks"),
    "C": ("llama-1b", 4, 4, "blocks"),
    "D": ("gpt2-124m", 64, 8, "blocks"),
}
PLAIN = {
    "compile": "false",
    "fused_loss": "false",
    "attention": "auto",
    "activation_checkpointing": "false",
    "allocator": "default",
}
FAST = "compile=blocks fused_loss=true"


def parse_options(description: str | None, names: Iterable[str]) -> argparse.Namespace:
    """Which of `names` to run, and where to write."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="+", choices=list(names))
    parser.add_argument("--out", type=Path, default=OUT)
    return parser.parse_args()


def settings_in(text: str) -> dict[str, str]:
    return dict(word.split("=") for word in text.split())


def words_of(settings: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def trial_of(overrides: str) -> Trial:
    request = Request(overrides.split())
    return request.trial(request.first, list(request.axes))


class Bench:
    def __init__(self, run: Coordinator) -> None:
        self._run, self._count = run, len(list(run.earlier_records()))
        self.folder = run.folder

    def compile(self, overrides: Iterable[str]) -> None:
        """A trial that has a cap is expected to fill it."""
        self._run.compile_ahead(
            map(trial_of, overrides), lambda trial: math.inf if trial.spec.memory_cap else None
        )

    def trial(self, overrides: str) -> Record:
        return self.measure(trial_of(overrides))

    def measure(self, trial: Trial, **order: Any) -> Record:
        self._count += 1
        attempt = Attempt(number=self._count, trial=trial, role="grid", order=order)
        (record,) = self._run.measure([attempt])
        return record

    def train(self, name: str, overrides: str) -> Path:
        folder = self.folder / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        run = Coordinator(folder, self._run.launcher, self._run.machine, self._run.progress)
        list(run.measure([Attempt(number=0, trial=trial_of(overrides), role="train")]))
        return folder

    def command(self, *arguments: str) -> tuple[float, str]:
        """The seconds and the output of a Python command, on the device that this bench holds."""
        start = time.monotonic()
        done = subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | {"STEPSWEEP_LOCK_DIR": str(self.folder / "locks")},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
        return time.monotonic() - start, done.stdout

    def tune(self, name: str, overrides: str) -> tuple[float, Run]:
        """`sweep tune` as a user would start it, imports included. Raises if nothing wins."""
        folder = self.folder / name
        shutil.rmtree(folder, ignore_errors=True)
        seconds, _ = self.command("-m", "sweep", "tune", *overrides.split(), f"out={folder}")
        return seconds, load_runs([folder])[0]


@contextlib.contextmanager
def open_bench(folder: Path) -> Iterator[Bench]:
    folder.mkdir(parents=True, exist_ok=True)
    spec, progress = trial_of("model=llama-50m").spec, Progress()
    launcher = LocalLauncher(modules_to_preload([spec], may_compile=True), progress)
    with contextlib.closing(launcher):
        in_processes([(os.getpid, (), {})])  # so that the loops' imports are over before any timing
        yield Bench(Coordinator(folder, launcher, launcher.prepare([spec], []), progress))


@contextlib.contextmanager
def empty_compile_cache() -> Iterator[Callable[[], None]]:
    """Open this before a bench. It gives a function that empties the cache again."""
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache")
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=f"{cache}/triton")
        os.environ["XDG_CACHE_HOME"] = f"{cache}/home"  # with the bytecode that a study keeps
        yield lambda: shutil.rmtree(cache, ignore_errors=True)


Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def in_processes(calls: list[Call], at_once: int = 1) -> list[Any]:
    """Each call's result from a fresh process, or None where it failed."""
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(
        dict.fromkeys(os.pathsep.join(paths).split(os.pathsep))
    )
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.preload"])
    with ProcessPoolExecutor(at_once, context, max_tasks_per_child=1) as pool:
        futures = [pool.submit(function, *args, **kwargs) for function, args, kwargs in calls]
    for error in filter(None, (future.exception() for future in futures)):
        print(f"{type(error).__name__}: {str(error)[:300]}", file=sys.stderr)
    return [None if future.exception() else future.result() for future in futures]


def in_process(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return in_processes([(function, args, kwargs)])[0]


def for_each(jobs: Iterable[str], work: Callable[[str], None]) -> None:
    """A job whose command fails does not cost the others their turn."""
    for job in jobs:
        try:
            work(job)
        except subprocess.CalledProcessError as error:
            print_row(job, f"failed: {error}")


def rate(record: Record) -> str:
    return f"{record.rate / 1000:.1f}" if record.ok else record.status


def gib(record: Record) -> str:
    return f"{(record.peak_bytes or 0) / 2**30:.2f}" if record.ok else ""


def print_study(job: str, seconds: float, study: Run) -> Entry:
    """Also after how long it had a setting within 5% of the winner, which it gives."""
    winner, screened = study.best, sum(record.role == "screen" for record in study.records)
    assert winner is not None  # or the command would have failed
    ends = [datetime.fromisoformat(record.ended).timestamp() for record in study.records]
    near = min(
        end
        for end, record in zip(ends, study.records, strict=True)
        if ((record.study and record.study.projected_rate) or record.rate)
        >= 0.95 * winner.rate.value
    )
    times = f"{seconds:.0f} s", f"within 5% after {seconds - (time.time() - near):.0f} s"
    print_row(job, "tuned", *times, f"{screened} screenings of {len(study.records)} attempts")
    promise = f"{winner.rate.value:,.0f}", f"{(winner.peak_bytes or 0) / 2**30:.2f}"
    print_row(job, "promised", *promise, words_of(winner.record.varied))
    return winner


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
