"""Python runs this before the user's script. It loads stepsweep, and then the user's own.

stepsweep is loaded under a private name, so a module of the script's that is called `sweep` stays
its own. Pythons that are too old for the rest must be able to run this file.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
import traceback
from types import CodeType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.normpath(os.path.join(_HERE, "../.."))
_SCRATCH = os.environ.get("STEPSWEEP_SCRATCH", "")
_PREFIX = "_step"
_NAME = _PREFIX + "sweep"
_OLDEST_PYTHON = (3, 10)
_EXIT_REFUSED = 2


def _renamed(code: CodeType) -> CodeType:
    """With each `import sweep...` in it turned to the private name."""
    names = (_PREFIX * (name.partition(".")[0] == "sweep") + name for name in code.co_names)
    inner = (_renamed(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_names=tuple(names), co_consts=tuple(inner))


class _Renaming(importlib.machinery.SourceFileLoader):
    """It finds and loads our own modules."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name == _NAME:
            file = os.path.join(_PACKAGE, "__init__.py")
            return importlib.util.spec_from_file_location(name, file, loader=cls(name, file))
        if not name.startswith(_NAME + "."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def get_code(self, fullname: str) -> Any:
        code = super().get_code(fullname)
        return code and _renamed(code)


class _TooOld:
    """An old Python may still run a launcher or a tool, so it is refused only if it needs torch."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> None:
        if name == "torch":
            cls.refuse()

    @staticmethod
    def refuse() -> None:
        found, needed = (".".join(map(str, v[:2])) for v in (sys.version_info, _OLDEST_PYTHON))
        message = f"{sys.executable} is Python {found}, and stepsweep needs {needed} or later."
        fields = {"status": "error", "message": message, "bad_input": True}
        with open(os.path.join(_SCRATCH, "events", "0", "old.jsonl"), "a") as events:
            print(json.dumps(fields), file=events)
        os._exit(_EXIT_REFUSED)


def _would_be_unguarded() -> bool:
    """Whether this is a trial in which only our Python code could guard the user's files."""
    if not os.path.exists(os.path.join(_SCRATCH, "guard.json")):
        return False
    with open(os.path.join(_SCRATCH, "guard.json")) as rules:
        return bool(json.load(rules)[0] == "none")


def _boot() -> None:
    if sys.version_info >= _OLDEST_PYTHON:
        sys.meta_path.insert(0, _Renaming)
        importlib.import_module(_NAME + ".script.boot").boot()
    elif _would_be_unguarded():
        _TooOld.refuse()
    else:
        sys.meta_path.insert(0, _TooOld)


sys.path[:] = [path for path in sys.path if path != _HERE]
# A program that outlives the run finds the scratch folder gone, and runs as it always does.
if os.path.isdir(_SCRATCH):
    try:
        _boot()
    except Exception:  # Python would only print it, and run the script unguarded
        traceback.print_exc()
        os._exit(1)
_theirs = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _theirs and _theirs.loader:
    sys.modules[_theirs.name] = importlib.util.module_from_spec(_theirs)
    _theirs.loader.exec_module(sys.modules[_theirs.name])
