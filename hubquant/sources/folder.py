"""The files of a local folder."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hubquant.errors import InputError
from hubquant.progress import Progress
from hubquant.records.reports import Origin

_CACHE_PATH = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})")
_DEPTH = 3  # Deep enough for chat templates and licences, and quick in a folder that is no model.


class Stamp(NamedTuple):
    """The state of a file, as the system reports it."""

    inode: int
    size: int
    modified: int
    changed: int

    def is_same_file(self, later: "Stamp") -> bool:
        # Either alone is harmless: network file systems renumber inodes, and a chmod counts as a change.
        is_replaced = later.inode != self.inode and later.changed != self.changed
        return (later.size, later.modified) == (self.size, self.modified) and not is_replaced


class Folder:
    """`stamps` has the state of each file at its first reading. A file that changes after that is refused."""

    def __init__(self, path: Path, listed: bool = True) -> None:
        """A folder that is not `listed` has no `files`, and reads only those that the caller names."""
        self.path = path
        self.files = _list_files(path) if listed else {}
        self.stamps: dict[str, Stamp] = {}
        if cached := _CACHE_PATH.fullmatch(path.resolve().as_posix()):
            self.origin = Origin(cached[2], f"{cached[1]}/{cached[2]}", cached[3], restricted=None)
        else:
            self.origin = Origin(Path(os.path.abspath(path)).name)  # noqa: PTH100  (as typed, not a link's target)

    def __getstate__(self) -> dict[str, object]:
        """Another machine has another working folder."""
        return self.__dict__ | {"path": self.path.absolute()}

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        with (self.path / file).open("rb") as opened:
            data = _read(opened, offset, length)
            status = os.fstat(opened.fileno())
        stamp = Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if not self.stamps.setdefault(file, stamp).is_same_file(stamp):
            raise _changed(self.path / file)
        return data

    def local_path(self, file: str) -> Path:
        return self.path / file

    def is_local(self, file: str) -> bool:
        return True

    def fetch(self, files: Iterable[str], progress: Progress) -> None:
        """Everything is here already."""


def read_range(path: Path, offset: int, length: int) -> np.ndarray:
    with path.open("rb") as file:
        return _read(file, offset, length)


def _read(file: BufferedReader, offset: int, length: int) -> np.ndarray:
    """Reads, where mapping would count every page of the source against the process's memory."""
    data = np.empty(length, np.uint8)
    file.seek(offset)
    if file.readinto(data.data) != length:
        raise _changed(file.name)
    return data


def _changed(path: object) -> InputError:
    return InputError(f"{path} changed while it was read. Wait until nothing writes to it, and run the command again.")


def write_range(descriptor: int, offset: int, data: memoryview) -> None:
    written = 0
    while written < len(data):  # A disk that fills up first takes a part, and only then fails.
        written += os.pwrite(descriptor, data[written:], offset + written)


def _list_files(root: Path, prefix: str = "") -> dict[str, int]:
    """Sizes by relative path. Hidden files are left out, among them the `._*` files of macOS."""
    files = {}
    for entry in sorted((root / prefix).iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_file():
            with suppress(FileNotFoundError):  # An uploaded shard may be removed this very moment.
                files[prefix + entry.name] = entry.stat().st_size
        elif entry.is_dir() and prefix.count("/") + 1 < _DEPTH and os.access(entry, os.R_OK | os.X_OK):
            files |= _list_files(root, f"{prefix}{entry.name}/")
    return files
