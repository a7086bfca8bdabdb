"""A script runs in an environment of its own, which knows nothing of stepsweep."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sweep.trial.memory import nvml
from tests.command_line import BRIEF, ROOT, records, script, sweep
from tests.guarded import guarded
from tests.script.test_real_run import results

OLDEST = ROOT / ".venv-oldest"
SHORT = (*BRIEF, "tune.repeats=1", "tune.finalists=1", "tune.max_trials=3", "compile=false")
LOOP = """
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
while True:
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
"""


@pytest.fixture
def oldest(monkeypatch):
    if not (OLDEST / "installed").exists():
        pytest.skip("needs .ci/install-oldest")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("CONDA_PREFIX", str(OLDEST))  # its torch looks for headers there
    return str(OLDEST / "bin/python")


@pytest.mark.parametrize("first", [(), ("env",)])
def test_variables_may_stand_before_the_program(tmp_path, first):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/rows.py").write_text("import os; ROWS = int(os.environ['ROWS'])")
    steps = LOOP.replace("while True", "for _ in range(2000)").replace("ones(2", "ones(ROWS")
    (tmp_path / "train.py").write_text(f"from rows import ROWS{steps}")
    command = [*first, "PYTHONPATH=lib", "ROWS={rows}", sys.executable, "train.py"]
    for kind, settings in (("grid", BRIEF), ("train", ("train",))):
        sweep(*settings, "+rows=7", f"out={kind}", "--", *command, cwd=tmp_path)
        (record,) = records(tmp_path / kind)
        assert (record["status"], record["facts"]["samples_per_step"]) == ("ok", 7)


@pytest.mark.parametrize(
    ("name", "arguments", "setting"),
    [
        ("language", "--steps 400 --bs {batch_size} --accum {accumulation}", "global_batch_size=8"),
        ("with_trainer", "--steps 60", "fused_loss=true"),
    ],
)
def test_the_oldest_versions_are_tuned_and_trained(oldest, tmp_path, name, arguments, setting):
    def packages():
        return subprocess.check_output([oldest, "-m", "pip", "freeze"], text=True)

    before, command = packages(), [oldest, *script(name, *arguments.split())[1:]]
    sweep("tune", *SHORT, setting, "out=run", "--", *command, cwd=tmp_path)
    measured = records(tmp_path / "run")
    assert {each["status"] for each in measured} == {"ok"}
    assert {each["environment"]["torch"][:4] for each in measured} == {"2.6."}
    assert {each["facts"]["samples_per_step"] for each in measured} == {8}
    assert "against the promised" in sweep("train", "run/best.yaml", cwd=tmp_path)
    assert packages() == before
    assert "stepsweep" not in before


@pytest.mark.slow
def test_the_oldest_trainer_is_not_given_a_size_that_adds_a_step(oldest, tmp_path):
    source = Path(script("with_trainer")[1]).read_text().replace("3999", "4001")
    source = source.replace("max_steps=options.steps", "lr_scheduler_type='constant'")
    (tmp_path / "train.py").write_text(source)
    output = sweep("tune", *SHORT, "out=run", "--", oldest, "train.py", cwd=tmp_path)
    assert "held at 2" in output and "1,503 steps here, and 1,500 at the start" in output


def test_the_oldest_trainers_accelerator_is_told_of_the_precision(oldest, tmp_path):
    """On a GPU, nothing else turns autocast on."""
    source = Path(script("with_trainer")[1]).read_text()
    (tmp_path / "train.py").write_text(f"{source}print('in', trainer.accelerator.mixed_precision)")
    command = oldest, "train.py", "--steps", "4"
    assert "in bf16\n" in sweep("train", "precision=bf16", "--", *command, cwd=tmp_path)
    earlier = "import accelerate; accelerate.Accelerator(cpu=True)\ntrainer = "
    (tmp_path / "train.py").write_text(source.replace("trainer = ", earlier))
    output = sweep("train", "precision=bf16", "--", *command, cwd=tmp_path, status=2)
    assert "keeps mixed_precision=no" in output


def test_the_oldest_compiler_notices_an_unfrozen_layer(oldest, tmp_path):
    command = [oldest, *script("late", "images")[1:]]
    plain = results(subprocess.check_output(command, text=True))
    compiled = results(sweep("train", "compile=true", "--", *command, cwd=tmp_path))
    assert plain
    assert compiled == pytest.approx(plain, abs=3e-4)


def test_the_oldest_pathlib_is_guarded(oldest, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("kept")
    code = (
        "from pathlib import Path; Path('a').write_text('new'); Path('b').unlink()\n"
        "print(Path('a').read_text(), Path('b').exists())"
    )
    assert guarded([oldest, "-c", code], tmp_path, "none") == "new False\n"
    assert [(tmp_path / name).read_text() for name in "ab"] == ["kept", "kept"]


def test_nothing_of_ours_is_importable_and_none_of_our_processes_has_torch(oldest, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/sweep.py").write_text("WHOSE = 'its own'")
    (tmp_path / "project/train.py").write_text(
        f"""
import importlib.util, os, pathlib, sweep
assert sweep.WHOSE == "its own"
assert not any(map(importlib.util.find_spec, ["hydra", "pydantic", "optuna", "conf", "analysis"]))
process = os.getppid()
for _ in ("worker", "fork server", "coordinator"):
    assert "libtorch" not in pathlib.Path(f"/proc/{{process}}/maps").read_text()
    process = int(pathlib.Path(f"/proc/{{process}}/stat").read_text().split()[3])
{LOOP}"""
    )
    assert "A step has 2 samples" in sweep(*BRIEF, "--", oldest, "project/train.py", cwd=tmp_path)


@pytest.mark.parametrize(
    ("files", "code", "message"),
    [
        ({"torch.py": "__version__ = '2.5.1+cu121'"}, "import torch", "torch 2.5.1+cu121, and"),
        (
            {"transformers/__init__.py": "__version__ = '4.46.3'"}
            | {"transformers/trainer.py": "class Trainer: ..."},
            "from transformers.trainer import Trainer; print('imported'); Trainer()",
            "transformers 4.46.3, and stepsweep needs 4.51 or later.",
        ),
    ],
)
def test_a_library_below_the_floor_is_named(command, tmp_path, files, code, message):
    for name, text in (files | {"train.py": code}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    words = (*BRIEF, f"out={tmp_path}/run", "--", sys.executable, tmp_path / "train.py")
    assert message in command(*words, status=2)


def test_a_python_below_the_floor_is_named_but_may_run_a_tool(tmp_path):
    found = [*Path.home().glob(".pyenv/versions/3.9*/bin/python"), shutil.which("python3.9")]
    if not (old := found[0]):
        pytest.skip("needs Python 3.9")
    output = sweep(*BRIEF, "--", old, "-c", "import torch", cwd=tmp_path, status=2)
    assert "is Python 3.9, and stepsweep needs 3.10 or later." in output
    assert "a tool" in sweep("train", "--", old, "-c", "print('a tool')", cwd=tmp_path)


def install(folder, version):
    """A stand-in for a library whose version a record notes."""
    shutil.rmtree(folder, ignore_errors=True)
    for name in ("peft/__init__.py", f"peft-{version}.dist-info/METADATA"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(f"__version__ = '{version}'")


def test_a_resume_notices_other_versions(command, tmp_path):
    for name, version in (("first", "1.0"), ("second", "2.0")):
        install(tmp_path / name, version)
    (tmp_path / "active").symlink_to("first")
    code = f"import os, sys; sys.path.insert(0, os.path.realpath('{tmp_path}/active')); import peft"
    words = (*BRIEF, f"out={tmp_path}/run", "--", sys.executable, "-c", code + LOOP)
    command(*words)

    (tmp_path / "active").unlink()
    (tmp_path / "active").symlink_to("second")
    assert "peft was 1.0 and is 2.0" in command("repeats=2", *words, status=2)
    install(tmp_path / "first", "1.1")
    assert "peft 1.0 is no longer installed" in command(*words, status=2)
    assert len(records(tmp_path / "run")) == 1


@pytest.mark.parametrize(
    ("variable", "uuids"),
    [(None, "aa ab"), ("1", "ab"), ("1,0", "ab aa"), ("GPU-ab", "ab"), ("0,7,1", "aa"), ("", "")],
)
def test_a_scripts_gpus_are_found_without_torch(monkeypatch, variable, uuids):
    monkeypatch.setattr(nvml, "_cards", lambda: [{"uuid": "aa"}, {"uuid": "ab"}])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert [each["uuid"] for each in nvml.visible_gpus()] == uuids.split()


@pytest.mark.gpu
def test_the_driver_and_torch_see_the_same_gpus(launcher):
    assert nvml.visible_gpus() == [
        {"name": each["name"], "uuid": each["uuid"]} for each in launcher.probe()["gpus"]
    ]


def test_a_library_without_bytecode_is_compiled_once_for_each_version(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(packages := tmp_path / "site-packages"))
    packages.mkdir()
    as_hooks_do = "__loader__.source_to_code(data=b'', path='hooked.py')"
    source = f"from library import ROWS; {as_hooks_do}{LOOP}".replace("(2,", "(ROWS,")
    (tmp_path / "train.py").write_text(source)
    seen = []
    for number, rows in enumerate((3, 3, 5)):
        (packages / "library.py").write_text(f"ROWS = {rows}; ROWS is 1")  # the compiler warns
        sweep(*BRIEF, f"out={number}-run", "--", sys.executable, "train.py", cwd=tmp_path)
        (record,), log = records(run := tmp_path / f"{number}-run"), run / "trials/0000-1.log"
        seen.append((record["facts"]["samples_per_step"], "SyntaxWarning" in log.read_text()))
    assert seen == [(3, True), (3, False), (5, True)]
    assert [each.name for each in packages.iterdir()] == ["library.py"]
