"""A Hub on the loopback interface, for the real huggingface_hub client to talk to.

Set HF_ENDPOINT to `hub.url` and HF_HUB_DISABLE_XET=1 before the client is imported: it reads them once, which is why
nothing here imports it. For Xet, see `hub_xet.client_environment`. A request without a token is anonymous,
and may read public, ungated repositories.
"""

import re
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from support.hub_routes import READ_TOKEN, WRITE_TOKEN, Reply, dispatch_elsewhere
from support.hub_server import Link, Server
from support.hub_store import HubError, Repo, is_lfs, store_bytes, store_file
from support.hub_xet import dispatch_with_xet

__all__ = ["READ_TOKEN", "WRITE_TOKEN", "Hub"]

RATE_LIMIT = {"RateLimit": '"api";r=0;t=0', "RateLimit-Policy": '"fixed window";"api";q=1000;w=300'}
ERROR_PAGE = "<!DOCTYPE html>\n<html><body><h1>The request could not be satisfied.</h1></body></html>"


@dataclass
class Fault:
    method: str
    path_regex: str
    times: int
    status: int | None = None
    after: bool = False
    html: bool = False


class Hub:
    def __init__(self, storage_dir):
        self.storage = Path(storage_dir) / "blobs"
        self.storage.mkdir(parents=True, exist_ok=True)
        self.repos = {}
        self.collections = {}  # by slug
        self.lfs = {}  # SHA-256 to blob
        self.xorbs = {}  # a xorb's name to its blob and the offsets of its chunks
        self.xet_files = {}  # Xet's name for a file to its terms
        self.xet_names = {}  # SHA-256 to that name, for the files that came through Xet
        self.log = []  # (method, path without the query, Range header or None)
        self.sent = Counter()  # a path, as in the log, to the bytes of file content served for it
        self.elsewhere = []  # the headers of each request that a redirect led to the second server
        self.uplink, self.downlink = Link(), Link()
        self._faults, self._cuts = [], []
        self._lock, self._resets = threading.Lock(), 0
        self.reset()
        self._servers = Server(self, self._answer), Server(self, self._answer_elsewhere)
        self.url, self.elsewhere_url = (server.url for server in self._servers)

    def close(self):
        for server in self._servers:
            server.close()

    def reset(self):
        """Forget the repositories, their contents, the faults, the records and the settings."""
        with self._lock:
            self._resets += 1
            for collection in (self.repos, self.lfs, self.log, self.sent, self.elsewhere, self._faults, self._cuts):
                collection.clear()
            for collection in (self.xorbs, self.xet_files, self.xet_names, self.collections):
                collection.clear()
            self.ignore_ranges = False
            self.private_by_default = ()  # the organisations whose new repositories are private unless asked otherwise
            self.authors = ()  # the users who have no repository
            self.is_pro = False
            self.storage_is_full = False
            self.commits_left = None  # of the hourly quota, if there is one
            self.redirect = False  # whether a GET of a large file is sent on to the second server
            self.rate = None  # bytes per second, in each direction
            self.before = None  # called with the method and the path, unlocked, before the hub answers
            for file in self.storage.iterdir():
                file.unlink(missing_ok=True)

    def forget_uploads(self):
        """Let the uploads expire that no commit on any branch holds."""
        with self._lock:
            commits = [commit for repo in self.repos.values() for past in repo.branches.values() for commit in past]
            for oid in self.lfs.keys() - {blob.sha256 for commit in commits for blob in commit.files.values()}:
                del self.lfs[oid]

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

    def fail(self, method, path_regex, status=503, times=1, after=False, html=False):
        """Fail the next `times` requests whose path contains a match. A status of None drops the connection.

        With `after`, the request takes effect first, like a commit that lands and still times out. With `html`,
        the reply is a gateway's page, with none of the Hub's headers.
        """
        with self._lock:
            self._faults.append(Fault(method, path_regex, times, status, after, html))

    def cut(self, path_regex, times=1):
        """Let the next `times` successful replies to a matching GET announce their length and stop halfway."""
        with self._lock:
            self._cuts.append(Fault("GET", path_regex, times))

    def count_sent(self, path, size):
        with self._lock:
            self.sent[path] += size

    def _answer(self, method, path, request):
        """The reply, or None to drop the connection."""
        resets = self._resets
        if before := self.before:
            before(method, unquote(path))
        with self._lock:
            if resets != self._resets:  # A request that one test has held up must not change the next test's Hub.
                return _error_reply(HubError(400, "The Hub was reset"))
            self.log.append((method, unquote(path), request.range))
            fault = _take(self._faults, method, path)
            if fault is None:
                return self._perform(dispatch_with_xet, method, path, request)
            if fault.after:
                self._perform(dispatch_with_xet, method, path, request)
        if fault.status is None:
            return None
        if fault.html:
            return Reply(status=fault.status, html=ERROR_PAGE)
        return _error_reply(HubError(fault.status, "Injected fault", headers=RATE_LIMIT if fault.status == 429 else {}))

    def _answer_elsewhere(self, method, path, request):
        with self._lock:
            self.elsewhere.append(request.headers)
            return self._perform(dispatch_elsewhere, method, path, request)

    def _perform(self, routes, method, path, request):
        try:
            reply = routes(self, method, path, request)
        except HubError as error:
            return _error_reply(error)
        reply.cut = reply.status < 300 and _take(self._cuts, method, path) is not None
        return reply


def _take(faults, method, path):
    for fault in faults:
        if fault.times > 0 and fault.method == method and re.search(fault.path_regex, unquote(path)):
            fault.times -= 1
            return fault
    return None


def _error_reply(error):
    headers = {"X-Error-Message": str(error).encode("unicode_escape").decode(), **error.headers}
    if error.code:
        headers["X-Error-Code"] = error.code
    return Reply({"error": str(error)}, error.status, headers)
