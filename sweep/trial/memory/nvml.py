"""What the driver knows about a GPU. Every answer is None where NVML is missing or declines."""

import contextlib
import functools
import importlib.util
import os
import sys
from typing import Any

# Reaching the power limit is how a busy GPU normally runs, so it is not listed.
_SLOWDOWNS = {0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "the power brake"}
FILE_VARIABLE = "STEPSWEEP_NVML"
Usage = tuple[list[int], int | None]  # the ids of the processes on a GPU, and its used bytes


def library_file() -> str:
    """A script's Python may lack the package, so it is told where our one file of it is."""
    found = importlib.util.find_spec("pynvml")
    return os.environ.get(FILE_VARIABLE) or (found and found.origin) or ""


@functools.cache
def _library() -> Any:
    spec: Any = importlib.util.spec_from_file_location("_stepsweep_nvml", library_file())
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.nvmlInit()
    return module


class Nvml:
    def __init__(self, uuid: str) -> None:
        """By UUID, since NVML's order ignores CUDA_VISIBLE_DEVICES and may differ from CUDA's."""
        self._handle = None
        with contextlib.suppress(Exception):  # no package, no library, no driver or no permission
            self._library = _library()
            self._handle = self._library.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def _ask(self, query: str) -> Any:
        if self._handle is None:
            return None
        try:
            return getattr(self._library, query)(self._handle)
        except (self._library.NVMLError, AttributeError):
            return None

    def process_bytes(self) -> dict[int, int | None] | None:
        """Memory by process id. In a container the ids may be the host's."""
        processes = self._ask("nvmlDeviceGetComputeRunningProcesses")
        return None if processes is None else {p.pid: p.usedGpuMemory for p in processes}

    def used_bytes(self) -> int | None:
        memory = self._ask("nvmlDeviceGetMemoryInfo")
        return None if memory is None else int(memory.used)

    def usage(self) -> Usage:
        return list(self.process_bytes() or ()), self.used_bytes()

    def joules(self) -> float | None:
        millijoules = self._ask("nvmlDeviceGetTotalEnergyConsumption")
        return None if millijoules is None else millijoules / 1000

    def slowdowns(self) -> set[str]:
        reasons = self._ask("nvmlDeviceGetCurrentClocksEventReasons")
        if reasons is None:  # drivers before 535 have only the name that is now deprecated
            reasons = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons") or 0
        return {name for bit, name in _SLOWDOWNS.items() if reasons & bit}


def driver_version() -> str | None:
    try:
        return str(_library().nvmlSystemGetDriverVersion())
    except Exception:  # no package, no library, no driver or no permission
        return None


def _cards() -> list[dict[str, Any]]:
    """In the order of their bus ids."""
    try:
        pynvml = _library()
        return [
            {
                "name": pynvml.nvmlDeviceGetName(handle),
                "uuid": pynvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-"),
            }
            for handle in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        ]
    except Exception:  # no package, no library, no driver or no permission
        return []


def every_gpu() -> dict[str, Usage]:
    """The usage of each GPU, by its UUID."""
    return {card["uuid"]: Nvml(card["uuid"]).usage() for card in _cards()}


def visible_gpus() -> list[dict[str, Any]]:
    """The name and UUID of each GPU in CUDA_VISIBLE_DEVICES. As in CUDA, a bad entry ends it."""
    cards, entries = _cards(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if entries is None:
        return cards
    visible = []
    for entry in map(str.strip, entries.split(",")):
        if entry.isdigit():
            named = cards[int(entry) :]
        elif entry.startswith("MIG-"):
            named = [card | {"uuid": entry} for card in cards]
        else:
            named = [card for card in cards if entry and f"GPU-{card['uuid']}".startswith(entry)]
        if not named:
            break
        visible.append(named[0])
    return visible
