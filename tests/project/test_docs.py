"""The docs say what the product does."""

import os
import re
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from huggingface_hub import constants, try_to_load_from_cache

from sweep.records.record import Status
from tests.command_line import ROOT
from tests.project.test_packaging import installed, wheel_in

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks_of(name):
    """A page's code, by its language."""
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)
    return {kind: "".join(text for k, text in blocks if k == kind) for kind, _ in blocks}


def run_shell(script, folder, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | variables | {"PATH": path}
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, env=environment, text=True)


def test_the_tutorial_and_the_readme_run_as_written_from_a_wheel(tmp_path):
    tutorial, readme = blocks_of("tutorial.md")["sh"], blocks_of("../README.md")["sh"]
    commands = re.findall(r"^sweep (?:.*\\\n)*.*", readme, re.MULTILINE)
    assert len(commands) == 2 and all(each in tutorial for each in commands)
    shutil.copytree(ROOT / "examples", (home := tmp_path / "home") / "examples")
    environment = installed(wheel_in(tmp_path), site := tmp_path / "site")
    output = run_shell(f"PATH={site}/bin:$PATH\n{tutorial}", home, **environment)
    assert "Proof: the same over" in output and "against the promised" in output
    assert (home / "outputs/model.pt").exists()


def test_every_status_and_warning_has_a_row():
    source = "".join(path.read_text() for path in ROOT.glob("sweep/**/*.py"))
    warnings = set(re.findall(r'(?:\.warn\(\s*|warnings(?:\[| \| \{|=\{))"(\w+)"', source))
    warnings |= set(re.findall(r'return \{"(\w+)": f"', source))
    listed = set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/statuses.md").read_text(), re.M))
    assert listed == warnings | set(typing.get_args(Status))


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_a_chat_file_becomes_an_adapter_as_the_manual_says(tmp_path):
    if not try_to_load_from_cache(CHAT_MODEL, "model.safetensors"):
        pytest.skip(f"needs `hf download {CHAT_MODEL}`")
    page = blocks_of("fine-tuning.md")
    (tmp_path / "chats.jsonl").write_text(page["json"])
    (tmp_path / "load.py").write_text(page["python"])
    output = run_shell(page["sh"] + "python load.py", tmp_path, HF_HUB_CACHE=constants.HF_HUB_CACHE)
    assert "One epoch" in output
    assert "assistant\nI am Pip, a teapot.<|im_end|>" in output
