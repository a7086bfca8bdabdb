"""A trial's writes behave as real ones for the script, and leave the real files alone."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from tests.commands import ROOT

GUARD = """
import pathlib, sys
from sweep.worker.drivers.script.guard import install
install(pathlib.Path(sys.argv[1]), None)
"""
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


def run(code, folder, scratch=None, **variables):
    if scratch:
        scratch.mkdir(exist_ok=True)
    words = [sys.executable, "-B", "-c", GUARD + code if scratch else code, str(scratch)]
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    done = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def contents(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mtime_ns)
        for path in folder.rglob("*")
    }


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def test_file_operations_have_their_real_outcomes_and_change_nothing(tmp_path):
    for name in ("real", "guarded"):
        for seed in range(40):
            folder = tmp_path / name / str(seed)
            (folder / "a/b").mkdir(parents=True)
            for file in ("f", "a/f", "a/b/f"):
                (folder / file).write_text(f"the user's {file}")
            (folder / "b").symlink_to("a/b")
    before = contents(tmp_path / "guarded")
    guarded = run(OPERATIONS, tmp_path / "guarded", tmp_path / "scratch")
    assert guarded.splitlines() == run(OPERATIONS, tmp_path / "real").splitlines()
    assert contents(tmp_path / "guarded") == before


def test_native_writers_are_redirected_and_another_process_reads_them_back(work, tmp_path):
    pytest.importorskip("tokenizers")
    for name in ("a.pt", "a.safetensors", "a.npy", "a.json", "a.jit"):
        (work / name).write_text("the user's")
    before, scratch = contents(work), tmp_path / "scratch"
    imports = "import os, sqlite3, numpy, torch, tokenizers, safetensors.torch as safe\n"
    writes = f"expected_folder = {str(work / 'new/run')!r}"
    writes += """
torch.save(torch.ones(1), "a.pt")
torch.jit.script(torch.nn.ReLU()).save("a.jit")
safe.save_file({"x": torch.ones(2)}, "a.safetensors")
numpy.ones(3).tofile("a.npy")
tokenizers.Tokenizer(tokenizers.models.BPE()).save("a.json")
os.makedirs("new/run"); os.chdir("new/run")
assert os.getcwd() == expected_folder
sqlite3.connect("../a.db").execute("create table t (x)")
"""
    reads = """
tokenizers.Tokenizer.from_file("a.json"), torch.jit.load("a.jit")
sqlite3.connect("new/a.db").execute("select * from t")
print(len(torch.load("a.pt", mmap=True)), len(safe.load_file("a.safetensors")["x"]))
print(len(numpy.fromfile("a.npy")))
"""
    run(imports + writes, work, scratch)
    assert run(imports + reads, work, scratch).split() == ["1", "2", "3"]
    assert contents(work) == before


def test_caches_and_downloads_persist_but_replace_nothing(work, tmp_path):
    (tmp_path / "source").write_text("downloaded")
    (work / "old").write_text("the user's")
    code = f"""
import os, urllib.request
os.makedirs("data/raw")
for name in ("data/raw/new", "old"):
    urllib.request.urlretrieve("file://{tmp_path}/source", name)
for cache in ("huggingface", "mine"):
    os.makedirs(f"{tmp_path}/cache/{{cache}}/deep")
    open(f"{tmp_path}/cache/{{cache}}/deep/file", "w").close()
"""
    run(code, work, tmp_path / "scratch", XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert (work / "data/raw/new").read_text() == "downloaded"
    assert (work / "old").read_text() == "the user's"
    assert [path.parts[-3] for path in tmp_path.glob("cache/*/deep/file")] == ["huggingface"]


def test_no_tracker_starts_and_nothing_is_uploaded(work, tmp_path):
    pytest.importorskip("huggingface_hub")
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)

    (work / "wandb.py").write_text("def init(**options):\n    return options")
    code = """
import json, huggingface_hub as hub, wandb
name = hub.create_repo("me/model").repo_id
hub.HfApi().upload_folder(repo_id=name, folder_path=".")
hub.upload_file(repo_id=name, path_or_fileobj=b"", path_in_repo="x")
print(json.dumps([name, wandb.init(mode="online")]))
"""
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        output = run(code, work, tmp_path / "scratch", HF_ENDPOINT=address, HF_HUB_OFFLINE="0")
        server.shutdown()
    assert json.loads(output) == ["me/model", {"mode": "disabled"}]
    assert requests == []
