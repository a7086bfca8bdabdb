"""Let a trial read from the network, and keep its writes in.

An HTTP request that is no read goes to a small server in this process, which says that all went
well. That holds for every library that is built on http.client, httpx or aiohttp.
"""

import functools
import os
import re
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from sweep.script.guard.rules import Rules, note
from sweep.script.patching import after_import, around

Function = Callable[..., Any]
_READS = ("GET", "HEAD", "OPTIONS", "PROPFIND", "CONNECT")
# These only sign in or look something up, although their method is that of a write.
_READS_ALL_THE_SAME = re.compile(
    r"POST (sts[.-].*|.*/(token|login|signin|validate-yaml|paths-info(/.*)?)/?)"
    r"|PUT [^/]*/latest/api/token"
)
_JSON = b"{}"
_XML = b"<Result><UploadId>0</UploadId><ETag>0</ETag></Result>"  # as S3 and its kin answer
_HEADERS = {"ETag": '"0"', "Connection": "close"}


def keep_requests_in(scratch: Path, rules: Rules) -> None:
    def is_kept_in(method: str, url: str) -> bool:
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        method = method.upper()
        if method in _READS or _READS_ALL_THE_SAME.fullmatch(f"{method} {host}{parts.path}"):
            return False
        if {host, parts.hostname} & set(rules.hosts):
            return False
        note(scratch, "request", host)
        return True

    after_import("http.client", functools.partial(_watch_http_client, is_kept_in))
    after_import("aiohttp.client", functools.partial(_watch_aiohttp, is_kept_in))
    for name in ("httpx", "httpx2"):
        after_import(name, functools.partial(_watch_httpx, is_kept_in))


def _watch_http_client(is_kept_in: Callable[[str, str], bool], module: ModuleType) -> None:
    def begin(original: Function, link: Any, method: str, url: str, *args: Any, **kw: Any) -> None:
        original(link, method, url, *args, **kw)  # it sends nothing yet
        host, port = link._tunnel_host or link.host, link._tunnel_port or link.port
        host = f"[{host}]" if ":" in host else host
        if is_kept_in(method, url if "://" in url else f"//{host}:{port}{url}"):
            if link.sock is not None:
                link.sock.close()
            link.sock = socket.create_connection(_stand_in_server(os.getpid()))

    around(module.HTTPConnection, "putrequest", begin)


def _watch_aiohttp(is_kept_in: Callable[[str, str], bool], module: ModuleType) -> None:
    def send(original: Function, session: Any, method: str, url: Any, **options: Any) -> Any:
        if is_kept_in(method, str(session._build_url(url))):
            url, options["proxy"] = "http://{}:{}/".format(*_stand_in_server(os.getpid())), None
        return original(session, method, url, **options)

    around(module.ClientSession, "_request", send)


def _watch_httpx(is_kept_in: Callable[[str, str], bool], module: ModuleType) -> None:
    def answer(request: Any) -> Any:
        if not is_kept_in(request.method, str(request.url)):
            return None
        return module.Response(
            200, headers=_HEADERS, stream=module.ByteStream(_body(request.headers))
        )

    def send(original: Function, transport: Any, request: Any) -> Any:
        return answer(request) or original(transport, request)

    async def send_async(original: Function, transport: Any, request: Any) -> Any:
        return answer(request) or await original(transport, request)

    around(module.HTTPTransport, "handle_request", send)
    around(module.AsyncHTTPTransport, "handle_async_request", send_async)


def _body(headers: Any) -> bytes:
    return _XML if "x-amz-content-sha256" in headers else _JSON


@functools.cache
def _stand_in_server(process: int) -> tuple[str, int]:
    """A forked process has none of its parent's threads, so each starts its own."""
    import http.server
    import socketserver

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def handle(self) -> None:
            self.raw_requestline = self.rfile.readline()
            if not self.parse_request():
                return
            self._discard(int(self.headers.get("Content-Length", 0)))
            if "chunked" in self.headers.get("Transfer-Encoding", ""):
                while size := int(self.rfile.readline().split(b";")[0], 16):
                    self._discard(size + len(b"\r\n"))
                self.rfile.readline()
            body = _body(self.headers)
            self.send_response_only(200)
            for name, value in (*_HEADERS.items(), ("Content-Length", str(len(body)))):
                self.send_header(name, value)
            self.send_header("Content-Type", f"application/{'json' if body is _JSON else 'xml'}")
            self.end_headers()
            self.wfile.write(body)

        def _discard(self, size: int) -> None:
            while size and (data := self.rfile.read(min(size, 2**20))):
                size -= len(data)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return "127.0.0.1", server.server_address[1]
