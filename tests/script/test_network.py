"""A trial reads from other machines, and changes nothing there. The servers are the tests' own."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest

from tests.guarded import guarded


@pytest.fixture
def server():
    """It notes each request's method. It is signed in as `me`, and has no repository."""
    methods = []

    class Handler(BaseHTTPRequestHandler):
        def __getattr__(self, name):
            if not name.startswith("do_"):
                raise AttributeError(name)
            return self.answer

        def answer(self):
            if "validate-yaml" not in self.path:  # the Hub's check of a model card is a read
                methods.append(self.command)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_absent, body = "/resolve/" in self.path, b'{"name": "me"}'
            self.send_response(404 if is_absent else 200)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        Thread(target=running.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{running.server_port}"
        yield SimpleNamespace(host=host, url=f"http://{host}", methods=methods)
        running.shutdown()


CLIENTS = {
    "urllib": "from urllib.request import *\n"
    "send = lambda method, data: urlopen(Request(url, data, method=method)).read()",
    "requests": "import requests; session = requests.Session()\n"
    "send = lambda method, data: session.request(method, url, data=data and iter([data])).content",
    "httpx2": "import httpx2; client = httpx2.Client()\n"
    "send = lambda method, data: client.request(method, url, content=data).content",
    "aiohttp": """import aiohttp, asyncio
async def ask(method, data):
    async with aiohttp.ClientSession() as session, session.request(method, url, data=data) as reply:
        return await reply.read()
send = lambda *request: asyncio.run(ask(*request))""",
}
EXCHANGE = """
for method in ("GET", "POST", "PUT", "GET", "PATCH", "DELETE", "GET"):
    print(send(method, None if method == "GET" else b"x" * 999_999).decode())
"""


@pytest.mark.parametrize("client", CLIENTS)
def test_reads_get_through_and_writes_do_not(tmp_path, server, client):
    pytest.importorskip(client)
    output = guarded(f"url = {server.url!r}\n{CLIENTS[client]}{EXCHANGE}", tmp_path)
    assert [len(json.loads(line)) for line in output.splitlines()] == [1, 0, 0, 1, 0, 0, 1]
    assert server.methods == ["GET"] * 3


def test_a_script_that_needs_an_answer_is_told_how_to_get_it(tmp_path, server):
    code = f"url = {server.url!r}\n{CLIENTS['urllib']}\nassert b'name' in send('POST', b'x')"
    assert f"script.allow=[{server.host}]" in guarded(code, tmp_path, status=1)
    guarded(code, tmp_path, allow=[server.host])
    assert server.methods == ["POST"]


def test_the_hub_is_only_read(tmp_path, server):
    pytest.importorskip("transformers")
    code = """
import huggingface_hub as hub, transformers
config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=4)
transformers.GPT2Model(config).push_to_hub("my-model")
api = hub.HfApi()
api.upload_folder(repo_id="me/model", folder_path=".", run_as_future=True).result()
hub.upload_file(repo_id="me/model", path_or_fileobj=b"", path_in_repo="x")
api.delete_branch("me/model", branch="old"), hub.move_repo("me/model", "me/other")
api.delete_repo("me/model"), api.super_squash_history("me/model")
if hasattr(api, "create_bucket"):
    api.create_bucket("runs"), api.batch_bucket_files("me/runs", delete=["a"])
    api.delete_bucket("me/runs")
print(hub.create_repo("my-model").repo_id)
"""
    hub = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "hf_ours"}
    output = guarded(code, tmp_path, HF_HUB_DISABLE_TELEMETRY="1", **hub)
    assert output.split()[-1] == "me/my-model"
    assert set(server.methods) == {"GET", "HEAD"}


def test_a_bucket_is_only_read(tmp_path, server):
    pytest.importorskip("boto3")
    code = f"""
import boto3, io
keys = dict(aws_access_key_id="a", aws_secret_access_key="b", region_name="us-east-1")
s3 = boto3.client("s3", endpoint_url={server.url!r}, **keys)
s3.put_object(Bucket="runs", Key="token", Body=b"x")
s3.upload_fileobj(io.BytesIO(bytes(20 * 2**20)), "runs", "large.pt")
s3.delete_objects(Bucket="runs", Delete={{"Objects": [{{"Key": "last.pt"}}]}})
print(s3.get_object(Bucket="runs", Key="data")["Body"].read())
"""
    assert "me" in guarded(code, tmp_path, AWS_EC2_METADATA_DISABLED="true")
    assert server.methods == ["GET"]


def test_fsspec_writes_to_no_remote_file_system(tmp_path):
    pytest.importorskip("fsspec")
    code = """
import fsspec, io
class Remote(fsspec.AbstractFileSystem):
    protocol = "remote"
    def _open(self, path, mode, **_):
        print("open", mode)
        return io.BytesIO(b"data")
    def _rm(self, path):
        print("removed")
fsspec.register_implementation("remote", Remote)
for name in ("remote://last.pt", "local.pt"):
    with fsspec.open(name, "w") as file:
        file.write("new")
(remote := fsspec.filesystem("remote")).rm_file("last.pt"), remote.pipe("last.pt", b"")
print(remote.open("data").read().decode(), open("local.pt").read())
"""
    assert guarded(code, tmp_path).split() == ["open", "rb", "data", "new"]


def test_trackers_are_off_whatever_the_script_asks_for(tmp_path):
    (tmp_path / "wandb.py").write_text("def init(project=None, mode=None):\n    return mode")
    (tmp_path / "trackio.py").write_text(
        "import os\n"
        "def init(project, space_id=None, server_url=None):\n"
        "    return space_id or server_url or os.environ.get('TRACKIO_SPACE_ID')"
    )
    code = """
import os, trackio, wandb
print(wandb.init("p", "online"), trackio.init("p", "me/space", server_url="x"))
print(os.environ["TRACKIO_DIR"].startswith(os.environ["STEPSWEEP_SCRATCH"]))
"""
    assert guarded(code, tmp_path, TRACKIO_SPACE_ID="me/space").split() == [
        "disabled",
        "None",
        "True",
    ]
