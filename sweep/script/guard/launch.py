"""The guard's part in the script's parent: start the script under it, and explain what it stops."""

import functools
import getpass
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sweep.base.errors import BadInput
from sweep.base.files import remove_folder
from sweep.catalog.script import starts_only_python
from sweep.script.guard.changes import new_layer
from sweep.script.guard.downloads import cache_folders, keep_downloads
from sweep.script.guard.landlock import deny_writes
from sweep.script.guard.mounts import redirect_writes
from sweep.script.guard.rules import PROGRAMS, KernelGuard, Rules, notes

_DENIED = re.compile(
    r"^.*(Permission denied|Read-only file system|readonly database|too large for defined).*$",
    re.MULTILINE,
)


class Guard:
    """`allowed` is script.allow."""

    def __init__(self, scratch: Path, allowed: Sequence[str], variables: dict[str, str]) -> None:
        self._scratch, self._variables = scratch, variables
        # The compiler would put its cache under TMPDIR, which may be the trial's own.
        cache = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        Path(variables.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))).mkdir(
            parents=True, exist_ok=True
        )
        named = [os.path.realpath(os.path.expanduser(each)) for each in allowed if _is_path(each)]
        if missing := [path for path in named if not os.path.exists(path)]:
            raise BadInput(f"script.allow names {missing[0]}, which does not exist; make it first.")
        self._rules = Rules(
            kernel="redirect",
            real_paths=[*filter(os.path.isdir, cache_folders(variables)), *named],
            hosts=[each for each in allowed if not _is_path(each)],
            allows_programs=PROGRAMS in allowed,
        )

    def start(self, words: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """Only trying shows what the kernel, a container and a security module allow together."""
        scratch, real = self._scratch, self._rules.real_paths
        start = functools.partial(self._start, words, options)
        try:
            return start("redirect", lambda: redirect_writes(scratch, real))
        except subprocess.SubprocessError:
            remove_folder(scratch / "layers")
        new_layer(scratch, "/")
        (scratch / "tmp").mkdir()
        self._variables["TMPDIR"] = str(
            scratch / "tmp"
        )  # other programs must be able to write there
        try:
            return start("deny", lambda: deny_writes([str(scratch), *real]))
        except subprocess.SubprocessError:
            if not (self._rules.allows_programs or starts_only_python(words)):
                raise BadInput(
                    f"This system cannot keep {shutil.which(words[0])} away from your files, and "
                    "each trial would run it. Give the Python command that it starts, or add "
                    f"script.allow={PROGRAMS} if it is safe to run many times."
                ) from None
        return start("none", None)

    def _start(
        self,
        words: Sequence[str],
        options: dict[str, Any],
        kernel: KernelGuard,
        enter: Callable[[], None] | None,
    ) -> subprocess.Popen[bytes]:
        self._rules = self._rules._replace(kernel=kernel)
        self._rules.save(self._scratch)
        return subprocess.Popen(words, env=self._variables, preexec_fn=enter, **options)

    def finish(self) -> None:
        keep_downloads(self._scratch, self._variables)

    def advice(self, output: str, message: str) -> str:
        """What to add to `message`, if the guard may be why the script failed."""
        advice = ""
        if (denied := [match[0].strip() for match in _DENIED.finditer(output)]) and (
            self._rules.kernel != "none"
        ):
            advice += " " if denied[-1] in message else f" Before that: {denied[-1]}."
            advice = advice.rstrip() + (
                " A trial may not change your files, and this write could not be redirected here. "
                "Leave it out of the command, or allow it for real with script.allow=[./FOLDER]."
            )
        if hosts := notes(self._scratch, "request"):
            advice += (
                f" A trial only reads from the network, so requests to {', '.join(hosts)} got an "
                f"empty answer. If the script needs them, add script.allow=[{','.join(hosts)}]."
            )
        return advice


def _is_path(entry: str) -> bool:
    return "/" in entry or entry in (".", "~")
