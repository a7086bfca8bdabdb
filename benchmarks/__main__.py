"""List the benchmarks, or run one: python -m benchmarks [NAME [ARGUMENTS...]]"""

import ast
import importlib
import sys
from pathlib import Path
from types import ModuleType

_FOLDERS = ("tuning", "tables", "accuracy", "overheads")
_FILES = {
    p.stem: p for name in _FOLDERS for p in sorted(Path(__file__).with_name(name).glob("*.py"))
}


def list_all() -> None:
    print(__doc__)
    for name, path in _FILES.items():
        about = ast.get_docstring(ast.parse(path.read_text())) or ""
        print(f"{name:15} {about.splitlines()[0]}")


def run_table(table: ModuleType) -> None:
    """All is compiled first, side by side. Then each trial is timed alone."""
    from benchmarks.harness import OUT, in_processes, open_bench  # deferred: they import torch
    from benchmarks.rivals import plain_loop

    with open_bench(OUT) as bench:
        compiled = [loop for loop in getattr(table, "LOOPS", ()) if loop[3] != "eager"]
        in_processes([(plain_loop.measure, loop, {"compile_only": True}) for loop in compiled], 3)
        bench.compile(table.TRIALS)
        table.run(bench)


def main() -> int | None:
    if len(sys.argv) < 2 or sys.argv[1] not in _FILES:
        list_all()
        return 0 if sys.argv[1:] in ([], ["--help"], ["-h"]) else 2
    path = _FILES[sys.argv.pop(1)]
    module = importlib.import_module(f"benchmarks.{path.parent.name}.{path.stem}")
    return module.main() if hasattr(module, "main") else run_table(module)


if __name__ == "__main__":
    sys.exit(main())
