"""A Hub on the loopback interface, for the real huggingface_hub client to talk to.

Set HF_ENDPOINT to `hub.url` and HF_HUB_DISABLE_XET=1 before the client is imported: it reads them once, which is why
nothing here imports it. A request without a token is anonymous, and may read public, ungated repositories.
"""

import contextlib
import json
import re
import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote

from support.hub_routes import READ_TOKEN, WRITE_TOKEN, Reply, Request, dispatch
from support.hub_store import HubError, Repo, chunks, is_lfs, store, store_bytes, store_file

__all__ = ["READ_TOKEN", "WRITE_TOKEN", "Hub"]

RATE_LIMIT = {"RateLimit": '"api";r=0;t=0', "RateLimit-Policy": '"fixed window";"api";q=1000;w=300'}


@dataclass
class Fault:
    method: str
    path_regex: str
    status: int | None
    times: int
    after: bool


class Hub:
    def __init__(self, storage_dir):
        self.storage = Path(storage_dir) / "blobs"
        self.storage.mkdir(parents=True, exist_ok=True)
        self.repos = {}
        self.lfs = {}  # SHA-256 to blob; clear it to make pre-uploads expire
        self.log = []  # (method, path without the query, Range header or None)
        self.ignore_ranges = False
        self._faults = []
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def reset(self):
        """Forget the repositories, their contents, the faults and the log."""
        with self._lock:
            for collection in (self.repos, self.lfs, self.log, self._faults):
                collection.clear()
            self.ignore_ranges = False
            for file in self.storage.iterdir():
                file.unlink(missing_ok=True)

    def add_repo(self, id, files, private=False, gated=False, granted=True):
        """Commit `files` (a dict of bytes, or a folder) in place of what the repository holds; return the commit."""
        if isinstance(files, dict):
            blobs = {name: store_bytes(self.storage, content) for name, content in files.items()}
        else:
            paths = [path for path in Path(files).rglob("*") if path.is_file()]
            blobs = {path.relative_to(files).as_posix(): store_file(self.storage, path) for path in paths}
        with self._lock:
            repo = self.repos.setdefault(id, Repo(id))
            repo.private, repo.gated, repo.granted = private, "manual" if gated is True else gated, granted
            self.lfs.update({blob.sha256: blob for name, blob in blobs.items() if is_lfs(name, blob.size)})
            return repo.commit(blobs, "Add files")

    def files(self, id, revision="main"):
        return {name: blob.path.read_bytes() for name, blob in self.repos[id].at(revision).files.items()}

    def fail(self, method, path_regex, status=503, times=1, after=False):
        """Fail the next `times` requests whose path contains a match. A status of None drops the connection.

        With `after`, the request takes effect first, like a commit that lands and still times out.
        """
        with self._lock:
            self._faults.append(Fault(method, path_regex, status, times, after))

    def _answer(self, method, path, request):
        """The reply, or None to drop the connection."""
        with self._lock:
            self.log.append((method, unquote(path), request.range))
            fault = self._take_fault(method, unquote(path))
            if fault is None:
                return self._perform(method, path, request)
            if fault.after:
                self._perform(method, path, request)
        if fault.status is None:
            return None
        return _error_reply(HubError(fault.status, "Injected fault", headers=RATE_LIMIT if fault.status == 429 else {}))

    def _take_fault(self, method, path):
        for fault in self._faults:
            if fault.times > 0 and fault.method == method and re.search(fault.path_regex, path):
                fault.times -= 1
                return fault
        return None

    def _perform(self, method, path, request):
        try:
            return dispatch(self, method, path, request)
        except HubError as error:
            return _error_reply(error)


def _error_reply(error):
    headers = {"X-Error-Message": str(error).encode("unicode_escape").decode(), **error.headers}
    if error.code:
        headers["X-Error-Code"] = error.code
    return Reply({"error": str(error)}, error.status, headers)


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # the client opens many connections at once

    def __init__(self, *args):
        super().__init__(*args)
        self.connections = set()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True  # or each reply waits 40 ms between its headers and its body

    def handle(self):
        self.server.connections.add(self.connection)
        # Clients hang up in mid-reply, for instance on seeing that a range was ignored.
        with contextlib.suppress(ConnectionError):
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, *args):
        pass

    def _serve(self):
        hub = self.server.hub
        path, _, query = self.path.partition("?")
        size = int(self.headers.get("Content-Length", 0))
        # Read even when the request is to fail, so that the connection stays usable.
        is_upload = self.command == "PUT" and path.startswith("/lfs/")
        body = store(hub.storage, self.rfile, size) if is_upload else b"".join(chunks(self.rfile, size))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        reply = hub._answer(self.command, path, Request(token, parse_qs(query), self.headers.get("Range"), body))
        if reply is None:
            self.close_connection = True
        elif reply.file:
            with reply.file.open("rb") as file:
                file.seek(reply.span.start)
                self._send(reply, "application/octet-stream", len(reply.span), chunks(file, len(reply.span)))
        else:
            content = json.dumps(reply.json, default=str).encode()
            self._send(reply, "application/json", len(content), [content])

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _serve

    def _send(self, reply, content_type, size, content):
        self.send_response(reply.status)
        for name, value in {"Content-Type": content_type, "Content-Length": size, **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            for chunk in content:
                self.wfile.write(chunk)
