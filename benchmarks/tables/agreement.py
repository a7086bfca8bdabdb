"""stepsweep's figures beside a plain loop's, and beside what NVML shows from outside."""

import time
from concurrent.futures import ThreadPoolExecutor

import pynvml

from benchmarks.harness import Bench, gib, in_process, print_row, rate
from benchmarks.rivals import plain_loop

_STYLES = {"eager": "false", "graphs": "reduce-overhead"}
LOOPS = [
    ("gpt2-124m", 32, 4, "eager"),
    ("llama-50m", 32, 4, "eager"),
    ("gpt2-124m", 16, 4, "graphs"),
]
TRIALS = [
    f"model={model} batch_size={size} accumulation={count} compile={_STYLES[style]} "
    "measure.seconds=2"
    for model, size, count, style in LOOPS
]


def watch_nvml(until: list[bool]) -> float:
    """The most that any one process held, in GiB."""
    pynvml.nvmlInit()
    cards = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    most = 0
    while not until:
        processes = [p for card in cards for p in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
        most = max([most, *(process.usedGpuMemory or 0 for process in processes)])
        time.sleep(0.2)
    return most / 2**30


def run(bench: Bench) -> None:
    print_row("Setting", "stepsweep", "Plain loop", "Ratio", "GiB", "NVML", "Phases / step")
    for loop, trial in zip(LOOPS, TRIALS, strict=True):
        done: list[bool] = []
        with ThreadPoolExecutor(1) as pool:
            outside = pool.submit(watch_nvml, done)
            try:
                record = bench.trial(trial)
            finally:
                done.append(True)
        plain = in_process(plain_loop.measure, *loop)
        if plain and record.seconds_per_step:
            print_row(
                loop,
                rate(record),
                f"{plain['tokens_per_second'] / 1000:.1f}",
                f"{record.rate / plain['tokens_per_second']:.3f}",
                gib(record),
                f"{outside.result():.2f}",
                f"{sum(record.phase_seconds.values()) / record.seconds_per_step:.3f}",
            )
