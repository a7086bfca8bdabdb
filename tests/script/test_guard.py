"""A trial's writes behave as real ones for the script, and leave the real files alone."""

import contextlib
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.command_line import BRIEF, records, script, start, sweep, wait_for
from tests.guarded import KERNELS, as_on, guarded, needs
from tests.limited_kernel import USER

# Seeded operations on a few names, so that they keep meeting. Each outcome is printed.
OPERATIONS = """
import os, pathlib, random, shutil
def write(path, mode):
    with open(path, mode) as file:
        file.write(str(generator.random()))
def tree(path):
    return sorted((root, sorted(folders), sorted(files)) for root, folders, files in os.walk(path))
operations = [
    lambda a, b: write(a, "w"), lambda a, b: write(a, "a"), lambda a, b: write(a, "x"),
    lambda a, b: write(a, "r+"), lambda a, b: pathlib.Path(a).read_text(),
    lambda a, b: os.makedirs(a), lambda a, b: os.mkdir(a), lambda a, b: os.rmdir(a),
    lambda a, b: os.remove(a), lambda a, b: shutil.rmtree(a), lambda a, b: os.replace(a, b),
    lambda a, b: shutil.copy2(a, b), lambda a, b: os.truncate(a, 3),
    lambda a, b: os.symlink(b, a), lambda a, b: sorted(os.listdir(a)), lambda a, b: tree("."),
    lambda a, b: pathlib.Path(a).touch(), lambda a, b: (os.path.isdir(a), os.path.exists(a)),
]
for seed in range(40):
    generator = random.Random(seed)
    os.chdir(str(seed))
    for _ in range(40):
        a, b = ("/".join(generator.choices("abf", k=generator.randint(1, 2))) for _ in "ab")
        number = generator.randrange(len(operations))
        try:
            print(seed, number, a, b, operations[number](a, b))
        except OSError:
            print(seed, number, a, b, "failed")
    os.chdir("..")
"""


def contents(folder):
    return {
        path: (path.is_file() and path.read_bytes(), (now := path.lstat()).st_mtime_ns, now.st_mode)
        for path in folder.rglob("*")
    }


@pytest.fixture(params=["root", "user"])
def who(request):
    if request.param == "root" and os.geteuid():
        pytest.skip("needs root")
    return request.param


@pytest.fixture
def home():
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("work", "tmp"):
            Path(folder, name).mkdir()
        yield Path(folder)


def hand_over(folder, who):
    """Gives the variables with which `who` works in `folder`."""
    for path in [folder, *folder.rglob("*")] if who == "user" and not os.geteuid() else ():
        os.chown(path, USER, USER, follow_symlinks=False)
    names = {"HOME": "", "XDG_CACHE_HOME": "cache", "STEPSWEEP_LOCK_DIR": "locks", "TMPDIR": "tmp"}
    variables = {name: str(folder / part) for name, part in names.items()}
    return variables | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled")}


@pytest.mark.parametrize(
    ("kernel", "who"),
    [("redirect", "root"), ("redirect", "user"), ("deny", "root")],
    indirect=["who"],
)
def test_file_operations_have_their_real_outcomes_and_change_nothing(home, kernel, who):
    for name in ("real", "work"):
        for seed in range(40):
            folder = home / name / str(seed)
            (folder / "a/b").mkdir(parents=True)
            for file in ("f", "a/f", "a/b/f"):
                (folder / file).write_text(f"the user's {file}")
            (folder / "b").symlink_to("a/b")
    variables, before = hand_over(home, who), contents(home / "work")
    real = subprocess.check_output([sys.executable, "-c", OPERATIONS], cwd=home / "real", text=True)
    assert guarded(OPERATIONS, home / "work", kernel, who, **variables) == real
    assert contents(home / "work") == before


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_study_leaves_every_earlier_file_as_it_was(home, kernel, who):
    needs(kernel, who)
    command, earlier = script("careless"), home / "work/earlier"
    (earlier / "tree").mkdir(parents=True)
    (earlier / "moved").mkdir()
    names = re.findall(r"earlier/(\w+)[^.\w]", Path(command[1]).read_text())
    for name in {*names, "soft", "hard", "descriptor", "tree/a", "moved/a"} - {
        "tree",
        "moved",
        "elsewhere",
    }:
        (earlier / name).write_text("a week of work")
    for name in ("plain.db", "uri.db"):
        with contextlib.closing(sqlite3.connect(earlier / name)) as database, database:
            database.execute("create table runs as select 1 as id")
    if kernel != "none":
        wrapper = 'rm -rf earlier/tree/a; mkdir -p logs; "$@" native 2>&1 | tee earlier/text'
        command = ["sh", "-c", wrapper, "-", *command]
    variables, before = os.environ | hand_over(home, who), contents(home / "work")
    study = (*BRIEF, "tune.max_trials=1", "tune.repeats=1", f"out={home}/run")
    words = as_on(kernel, who, sys.executable, "-m", "sweep", "tune", *study, "--", *command)
    done = subprocess.run(words, cwd=home / "work", env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert contents(home / "work") == before
    stopped = re.findall(r"stopped (\d+)", (home / "run/trials/0000-1.log").read_text())
    assert stopped == ([] if kernel == "redirect" else ["21"])  # `cp`
    assert not list((home / "tmp").glob("stepsweep*"))


def test_a_file_may_change_its_folder_under_the_first_landlock(tmp_path):
    code = """
import os, tempfile
for folder in (".", tempfile.gettempdir()):
    os.makedirs(f"{folder}/drafts"), open(f"{folder}/drafts/a", "w").write("done")
    os.replace(f"{folder}/drafts/a", f"{folder}/a")
    print(open(f"{folder}/a").read(), os.listdir(f"{folder}/drafts"))
"""
    assert guarded(code, tmp_path, "deny", FIRST_LANDLOCK="1").split() == ["done", "[]"] * 2


def test_a_guarded_study_runs_ranks_with_workers_and_compilation(tmp_path):
    (tmp_path / "train.py").write_text("""
import os, sys, torch
from torch.utils.data import DataLoader, DistributedSampler
os.system("rm -f last.pt")
torch.distributed.init_process_group("gloo")
size, count = map(int, sys.argv[1:])
model, data = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)), torch.randn(8006, 4)
optimizer = torch.optim.SGD(model.parameters())
loader = DataLoader(data, size, sampler=DistributedSampler(data))
for number, x in enumerate(loader, start=1):
    (model(x).square().mean() / count).backward()
    if number % count == 0 or number == len(loader):
        optimizer.step(), optimizer.zero_grad()
""")
    (tmp_path / "last.pt").write_text("a week of work")
    launch = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    settings = ("compile=true", "data.workers=1", "global_batch_size=8", "out=run")
    study = ("tune", *BRIEF, "tune.max_trials=1", "tune.repeats=1", *settings)
    output = sweep(
        *study, "--", *launch, "train.py", "{batch_size}", "{accumulation}", cwd=tmp_path
    )
    assert "Proof: the same over" in output
    assert "is held" not in output
    assert (tmp_path / "last.pt").read_text() == "a week of work"


def test_a_launch_script_may_empty_its_folder_and_fill_it_again(measure_script, tmp_path):
    needs("redirect")
    (out := tmp_path / "out").mkdir()
    (out / "last.pt").write_text("a week of work")
    lines = f'set -e; rm -r {out}; mkdir {out}; cp {__file__} {out}; "$@" 2>&1 | tee {out}/log'
    before = contents(out)
    record = measure_script(["bash", "-c", lines, "-", *script("language")])
    assert record.ok, record.message
    assert contents(out) == before


def test_a_denied_write_is_named_and_can_be_allowed(tmp_path):
    needs("deny")
    (tmp_path / "logs").mkdir()
    command = ("sh", "-c", 'set -e; touch logs/begun; "$@"', "-", *script("language"))

    def run(*settings):
        words = as_on(
            "deny", "root", sys.executable, "-m", "sweep", *BRIEF, *settings, "--", *command
        )
        return subprocess.run(words, cwd=tmp_path, capture_output=True).returncode

    assert run("out=denied") == 2
    assert re.search("logs/begun.*script.allow=", records(tmp_path / "denied")[0]["message"])
    assert run("script.allow=[./logs]") == 0
    assert (tmp_path / "logs/begun").exists()


def test_without_the_kernel_no_other_program_runs_unless_it_is_allowed(tmp_path):
    code = "import os, subprocess; subprocess.run(['uname']); print(os.system('touch made'))"
    assert "does not run `touch made`" in guarded(code, tmp_path, "none")
    assert "script.allow=programs" in guarded(
        ["sh", "-c", "touch made"], tmp_path, "none", status=1
    )
    assert not (tmp_path / "made").exists()
    guarded(code, tmp_path, "none", allow=["programs"])
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize("kernel", ["redirect", "deny"])
def test_native_writers_are_redirected_and_another_process_reads_them_back(tmp_path, kernel):
    pytest.importorskip("tokenizers")
    for name in ("a.pt", "a.safetensors", "a.npy", "a.json", "a.jit"):
        (tmp_path / name).write_text("the user's")
    (tmp_path / "latest").symlink_to("a.pt")
    imports = "import os, sqlite3, numpy, torch, tokenizers, safetensors.torch as safe\n"
    reads = """
tokenizers.Tokenizer.from_file("a.json"), torch.jit.load("a.jit")
sqlite3.connect("new/a.db").execute("select * from t")
print(len(torch.load("latest", mmap=True)), len(safe.load_file("a.safetensors")["x"]))
print(len(numpy.fromfile("a.npy")))
"""
    writes = f"""
torch.save(torch.ones(1), "a.pt")
torch.jit.script(torch.nn.ReLU()).save("a.jit")
safe.save_file({{"x": torch.ones(2)}}, "a.safetensors")
numpy.ones(3).tofile("a.npy")
tokenizers.Tokenizer(tokenizers.models.BPE()).save("a.json")
os.makedirs("new/run"); os.chdir("new/run")
assert os.getcwd() == {str(tmp_path / "new/run")!r}
sqlite3.connect("../a.db").execute("create table t (x)")
os.chdir("../..")
os.execv({sys.executable!r}, [{sys.executable!r}, "-c", {imports + reads!r}])
"""
    before = contents(tmp_path)
    assert guarded(imports + writes, tmp_path, kernel).split()[-3:] == ["1", "2", "3"]
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kernel", ["redirect", "deny"])
def test_caches_and_downloads_persist_but_replace_nothing(home, kernel):
    work, cache = home / "work", home / "cache"
    (home / "source").write_text("downloaded")
    (work / "old").write_text("the user's")
    (cache / "torch").mkdir(parents=True)
    code = f"""
import os, urllib.request
os.makedirs("data/raw")
for name in ("data/raw/new", "old"):
    urllib.request.urlretrieve("file://{home}/source", name)
for name in ("torch", "huggingface/hub", "huggingface/trackio", "mine"):
    os.makedirs(f"{cache}/{{name}}/deep")
    open(f"{cache}/{{name}}/deep/file", "w").close()
"""
    shared = dict.fromkeys(("TORCH_HOME", "HF_HUB_CACHE"), str(work / "models"))
    (work / "models").mkdir()
    code += "open('models/best.pt', 'w')"
    guarded(code, work, kernel, XDG_CACHE_HOME=str(cache), HF_HOME="", **shared)
    assert not list(work.glob("models/*"))
    assert (work / "data/raw/new").read_text() == "downloaded"
    assert (work / "old").read_text() == "the user's"
    assert sorted(path.parts[-3] for path in cache.rglob("file")) == ["hub", "torch"]


@pytest.mark.parametrize("kernel", ["redirect", "deny"])
def test_a_large_file_is_not_copied_for_an_append(tmp_path, kernel):
    (tmp_path / "log").write_bytes(b"x" * 2**25)
    code = """
import os, pathlib
with pathlib.Path("log").open("a") as file:
    file.write("more")
    print(file.tell() - 2**25, os.fstat(file.fileno()).st_blocks < 1000, open("log").read(1))
"""
    assert guarded(code, tmp_path, kernel).split() == ["4", "True", "x"]
    assert (tmp_path / "log").stat().st_size == 2**25


@pytest.mark.parametrize("kernel", ["redirect", "deny"])
def test_a_loader_of_many_files_still_sees_what_the_trial_has_changed(tmp_path, kernel):
    for name in "abc":
        (tmp_path / name).write_text("old")
    code = """
import os, pathlib
for _ in range(2000):
    name = open("a", "rb").name
pathlib.Path("b").write_text("new"), pathlib.Path("d").write_text("made"), os.remove("c")
print(name, *(open(each).read() for each in "abd"), open("/proc/self/comm").name)
try:
    open("c")
except FileNotFoundError:
    print("gone")
"""
    expected = ["a", "old", "new", "made", "/proc/self/comm", "gone"]
    assert guarded(code, tmp_path, kernel).split() == expected


def test_the_next_run_removes_the_scratch_folder_of_a_killed_one(home):
    options = {"cwd": home / "work", "env": os.environ | hand_over(home, "root")}
    waits = ("--", sys.executable, "-c", "import time; open('a', 'w'); time.sleep(99)")
    running = start(*BRIEF, *waits, **options)
    wait_for(lambda: list(home.glob("tmp/stepsweep-scratch-*/script/guard.json")))
    sweep("train", "--", shutil.which("true"), **options)
    assert len(list(home.glob("tmp/stepsweep-scratch-*"))) == 1
    running.kill()
    running.communicate()
    sweep("train", "--", shutil.which("true"), **options)
    assert not list(home.glob("tmp/stepsweep*"))
