"""Tune models that are not decoders from a cold compile cache, beside plain loops.

python -m benchmarks other_models E vit convnext bert whisper unet small jpeg

`small` is ResNet-18 at 32 pixels. `jpeg` tunes the loader for a folder of JPEGs. Rates are samples
a second. These need timm, and `unet` needs diffusers.
"""

import itertools
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import (
    Bench,
    empty_compile_cache,
    for_each,
    in_process,
    in_processes,
    open_bench,
    parse_options,
    print_row,
    print_study,
)
from benchmarks.rivals import plain_models
from benchmarks.rivals.plain_models import classifier

_WHISPER = ",".join(f"{key}:{value}" for key, value in plain_models.WHISPER_SMALL.items())
_HF, _CAP = "model=hf model.config={{model_type:{}}}", "memory_cap=24GiB"
# For each model: its overrides, the plain loop's model, and that loop's batch and accumulation.
_MODELS = {
    "E": ("model=timm model.name=resnet50", partial(classifier, "resnet50"), 256, 4),
    "vit": (
        "model=timm model.name=vit_base_patch16_224",
        partial(classifier, "vit_base_patch16_224"),
        128,
        4,
    ),
    "convnext": (
        "model=timm model.name=convnext_tiny",
        partial(classifier, "convnext_tiny"),
        128,
        4,
    ),
    "bert": (_HF.format("bert"), plain_models.bert, 32, 8),
    "whisper": (_HF.format(f"whisper,{_WHISPER}"), plain_models.whisper, 16, 4),
    "unet": (
        f"model=custom model.factory={plain_models.__file__}:unet_workload",
        plain_models.unet,
        64,
        4,
    ),
}
_SMALL = "model=timm model.name=resnet18 model.image_size=32 batch_size=128 accumulation=1"
_FIXED = "batch_size=64 accumulation=1 compile=false channels_last=true cudnn_benchmark=false"
_CLASSES, _IMAGES_EACH = 10, 400
_COMPILED_TOGETHER = 4  # so many of the plain loops share one card


def plain_loops(names: list[str]) -> None:
    """They first run side by side, only to fill the compile cache. Then each is timed alone."""
    compiled = itertools.product(names, [False, True])
    calls = [(plain_models.measure, (*_MODELS[n][1:], "default", on), {}) for n, on in compiled]
    in_processes(calls, at_once=_COMPILED_TOGETHER)
    for name, mode, switches in itertools.product(names, [None, "default"], [False, True]):
        rate = in_process(plain_models.measure, *_MODELS[name][1:], mode, switches)
        print_row(name, f"plain, compiled={bool(mode)}, switches={switches}", f"{rate or 0:,.0f}")


def study(bench: Bench, name: str) -> None:
    overrides, _, size, count = _MODELS[name]
    job = f"{overrides} global_batch_size={size * count} {_CAP}"
    winner = print_study(name, *bench.tune(name, job))
    print_row(name, "the winner", f"{winner.rate_in('samples'):,.0f}")


def small(bench: Bench) -> None:
    print_study("small", *bench.tune("small", _SMALL))
    build = partial(classifier, "resnet18", 32)
    rate = in_process(plain_models.measure, build, 128, 1, "reduce-overhead", True)
    print_row("small", "plain, reduce-overhead", f"{rate or 0:,.0f}")


def write_jpegs(folder: Path) -> None:
    """Smooth noise, of about the pixels and bytes of ImageNet's pictures."""
    generator = np.random.default_rng(0)
    for label in range(_CLASSES):
        (own := folder / str(label)).mkdir()
        coarse = Image.fromarray(generator.integers(256, size=(120, 160, 3), dtype=np.uint8))
        coarse.resize((500, 375)).save(own / "0.jpg", quality=90)
        for number in range(1, _IMAGES_EACH):
            os.link(own / "0.jpg", own / f"{number}.jpg")


def jpeg(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder))
        job = f"model=timm model.name=resnet18 data=images data.path={folder} {_FIXED}"
        print_study("jpeg", *bench.tune("jpeg", job))
        cores = len(os.sched_getaffinity(0))
        for workers in sorted({cores * 3 // 4, cores - 2, cores - 1, cores}):
            record = bench.trial(f"{job} data.workers={workers} measure.seconds=6")
            print_row("jpeg", f"data.workers={workers}", f"{record.rate:,.0f}")


def main() -> None:
    others = {"small": small, "jpeg": jpeg}
    options = parse_options(__doc__, [*_MODELS, *others])
    with empty_compile_cache() as empty, open_bench(options.out) as bench:
        plain_loops([name for name in options.names if name in _MODELS])

        def run(name: str) -> None:
            empty()
            others.get(name, partial(study, name=name))(bench)

        for_each(options.names, run)
