"""What the loopback Hub holds: repositories, their commits, and file contents on disk."""

import hashlib
import io
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

CHUNK = 1 << 20
LFS_SUFFIXES = (".safetensors", ".bin", ".gguf", ".model", ".npz", ".pt")
LFS_SIZE = 10_000_000


class HubError(Exception):
    """An error reply. `code` becomes X-Error-Code, from which the client picks its exception class."""

    def __init__(self, status, message, code=None, headers=None):
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers or {}


@dataclass(frozen=True)
class Blob:
    path: Path
    size: int
    sha256: str
    git_id: str


@dataclass(frozen=True)
class Commit:
    sha: str
    message: str
    files: dict[str, Blob] = field(repr=False)


@dataclass
class Repo:
    id: str
    private: bool = False
    gated: bool | str = False
    granted: bool = True
    branches: dict[str, list[Commit]] = field(default_factory=lambda: {"main": []})
    tags: dict[str, str] = field(default_factory=dict)  # a name to a commit
    kind: str = "model"
    created: float = field(default_factory=lambda: time.time())
    downloads: int = 0

    @property
    def commits(self):
        """The commits of main, oldest first."""
        return self.branches["main"]

    @property
    def head(self):
        return self.commits[-1].sha

    def history(self, revision):
        if revision in self.branches:
            return self.branches[revision]
        for commits in self.branches.values():
            for number, commit in enumerate(commits):
                if commit.sha == self.tags.get(revision, revision):
                    return commits[: number + 1]
        raise HubError(404, f"Invalid rev id: {revision}", "RevisionNotFound")

    def at(self, revision):
        return self.history(revision)[-1]

    def commit(self, files, message, branch="main"):
        # Never the same twice, or the client's cache could answer one test with another's files.
        sha = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        self.branches[branch].append(Commit(sha, message, files))
        return sha


def store(folder, stream, size):
    """Copy `size` bytes to a file named after their hash, a chunk at a time."""
    sha256, git_id = hashlib.sha256(), hashlib.sha1(b"blob %d\0" % size)
    partial = folder / f"{uuid.uuid4().hex}.partial"
    is_large = size >= LFS_SIZE  # git then holds only a pointer, so one hash of the content is enough
    with partial.open("wb") as file:
        for chunk in chunks(stream, size):
            file.write(chunk)
            sha256.update(chunk)
            git_id.update(sha256.digest() if is_large else chunk)
    return Blob(partial.replace(folder / sha256.hexdigest()), size, sha256.hexdigest(), git_id.hexdigest())


def store_bytes(folder, content):
    return store(folder, io.BytesIO(content), len(content))


def store_file(folder, path):
    with path.open("rb") as file:
        return store(folder, file, path.stat().st_size)


def chunks(stream, size):
    while size:
        chunk = stream.read(min(size, CHUNK))
        if not chunk:
            raise ConnectionError("the stream ended early")
        size -= len(chunk)
        yield chunk


def is_lfs(path, size):
    return size >= LFS_SIZE or (size > 0 and path.endswith(LFS_SUFFIXES))


def etag(path, blob):
    return blob.sha256 if is_lfs(path, blob.size) else blob.git_id


def tree_entries(commit):
    """Every folder and file, as the tree and paths-info routes describe them."""
    folders = sorted({parent.as_posix() for path in commit.files for parent in Path(path).parents} - {"."})
    entries = [{"type": "directory", "path": folder, "size": 0, "oid": commit.sha} for folder in folders]
    for path, blob in sorted(commit.files.items()):
        entries.append({"type": "file", "path": path, "size": blob.size, "oid": blob.git_id})
        if is_lfs(path, blob.size):
            entries[-1]["lfs"] = {"oid": blob.sha256, "size": blob.size, "pointerSize": 134}
    return entries
