"""Our settings never end a run that the untouched script would finish."""

import re
import subprocess
import sys

import pytest

from tests.command_line import script, sweep


def results(output):
    return {name: float(value) for name, value in re.findall(r"result (\w+) (\S+)", output)}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("images", "channels_last=true optimizer.fused=true"),
        ("images", "channels_last=true compile=true"),
        ("language", "fused_loss=true activation_checkpointing=true attention=flash"),
    ],
)
def test_what_a_script_does_late_gives_the_untouched_results(tmp_path, kind, settings):
    plain = subprocess.run(script("late", kind), capture_output=True, text=True, check=True)
    output = sweep("train", *settings.split(), "--", *script("late", kind), cwd=tmp_path)
    assert len(expected := results(plain.stdout)) > 3
    assert results(output) == pytest.approx(expected, abs=3e-4)


def test_a_failed_run_names_its_settings_and_the_way_without_them(tmp_path):
    (tmp_path / "train.py").write_text("raise KeyError")
    words = ("channels_last=true", "batch_size=4", "--", sys.executable, "train.py", "{batch_size}")
    output = sweep("train", *words, cwd=tmp_path, status=1)
    assert "These settings were in place: channels_last=true." in output
    assert "channels_last=script" in output
    assert f"{sys.executable} train.py 4" in output
