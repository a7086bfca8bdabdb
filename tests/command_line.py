"""Overrides that the tests share, and the command line as a user runs it."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil

ROOT = Path(__file__).parents[1]
# Name another Python here to run the tests' scripts with its versions.
SCRIPT_PYTHON = os.environ.get("STEPSWEEP_SCRIPT_PYTHON", sys.executable)
BRIEF = (
    *("device=cpu", "measure.warmup_steps=1", "measure.seconds=0", "measure.block_seconds=0.01"),
    "tune.offers=false",  # they would be measured on some CPUs only
)
QUICK = (*BRIEF, "precision=fp32")
LLAMA = (
    "model=hf",
    "model.config={model_type:llama,num_hidden_layers:2,hidden_size:64,intermediate_size:128,"
    "num_attention_heads:4,num_key_value_heads:2,vocab_size:300}",
    "seq_len=32",
)
SENTENCES = ("data=jsonl", f"data.path={ROOT}/examples/sentences.jsonl", "data.tokenizer=bytes")


def workload(name, **arguments):
    """Overrides for a factory in tests/workloads.py."""
    given = [f"model.args.{key}={value}" for key, value in arguments.items()]
    return ("model=custom", f"model.factory={ROOT}/tests/workloads.py:{name}", *given)


def start(*words, **options):
    command = [sys.executable, "-m", "sweep", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes | options)


def unwrapped(output, words=()):
    """Sentences and commands that were broken to fit the terminal, each on one line again."""
    if {"--cfg", "-c"} & set(words):  # YAML is indented too
        return output
    return re.sub(r"( \\)?\n {4}(  )?(?=\S)", " ", output)


def sweep(*words, status=0, **options):
    """Run the command, check its exit status, and give all that it printed."""
    process = start(*words, **options)
    output = unwrapped("".join(process.communicate()), words)
    assert process.returncode == status, output
    return output


def rows(folder):
    return pd.read_csv(Path(folder, "results.csv"), dtype={"compile": str, "fused_loss": str})


def records(folder):
    return [
        json.loads(path.read_text()) for path in sorted(Path(folder).glob("trials/*[0-9].json"))
    ]


def write_jsonl(path, examples):
    path.write_text("".join(json.dumps(example) + "\n" for example in examples))
    return ("data=jsonl", f"data.path={path}")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def script(name, *arguments):
    """The command for one of the training scripts in tests/scripts."""
    return [SCRIPT_PYTHON, f"{ROOT}/tests/scripts/{name}.py", *map(str, arguments)]
