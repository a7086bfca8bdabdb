"""Measure which settings train a model fastest without running out of memory.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweep.api import Result, load, run, tune
    from sweep.base.errors import BadInput, RunError, Unsupported
    from sweep.commands.apply import apply
    from sweep.loop.models.workload import Workload
    from sweep.speed.update.setup import Setup

__all__ = [
    "BadInput",
    "Result",
    "RunError",
    "Setup",
    "Unsupported",
    "Workload",
    "apply",
    "load",
    "run",
    "tune",
]
__version__ = "0.2.0"

# A wheel holds `conf` and `analysis` inside this package. In a checkout they sit beside it.
if not (Path(__file__).parent / "conf").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

_HOMES = {
    "sweep.api": ("Result", "load", "run", "tune"),
    "sweep.base.errors": ("BadInput", "RunError", "Unsupported"),
    "sweep.speed.update.setup": ("Setup",),
    "sweep.commands.apply": ("apply",),
    "sweep.loop.models.workload": ("Workload",),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `import sweep` never imports torch."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'sweep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
