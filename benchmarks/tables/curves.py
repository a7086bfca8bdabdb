"""Loss curves in bf16, bf16-true and fp8, on the bytes of Python's standard library."""

import json
import statistics
import sysconfig
from pathlib import Path

from benchmarks.harness import Bench, print_row
from sweep.analysis.plots.canvas import COLOURS, finish, new_axes, style

_RUN = (
    "model=hf model.config={model_type:llama,num_hidden_layers:4,hidden_size:1024,"
    "intermediate_size:4096,num_attention_heads:16,vocab_size:256} seq_len=512 batch_size=32 "
    "data=tokens data.dtype=uint8 scheduler=cosine scheduler.warmup_steps=20 train.steps=200 "
    "train.eval_every=200 train.checkpoint_every=null"
)
TRIALS: list[str] = []


def run(bench: Bench) -> None:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    data = bench.folder / "stdlib.bin"
    data.write_bytes(b"".join(path.read_bytes() for path in sources))
    print_row("precision", "Mean loss of the last 20 steps", "Held-out loss")
    with style():
        axes = new_axes("Step", "Training loss (nats a byte)", height=3.2)
        for precision, colour in zip(("bf16", "bf16-true", "fp8"), COLOURS, strict=False):
            folder = bench.train(precision, f"{_RUN} data.path={data} precision={precision}")
            lines = [
                json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()
            ]
            losses = [line["loss"] for line in lines]
            axes.plot(range(1, len(losses) + 1), losses, color=colour, label=precision, linewidth=1)
            print_row(
                precision, f"{statistics.fmean(losses[-20:]):.3f}", f"{lines[-1]['eval_loss']:.3f}"
            )
        plot = finish(axes, "precision", "The same run in three precisions")
    (bench.folder / "precision.png").write_bytes(plot.png)
