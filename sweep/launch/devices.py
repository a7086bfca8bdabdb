"""Which of the machine's devices a run uses."""

from dataclasses import dataclass
from typing import Any

from sweep.base.errors import BadInput
from sweep.catalog.spec import TrialSpec


@dataclass(frozen=True)
class Device:
    name: str  # as torch calls it, such as "cuda:0"
    lock: str  # its lock's name: the same in every process, whatever CUDA_VISIBLE_DEVICES says
    card: str  # the model of the GPU or CPU
    total_bytes: int | None = None


def usable_devices(spec: TrialSpec, machine: dict[str, Any]) -> list[Device]:
    gpus = [
        Device(f"cuda:{index}", f"GPU-{gpu['uuid']}", gpu["name"], gpu.get("bytes"))
        for index, gpu in enumerate(machine["gpus"])
    ]
    if spec.device != "cpu" and (problem := machine.get("gpu_problem")):
        raise BadInput(f"The GPU cannot be used. {problem} For the CPU, add device=cpu.")
    if spec.device == "cpu" or (spec.device == "auto" and not gpus and spec.devices is None):
        return [Device("cpu", "cpu", machine["cpu"])]
    if spec.devices == "all":
        key, indices = "devices=all", list(range(max(1, len(gpus))))
    elif spec.devices is not None:
        key, indices = f"devices={list(spec.devices)}", list(dict.fromkeys(spec.devices))
    elif ":" in spec.device:
        key, indices = f"device={spec.device}", [int(spec.device.partition(":")[2])]
    else:  # one trial at a time, on as many GPUs as it needs
        key = f"device={spec.device}"
        indices = list(range(max(1, min(len(gpus), spec.parallel.world_size))))
    if not indices or max(indices) >= len(gpus):
        seen_by = f"torch {machine['torch']}" if "torch" in machine else "NVIDIA's driver"
        raise BadInput(
            f"{key}, but {seen_by} sees {len(gpus)} GPUs here; "
            "check CUDA_VISIBLE_DEVICES, or use device=cpu."
        )
    return [gpus[index] for index in indices]


def claim(devices: list[Device], busy: set[Device], ranks: int) -> list[Device] | None:
    """A device for each rank, all of one kind, or None if they are not free now."""
    free = [device for device in devices if device not in busy]
    if free and free[0].name == "cpu":
        return free * ranks  # all ranks share the one CPU
    for card in dict.fromkeys(device.card for device in free):
        alike = [device for device in free if device.card == card]
        if len(alike) >= ranks:
            return alike[:ranks]
    return None
