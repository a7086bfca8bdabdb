"""Python runs this before the user's script. It loads stepsweep, and then the user's own."""

import importlib.machinery
import importlib.util
import os
import sys
import traceback

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.normpath(os.path.join(_HERE, "../.."))
_OLDEST_PYTHON = (3, 10)


def _load(spec: importlib.machinery.ModuleSpec) -> None:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    assert spec.loader is not None
    spec.loader.exec_module(module)


def _boot() -> None:
    if sys.version_info < _OLDEST_PYTHON:
        raise RuntimeError(f"stepsweep needs Python 3.10 or later, and {sys.executable} is older")
    # By its file, so that the script runs the very stepsweep that started it.
    spec = importlib.util.spec_from_file_location("sweep", os.path.join(_PACKAGE, "__init__.py"))
    assert spec is not None
    _load(spec)
    importlib.import_module("sweep.script.boot").boot()


sys.path[:] = [path for path in sys.path if path != _HERE]
# A program that outlives the run finds the scratch folder gone, and runs as it always does.
if os.path.isdir(os.environ.get("STEPSWEEP_SCRATCH", "")):
    try:
        _boot()
    except Exception:  # Python would only print it, and run the script unguarded
        traceback.print_exc()
        os._exit(1)
if _theirs := importlib.machinery.PathFinder.find_spec("sitecustomize"):
    _load(_theirs)
