"""The hardware and software that a figure was measured on."""

import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

import sweep
from sweep.worker.nvml import Nvml

_PACKAGES = ("transformers", "timm", "peft", "torchao", "triton")
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "OMP_NUM_THREADS")


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe_machine() -> dict[str, Any]:
    """This creates no CUDA context, so it disturbs nobody's timing."""
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "cpu": cpu_name(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "gpus": [
            {"name": card.name, "uuid": str(card.uuid), "bytes": card.total_memory}
            for card in cards
        ],
    }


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
            "driver": Nvml(str(card.uuid)).driver(),
        }
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    variables = {name: os.environ.get(name) for name in _VARIABLES}
    return environment | {name: value for name, value in (loaded | variables).items() if value}
