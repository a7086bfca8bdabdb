"""Run code as a trial would, under each kind of guard, without a study around it."""

import functools
import json
import os
import subprocess
import sys
import tempfile

import pytest

from tests.command_line import ROOT, SCRIPT_PYTHON
from tests.limited_kernel import CANNOT, USER

KERNELS = ("redirect", "deny", "none")
_PARENT = """
import json, os, sys, types
from sweep.catalog.script import Script
from sweep.launch.scratch import scratch_folder
from sweep.script.guard.launch import Guard
from sweep.script.parent.reports import SITE, leave_order
from sweep.trial.order import WorkOrder
if os.environ.get("FIRST_LANDLOCK"):  # as on Linux 5.15, where no file may change its folder
    from sweep.script.guard import landlock
    landlock._REFER = 0
words, allow = json.loads(sys.argv[1])
with scratch_folder() as scratch:
    spec = types.SimpleNamespace(script=Script(command=words))
    leave_order(WorkOrder(kind="trial", configs=({},), scratch=str(scratch)), spec)
    variables = {"PYTHONPATH": SITE, "STEPSWEEP_SCRATCH": str(scratch)}
    guard = Guard(scratch, allow, os.environ | variables)
    status = guard.start(words).wait()
    guard.finish()
    print(guard.advice("", "") if status else "", end="")
sys.exit(status)
"""
_WHICH = "import os; print(open(os.environ['STEPSWEEP_SCRATCH'] + '/guard.json').read())"


def as_on(kernel, who, *words):
    return [sys.executable, str(ROOT / "tests/limited_kernel.py"), kernel, who, *map(str, words)]


def _run(words, folder, kernel, who, allow, variables):
    command = as_on(kernel, who, sys.executable, "-c", _PARENT, json.dumps([words, allow]))
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=folder, env=os.environ | variables, **output)


@functools.cache
def _has(kernel, who):
    with tempfile.TemporaryDirectory() as folder:
        if who == "user" and not os.geteuid():
            os.chown(folder, USER, USER)
        variables = dict.fromkeys(("TMPDIR", "HOME", "XDG_CACHE_HOME"), folder)
        variables["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled"
        done = _run([sys.executable, "-c", _WHICH], folder, kernel, who, [], variables)
    assert done.returncode in (0, CANNOT), done.stdout
    return done.returncode == 0 and json.loads(done.stdout)[0] == kernel


def needs(kernel, who="root"):
    if not _has(kernel, who):
        pytest.skip(f"needs a kernel that can {kernel} writes for {who}")


def guarded(code, folder, kernel=None, who="root", *, allow=(), status=0, **variables):
    """All that it printed. `code` is Python, or a command's words. No kernel: the best there is."""
    if kernel:
        needs(kernel, who)
    words = [SCRIPT_PYTHON, "-c", code] if isinstance(code, str) else code
    done = _run(words, folder, kernel or "redirect", who, allow, variables)
    assert done.returncode == status, done.stdout
    return done.stdout
