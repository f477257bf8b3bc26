"""Reads and hashes the files of a model in a local folder."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import numpy as np
import xxhash

from hubquant.cache import load_cached, save_cached
from hubquant.errors import InputError
from hubquant.progress import Progress
from hubquant.records.files import ADAPTER_CONFIG
from hubquant.records.results import Origin
from hubquant_kernels.files import HASHED_CHUNK, sum_of_hashes

_HUB_CACHE_PATH = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})")
_HUB_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_MIN_CACHED_BYTES = 1 << 16  # Hashing a smaller file is so quick that its hash is not cached.
_MAX_DEPTH = 3  # Deep enough for chat templates and licences, but quick if the user gives a wrong, huge folder.
_CHUNKS_PER_READ = 64
_LONG_READ = 8 * HASHED_CHUNK  # A read of this length is extended to the end of its last chunk, for hashing.


class FileStamp(NamedTuple):
    """The fields of a file's `stat` that reveal a change."""

    inode: int
    size: int
    modified: int
    changed: int

    @staticmethod
    def of(status: os.stat_result) -> "FileStamp":
        return FileStamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_same_file(self, later: "FileStamp") -> bool:
        """Return whether a later stamp shows the file unchanged."""
        # A new inode or ctime alone is harmless: network file systems renumber inodes, and chmod changes the ctime.
        is_replaced = later.inode != self.inode and later.changed != self.changed
        return (later.size, later.modified) == (self.size, self.modified) and not is_replaced


class Folder:
    """A `FileStore` for a local folder.

    `stamps` records the state of each file when it is first read. Reading a file that has changed since then raises
    InputError.
    """

    def __init__(self, path: Path, listed: bool = True) -> None:
        """With `listed=False` the folder is not scanned. `files` is then empty, but any file can still be read."""
        self.path = path
        self.files = _list_files(path) if listed else {}
        self.stamps: dict[str, FileStamp] = {}
        self._hashers: dict[str, FileHasher] = {}
        if cached := _HUB_CACHE_PATH.fullmatch(path.resolve().as_posix()):
            self.origin = Origin(cached[2], f"{cached[1]}/{cached[2]}", cached[3], restricted=None)
        else:
            self.origin = Origin(Path(os.path.abspath(path)).name)  # noqa: PTH100  (as typed, not a link's target)

    def __getstate__(self) -> dict[str, object]:
        """Pickle the folder for another machine, which has a different working directory and hashes nothing."""
        return self.__dict__ | {"path": self.path.absolute(), "_hashers": {}}

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        hasher = self._hashers.get(file)
        extra = hasher.rest_of_chunk(offset + length) if hasher and length >= _LONG_READ else 0
        data, status = _read(f"{self.path}/{file}", offset, length + extra)
        self._check_unchanged(file, status)
        if hasher:
            hasher.add(offset, data)
        return data[:length]

    def version(self, file: str) -> object:
        stamp = self._stamp(file)
        return self._hub_hash(file) or (stamp.inode, stamp.size, stamp.modified)

    def start_hashing(self, file: str) -> int:
        """Hash the file during later reads, unless its hash is known. Return roughly the bytes left to hash."""
        if file not in self._hashers and not self._known_hash(file):
            self._hashers[file] = FileHasher(self._stamp(file).size)
        return self._hashers[file].unread_bytes if file in self._hashers else 0

    def content_hash(self, file: str) -> str:
        """Return a hash of the whole file. The hash is cached on this machine until the file changes."""
        if known := self._known_hash(file):
            return known
        size = self._stamp(file).size
        digest = (self._hashers.pop(file, None) or FileHasher(size)).finish(partial(self.read, file))
        if size >= _MIN_CACHED_BYTES:
            save_cached("file-hashes", self._cache_key(file), digest)
        return digest

    def _known_hash(self, file: str) -> str | None:
        return self._hub_hash(file) or load_cached("file-hashes", self._cache_key(file))

    def _hub_hash(self, file: str) -> str | None:
        """Return the Hub's hash of a weight file in the Hub's cache. The file links to a blob named by its hash."""
        name = (self.path / file).resolve().name
        # People edit configs and tokenizers in place, so the blob's name says nothing about their content.
        has_weights = file.endswith((".safetensors", ADAPTER_CONFIG))
        return name if self.origin.commit and has_weights and _HUB_HASH.fullmatch(name) else None

    def _cache_key(self, file: str) -> object:
        return str((self.path / file).resolve()), self._stamp(file)

    def _stamp(self, file: str) -> FileStamp:
        """Return the file's current stamp. Raises InputError if the file has changed since it was first read."""
        return self._check_unchanged(file, (self.path / file).stat())

    def _check_unchanged(self, file: str, status: os.stat_result) -> FileStamp:
        stamp = FileStamp.of(status)
        if not self.stamps.setdefault(file, stamp).is_same_file(stamp):
            raise _changed(self.path / file)
        return stamp

    def local_path(self, file: str) -> Path:
        return self.path / file

    def is_local(self, file: str) -> bool:
        return True

    def fetch(self, files: Iterable[str], progress: Progress) -> None:
        """Do nothing, because all files are already local."""


def read_range(path: Path, offset: int, length: int) -> np.ndarray:
    """Read `length` bytes of a local file, starting at `offset`."""
    return _read(path, offset, length)[0]


def _read(path: str | Path, offset: int, length: int) -> tuple[np.ndarray, os.stat_result]:
    """Read bytes into a new array, and return it with the file's status after the read.

    Memory mapping would count the source's pages as the process's memory. A file object would hold the GIL longer.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return read_open_file(descriptor, offset, length, path), os.fstat(descriptor)
    finally:
        os.close(descriptor)


def read_open_file(descriptor: int, offset: int, length: int, name: object) -> np.ndarray:
    """Read `length` bytes of an open file, starting at `offset`. `name` is for the error if the file ends early."""
    data, done = np.empty(length, np.uint8), 0
    while done < length:  # One read gives at most 2 GiB.
        if not (count := os.preadv(descriptor, [data.data[done:]], offset + done)):
            raise _changed(name)
        done += count
    return data


def _changed(path: object) -> InputError:
    return InputError(f"{path} changed while it was read. Wait until nothing writes to it, and run the command again.")


def write_range(descriptor: int, offset: int, data: memoryview) -> None:
    """Write all of `data` to an open file, starting at `offset`."""
    written = 0
    while written < len(data):  # On a full disk, a write is cut short, and only the next one fails.
        written += os.pwrite(descriptor, data[written:], offset + written)


def _list_files(root: Path, prefix: str = "") -> dict[str, int]:
    """Return each file's size by its relative path. Hidden files, such as the `._*` files of macOS, are skipped."""
    files = {}
    for entry in sorted((root / prefix).iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_file():
            with suppress(FileNotFoundError):  # An uploaded shard may be deleted during the scan.
                files[prefix + entry.name] = entry.stat().st_size
        elif entry.is_dir() and prefix.count("/") + 1 < _MAX_DEPTH and os.access(entry, os.R_OK | os.X_OK):
            files |= _list_files(root, f"{prefix}{entry.name}/")
    return files


class FileHasher:
    """Hashes a file from reads that come in any order, so that a conversion reads its source only once.

    The hash is the file's size plus the XXH3 hashes of its chunks, each seeded with the chunk's number.
    """

    def __init__(self, size: int) -> None:
        self._size, self._sum, self._lock = size, size, Lock()
        self._is_hashed = bytearray(-(-size // HASHED_CHUNK))

    @property
    def unread_bytes(self) -> int:
        return self._is_hashed.count(0) * HASHED_CHUNK

    def rest_of_chunk(self, end: int) -> int:
        """Return how many more bytes a read up to `end` needs, so that its last chunk is not left for `finish`."""
        return max(min(-end % HASHED_CHUNK, self._size - end), 0)

    def add(self, offset: int, data: np.ndarray) -> None:
        """Hash the whole chunks among the bytes that were read at `offset`. Any thread may call this."""
        end, first = offset + len(data), -(-offset // HASHED_CHUNK)
        last = len(self._is_hashed) if end == self._size else min(end // HASHED_CHUNK, len(self._is_hashed))
        while (first := self._is_hashed.find(0, first, last)) >= 0:
            stop = self._is_hashed.find(1, first + 1, last)
            stop = last if stop < 0 else stop
            run = data.data[first * HASHED_CHUNK - offset : stop * HASHED_CHUNK - offset]
            whole = len(run) - len(run) % HASHED_CHUNK  # Only the file's last chunk can be shorter.
            value = sum_of_hashes(run[:whole], first)
            value += xxhash.xxh3_64_intdigest(run[whole:], stop - 1) if whole < len(run) else 0
            with self._lock:
                if self._is_hashed.find(1, first, stop) < 0:  # Otherwise another thread has hashed some of them.
                    self._is_hashed[first:stop] = b"\1" * (stop - first)
                    self._sum += value

    def finish(self, read: Callable[[int, int], np.ndarray]) -> str:
        """Read the chunks that are not hashed yet with `read(offset, length)`, and return the file's hash."""
        stop = 0
        while (first := self._is_hashed.find(0, stop)) >= 0:
            stop = self._is_hashed.find(1, first, first + _CHUNKS_PER_READ)
            stop = first + _CHUNKS_PER_READ if stop < 0 else stop
            offset = first * HASHED_CHUNK
            self.add(offset, read(offset, min(stop * HASHED_CHUNK, self._size) - offset))
        return f"{self._sum % 2**64:016x}"
