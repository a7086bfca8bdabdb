"""The guard's part in each of the script's Pythons."""

from pathlib import Path

from sweep.script.guard.downloads import note_downloads
from sweep.script.guard.hub import answer_uploads
from sweep.script.guard.network import keep_requests_in
from sweep.script.guard.opening import PastTheOverlays, patch_open
from sweep.script.guard.remote_files import keep_remote_files
from sweep.script.guard.renames import allow_every_rename
from sweep.script.guard.rules import Rules
from sweep.script.guard.trackers import turn_off_trackers


def install(scratch: Path) -> None:
    rules = Rules.load(scratch)
    if rules.kernel == "redirect":
        direct = PastTheOverlays(scratch)
        patch_open(scratch, rules, direct.unchanged, direct.open)
    else:
        _redirect_in_python(scratch, rules)
    allow_every_rename()
    note_downloads(scratch)
    keep_requests_in(scratch, rules)
    keep_remote_files(scratch, rules)
    answer_uploads()
    turn_off_trackers(scratch)


def _redirect_in_python(scratch: Path, rules: Rules) -> None:
    from sweep.script.guard.patched import files, libraries, programs
    from sweep.script.guard.patched.overlay import Overlay

    overlay = Overlay(str(scratch), rules.real_paths)
    patch_open(scratch, rules, overlay.touched.if_untouched, files.redirect_files(overlay))
    libraries.redirect_libraries(overlay)
    if rules.kernel == "none" and not rules.allows_programs:
        programs.refuse_programs()
