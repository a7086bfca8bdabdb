"""The hardware and software that a figure was measured on."""

import os
import platform
import shlex
import sys
from pathlib import Path
from typing import Any

import torch

import sweep
from sweep.base.host import cpu_name
from sweep.trial.memory.nvml import driver_version

_PACKAGES = (
    *("transformers", "timm", "peft", "torchao", "triton", "trl", "accelerate", "lightning"),
    *("pytorch_lightning", "bitsandbytes", "torchvision", "diffusers"),
)
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "OMP_NUM_THREADS")
_LEAST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
_CUDA_12_WHEELS = "https://download.pytorch.org/whl/cu126"  # PyTorch builds these up to 2.14


def describe_machine() -> dict[str, Any]:
    """This creates no CUDA context, so it disturbs nobody's timing."""
    cards, problem = [], None
    try:
        cards = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
    except RuntimeError as error:  # the count comes from NVML, which works with any driver
        problem = _driver_advice() or str(error).partition("\n")[0]
    return {
        "cpu": cpu_name(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "gpus": [
            {"name": card.name, "uuid": str(card.uuid), "bytes": card.total_memory}
            for card in cards
        ],
        "gpu_problem": problem,
    }


def _driver_advice() -> str | None:
    """What to do, if the driver is too old for this torch."""
    driver, cuda = driver_version(), int((torch.version.cuda or "0").partition(".")[0])
    has = int(driver.partition(".")[0]) if driver else None
    if has is None or has >= _LEAST_DRIVERS.get(cuda, 0):
        return None
    advice = (
        f"torch {torch.__version__} needs NVIDIA's driver {_LEAST_DRIVERS[cuda]} or later, and "
        f"this machine has {driver}. Update the driver"
    )
    if has < _LEAST_DRIVERS[12]:
        return f"{advice}."
    version = torch.__version__.partition("+")[0]
    install = f"{shlex.quote(sys.executable)} -m pip install torch=={version}+cu126"
    return f"{advice}, or run `{install} --extra-index-url {_CUDA_12_WHEELS}`."


def describe_environment(device: torch.device) -> dict[str, Any]:
    environment: dict[str, Any] = {
        "device": cpu_name(),
        "device_type": device.type,
        "cpu": cpu_name(),
        "threads": torch.get_num_threads(),
        "platform": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "stepsweep": sweep.__version__,
        "torch": str(torch.__version__),
    }
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        environment |= {
            "device": card.name,
            "cuda": torch.version.cuda,
            "driver": driver_version(),
        }
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    variables = {name: os.environ.get(name) for name in _VARIABLES}
    return environment | {name: value for name, value in (loaded | variables).items() if value}


def package_files() -> list[str]:
    """For torch and each loaded library, a file that goes when another version is installed."""
    files = {
        name: getattr(sys.modules.get(name), "__file__", None) for name in ("torch", *_PACKAGES)
    }
    return [
        str(found)
        for name, file in files.items()
        for found in (Path(file).parent.parent.glob(f"{name}-*.dist-info/METADATA") if file else ())
    ]
