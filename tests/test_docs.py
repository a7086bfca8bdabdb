"""The docs say what the product does."""

import json
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

from sweep.records.record import Status
from tests.commands import ROOT


def test_the_tutorial_runs_as_written(tmp_path):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    (tmp_path / "my_model.py").write_text(next(text for kind, text in blocks if kind == "python"))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = "".join(text for kind, text in blocks if kind == "sh")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
    output = subprocess.check_output(["bash", "-ec", script], **options)
    assert output.count("against the promised") >= 2
    assert (tmp_path / "outputs/model.pt").exists()
    lines = (tmp_path / "outputs/own-trained/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["eval_loss"] < json.loads(lines[0])["loss"]
    assert (tmp_path / "outputs/own-trained/plots/loss.png").exists()


def test_every_status_and_warning_has_a_row():
    source = "".join(path.read_text() for path in ROOT.glob("sweep/**/*.py"))
    warnings = set(re.findall(r'(?:channel\.warn\(\s*|warnings\[|warnings \| \{)"(\w+)"', source))
    listed = set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/statuses.md").read_text(), re.M))
    assert listed == warnings | set(typing.get_args(Status))


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
