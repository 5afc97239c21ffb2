"""A loopback file server that misbehaves on request."""

import hashlib
import os
import re
import ssl
import threading
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpurig.net import http


class Server(ThreadingHTTPServer):
    """`faults` are used up one to a request: a status, "cut", "stall", "garble", "shift" or None."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files: dict[str, bytes] = {}
        self.redirects: dict[str, str] = {}
        self.faults: list[int | str | None] = []
        self.is_faulty = lambda path, headers: True
        self.password: str | None = None  # "user:secret"
        self.ranges = True
        self.seen: list[tuple[str, dict[str, str]]] = []
        self.sent = 0
        self.closing = threading.Event()

    def publish(self, index: str, project: str, wheels: dict[str, bytes]) -> None:
        """As a PEP 503 page."""
        self.files |= {f"/files/{name}": content for name, content in wheels.items()}
        links = (f"/files/{name}#sha256={hashlib.sha256(content).hexdigest()}" for name, content in wheels.items())
        self.files[f"{index}/{project}/"] = "".join(f'<a href="{link}">file</a>' for link in links).encode()

    def handle_error(self, request, client_address) -> None:
        """Clients hang up early on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, *_) -> None:
        pass

    def do_HEAD(self) -> None:
        content = self.server.files.get(self.path)
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        self.send_header("Accept-Ranges", "bytes" if self.server.ranges else "none")
        self.end_headers()

    def do_GET(self) -> None:
        server = self.server
        server.seen.append((self.path, dict(self.headers)))
        fault = server.faults.pop(0) if server.faults and server.is_faulty(self.path, self.headers) else None
        if (
            server.password
            and self.headers.get("Authorization") != f"Basic {b64encode(server.password.encode()).decode()}"
        ):
            fault = 401
        if fault == "stall":
            server.closing.wait()
        elif isinstance(fault, int):
            self._answer(fault, b"", {"Retry-After": "0"})
        elif self.path in server.redirects:
            self._answer(302, b"", {"Location": server.redirects[self.path]})
        elif self.path not in server.files:
            self._answer(404, b"", {})
        else:
            self._send_file(server.files[self.path], fault)

    def _send_file(self, whole: bytes, fault: str | None) -> None:
        tag = f'"{hashlib.sha256(whole[:4096]).hexdigest()}"'
        kind = "application/vnd.pypi.simple.v1+json" if whole.startswith(b"{") else "text/html"
        headers, status, body = {"ETag": tag, "Content-Type": kind}, 200, whole
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if span and self.server.ranges and self.headers.get("If-Range", tag) == tag:
            start = int(span[1]) + (fault == "shift")
            status, body = 206, whole[start : int(span[2] or len(whole)) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(whole)}"
            status = status if body else 416
        self._answer(status, bytes(len(body)) if fault == "garble" else body, headers, cut=fault == "cut")

    def _answer(self, status: int, body: bytes, headers: dict[str, str], cut: bool = False) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = cut
        body = body[: len(body) // 2] if cut else body
        self.server.sent += len(body)
        with suppress(OSError):
            self.wfile.write(body)


@contextmanager
def serving(tls: ssl.SSLContext | None = None) -> Iterator[Server]:
    with Server() as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http:", "https:")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def server(monkeypatch, tmp_path) -> Iterator[Server]:
    """With no pauses between tries, and none of this machine's proxies, passwords, indexes or cache."""
    for name in list(os.environ):
        if re.match(r"(?i).*_proxy$|pip_|uv_|gpurig_mirror|virtual_env|conda_prefix", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("GPURIG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GPURIG_CONFIG_DIR", str(tmp_path / "config"))
    monkeypatch.setattr(http, "BACK_OFF_SECONDS", (0, 0))
    with serving() as running:
        yield running
