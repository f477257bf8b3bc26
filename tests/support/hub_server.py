"""The HTTP side of the loopback Hub: connections, bodies, and a link of limited speed."""

import contextlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

from support.hub_routes import Request
from support.hub_store import CHUNK, chunks, store

CATCH_UP = 0.02  # seconds of oversleeping that a link makes up for


class Link:
    """One direction of the hub's link, which all connections share."""

    def __init__(self):
        self._lock, self._free_at = threading.Lock(), 0.0

    def carry(self, size, rate):
        if rate:
            with self._lock:
                self._free_at = done = max(self._free_at, time.monotonic() - CATCH_UP) + size / rate
            time.sleep(max(done - time.monotonic(), 0))


class Server(ThreadingHTTPServer):
    """Sends what `answer(method, path, request)` returns. None drops the connection."""

    request_queue_size = 64  # the client opens many connections at once

    def __init__(self, hub, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub, self.answer, self.connections = hub, answer, set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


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

    def read(self, size):
        """A piece of the request's body, at the link's speed."""
        chunk = self.rfile.read(size)
        self.server.hub.uplink.carry(len(chunk), self.server.hub.rate)
        return chunk

    def _serve(self):
        path, _, query = self.path.partition("?")
        size = int(self.headers.get("Content-Length", 0))
        # Read even when the request is to fail, so that the connection stays usable.
        is_upload = path.startswith(("/lfs/", "/xet/v1/xorbs/"))
        body = store(self.server.hub.storage, self, size) if is_upload else b"".join(chunks(self, size))
        reply = self.server.answer(self.command, path, Request(self.headers, parse_qs(query), body))
        if reply is None:
            self.close_connection = True
        elif reply.file:
            with reply.file.open("rb") as file:
                for piece in self._send(reply, unquote(path), "application/octet-stream", reply.span):
                    self.connection.sendfile(file, piece.start, len(piece))
        else:
            content_type = "text/html" if reply.html else "application/json"
            content = (reply.html or json.dumps(reply.json, default=str)).encode()
            for piece in self._send(reply, unquote(path), content_type, range(len(content))):
                self.wfile.write(content[piece.start : piece.stop])

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _serve

    def _send(self, reply, path, content_type, span):
        """Send the headers, then yield each piece of the body's span when the link has room for it."""
        hub = self.server.hub
        self.send_response(reply.status)
        for name, value in {"Content-Type": content_type, "Content-Length": len(span), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        if reply.cut:
            span, self.close_connection = span[: len(span) // 2], True
        for start in range(0, len(span), CHUNK):
            piece = span[start : start + CHUNK]
            hub.downlink.carry(len(piece), hub.rate)
            if reply.file:
                hub.count_sent(path, len(piece))
            yield piece
