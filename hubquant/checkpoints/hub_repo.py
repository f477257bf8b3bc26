"""Reads the files of a Hub repo at one commit.

Importing the Hub's client is slow, so `file_store.open_repo` imports this module only when it is needed.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from huggingface_hub import RepoFile, constants, hf_hub_url, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import get_session, hf_raise_for_status, tqdm, validate_repo_id

from hubquant.checkpoints import hub_calls
from hubquant.checkpoints.folder import Folder, read_range
from hubquant.errors import HubquantError, InputError
from hubquant.json_text import decode_text
from hubquant.progress import Progress
from hubquant.records.results import Origin


class HubRepo:
    """A `FileStore` for a Hub repo. It reads a file from the Hub's cache if possible, or else by range requests."""

    def __init__(self, repo: str, revision: str | None, kind: str = "model") -> None:
        try:
            validate_repo_id(repo)
        except HFValidationError as error:
            raise InputError(f"{repo!r} is neither a folder nor a Hub id such as org/model.") from error
        api = hub_calls.api()
        info = hub_calls.call(
            lambda: api.repo_info(repo, repo_type=kind, revision=revision, timeout=hub_calls.TIMEOUT), repo
        )
        # The Hub also accepts a repo's old name, or a different case. The card needs the current id.
        self.repo, self.commit = info.id, str(info.sha)
        self.url, self.is_public = f"{api.endpoint}/{info.id}", not info.private
        self._repo_args: dict[str, Any] = {"repo_type": kind, "revision": self.commit}
        if info.gated:
            hub_calls.call(lambda: api.auth_check(self.repo, repo_type=kind), repo)
        tree = hub_calls.call(lambda: list(api.list_repo_tree(self.repo, recursive=True, **self._repo_args)), repo)
        entries = [
            entry
            for entry in tree
            if isinstance(entry, RepoFile) and not any(part.startswith(".") for part in entry.path.split("/"))
        ]
        self.files = {entry.path: entry.size for entry in entries}
        self.hashes = {entry.path: entry.lfs.sha256 if entry.lfs else entry.blob_id for entry in entries}
        self.origin = Origin(self.repo.split("/")[-1], self.repo, self.commit, bool(info.private or info.gated))
        self.path = Path(constants.HF_HUB_CACHE)
        self._ref = _ref_file(self.repo, kind, revision)
        self._cached: dict[str, Path | None] = {}

    def is_local(self, file: str) -> bool:
        return self.local_path(file) is not None

    def version(self, file: str) -> str:
        return self.hashes[file]

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        if path := self.local_path(file):
            return read_range(path, offset, length)
        data, filled = np.empty(length, np.uint8), 0

        def read_missing() -> None:
            """Request only the bytes that are still missing, so that a retry keeps what a cut-off reply delivered."""
            nonlocal filled
            for chunk in self._chunks(file, offset + filled, offset + length) if filled < length else ():
                data.data[filled : filled + len(chunk)] = chunk
                filled += len(chunk)

        hub_calls.call(read_missing, self.repo)
        return data

    def fetch(self, files: Iterable[str], progress: Progress) -> None:
        """Download files into the Hub's cache. Files that the client cannot download without Xet are skipped."""
        max_size = constants.MAX_HTTP_DOWNLOAD_SIZE
        missing = [file for file in sorted(files) if not self.is_local(file) and self.files[file] <= max_size]
        if missing:
            title = f"Downloading {self.repo} ({len(missing)} file{'s' * (len(missing) > 1)})"
            with progress.stage(title, sum(self.files[file] for file in missing)) as advance:
                for file in missing:
                    self._cached[file] = self._download(file, advance)
        # Offline mode looks up a branch's commit in the ref file, which the client omits when it downloads by commit.
        if self._ref.name != self.commit and any(self._cached.values()):
            with suppress(OSError):
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                self._ref.write_text(self.commit)

    def local_path(self, file: str) -> Path | None:
        if file not in self._cached:
            path = try_to_load_from_cache(self.repo, file, **self._repo_args)
            is_complete = isinstance(path, str) and Path(path).stat().st_size == self.files[file]
            self._cached[file] = Path(str(path)) if is_complete else None
        return self._cached[file]

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the repo for another machine, whose cache holds different files."""
        return self.__dict__ | {"_cached": {}}

    def _download(self, file: str, advance: Callable[[int], None]) -> Path:
        """Download a file. The amounts passed to `advance` add up to the file's size, however many tries it takes."""
        size, reported, lock = self.files[file], 0, Lock()

        def report_total(count: int) -> None:
            nonlocal reported
            with lock:
                if (count := min(count, size)) > reported:
                    advance(count - reported)
                    reported = count

        options = {"tqdm_class": partial(_HiddenBar, report_total), **self._repo_args}
        # Forced, because a damaged copy may be in the cache.
        download = partial(hub_calls.api().hf_hub_download, self.repo, file, force_download=True, **options)
        path = Path(hub_calls.call(download, self.repo))
        report_total(size)
        return path

    def _chunks(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        """Yield the bytes `start:stop` of a file from one range request, and check that the reply is that range."""
        span, size = f"{start}-{stop - 1}", self.files[file]
        headers = hub_calls.headers() | {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        url = hf_hub_url(self.repo, file, **self._repo_args)
        # httpx drops the token when it follows a redirect to another host.
        with get_session().stream(
            "GET", url, headers=headers, timeout=hub_calls.TIMEOUT, follow_redirects=True
        ) as reply:
            hf_raise_for_status(reply)
            content_range = reply.headers.get("Content-Range", "").replace("/*", f"/{size}")
            is_range = reply.status_code == 206 and content_range == f"bytes {span}/{size}"
            is_whole_file = reply.status_code == 200 and stop - start == size
            if not is_range and not is_whole_file:
                raise HubquantError(
                    f"The server ignored a request for a range of {file}. Run `hf download {self.repo}` first."
                )
            if any(hop.headers.get("X-Repo-Commit", self.commit) != self.commit for hop in (*reply.history, reply)):
                raise HubquantError(f"The server sent {file} from another commit than {self.commit}. Try another.")
            left = stop - start
            for chunk in reply.iter_bytes():
                if (left := left - len(chunk)) < 0:
                    raise HubquantError(f"The server sent more of {file} than it was asked for. Try another.")
                yield chunk
        if left:
            raise ConnectionError(f"{left} bytes of {file} did not arrive")


class _HiddenBar(tqdm):
    """Replaces the client's progress bar for a download, and reports its count to a callback.

    The count is a total and not an increment, because Xet has two bars for a file: bytes received and bytes written.
    """

    def __init__(self, report_total: Callable[[int], None], **settings: Any) -> None:
        super().__init__(**settings | {"disable": True})  # type: ignore[no-untyped-call]
        self._report_total = report_total

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        self._report_total(int(self.n))


def open_hub_repo(repo: str, revision: str | None, kind: str) -> HubRepo | Folder:
    """Open a repo on the Hub. In offline mode, open its snapshot in the Hub's cache if there is one."""
    if is_offline_mode() and (snapshot := cached_snapshot(repo, revision, kind)):
        return Folder(snapshot)
    return HubRepo(repo, revision, kind)


def find_repo(repo: str) -> HubRepo | None:
    """Open a model repo at its head, or return None if it cannot be found."""
    try:
        return HubRepo(repo, None)
    except InputError as error:
        if isinstance(error.__cause__, RepositoryNotFoundError) and not isinstance(error.__cause__, GatedRepoError):
            return None
        raise


def cached_snapshot(repo: str, revision: str | None, kind: str = "model") -> Path | None:
    """Return the folder of the repo's snapshot in the Hub's cache, or None if there is none."""
    try:
        ref = _ref_file(repo, kind, revision)
    except HFValidationError:
        return None
    commit = decode_text(ref.read_bytes()).strip() if ref.is_file() else revision
    snapshot = _cache_folder(repo, kind) / "snapshots" / str(commit)
    return snapshot if snapshot.is_dir() else None


def _cache_folder(repo: str, kind: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type=kind))


def _ref_file(repo: str, kind: str, revision: str | None) -> Path:
    return _cache_folder(repo, kind) / "refs" / (revision or constants.DEFAULT_REVISION)
