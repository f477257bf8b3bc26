"""`--imatrix`: finds and loads llama.cpp's importance matrix, which then takes the place of a calibration."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import xxhash

from hubquant.checkpoints.file_store import FileStore, open_store
from hubquant.checkpoints.folder import Folder
from hubquant.errors import InputError
from hubquant.formats.gguf.imatrix_file import ImatrixFile, check_is_imatrix, parse_imatrix
from hubquant.options import Location
from hubquant.progress import Progress
from hubquant.records.files import IMATRIX_FILE, is_set_aside
from hubquant.text import abbreviate, expand_home, printable

# Publishers' names: imatrix.gguf, imatrix.dat, model.imatrix, model-imatrix.gguf and imatrix_unsloth.gguf_file.
_USUAL_NAME = re.compile(r"(?i)(.*imatrix(\.gguf|\.dat)?|(.*/)?imatrix[\w-]*\.(gguf|dat|gguf_file))")
_IN_REPO = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::(.+))?")
_IN_URL = re.compile(r"https?://.*/(?:blob|resolve)/[^/]+/([^?#]+).*")
_FILE_SUFFIXES = (".gguf", ".dat", ".imatrix")


@dataclass(frozen=True)
class GivenImatrix:
    """A matrix that the user has named. `title` is the file's name, or `repo:file`, and never a local path."""

    title: str
    hash: str
    content: ImatrixFile


def load_imatrix(location: Location, progress: Progress) -> GivenImatrix:
    """Load a file, or the matrix in a folder or a Hub repo. `org/repo:file` or a file's URL chooses among several."""
    store, file, size = _find(location)
    title = printable(f"{store.origin.repo}:{file}" if store.origin.repo else file.rpartition("/")[2])
    try:
        check_is_imatrix(title, size, lambda offset, length: store.read(file, offset, length).tobytes())
        store.fetch([file], progress)
        path = store.local_path(file) or store.path / file
        return _load(title, path, store.version(file))
    except PermissionError as error:
        raise InputError(f"--imatrix {location} cannot be read ({error.strerror}). Check its permissions.") from error


@lru_cache(maxsize=1)  # The rungs of a ladder share one copy, which has 0.5 GB for a large mixture.
def _load(title: str, path: Path, version: object) -> GivenImatrix:
    data = path.read_bytes()
    return GivenImatrix(title, xxhash.xxh3_64_hexdigest(data), parse_imatrix(title, data))


def _find(location: Location) -> tuple[FileStore, str, int]:
    """Return the store that holds the matrix, the file's name there, and its size."""
    text = os.fspath(location)
    path = expand_home(text)
    if path.is_file():
        return Folder(path.parent, listed=False), path.name, path.stat().st_size
    in_repo, in_url = _IN_REPO.fullmatch(text), _IN_URL.fullmatch(text)
    if text and path.is_dir():
        store, file = open_store(path), None
    elif text.startswith(("https://", "http://")):
        store, file = open_store(text), in_url and in_url[1]
    elif in_repo and isinstance(location, str) and not in_repo[1].endswith(_FILE_SUFFIXES):
        store, file = open_store(in_repo[1]), in_repo[2]
    else:
        raise InputError(f"--imatrix {text} is not a file. Give a file, or a Hub repo such as org/model-GGUF.")

    usual = [name for name in sorted(store.files) if _USUAL_NAME.fullmatch(name) and not is_set_aside(name)]
    if not file and (IMATRIX_FILE in usual or len(usual) == 1):
        file = IMATRIX_FILE if IMATRIX_FILE in usual else usual[0]
    if file in store.files:
        assert file
        return store, file, store.files[file]
    fault = f"has no {file}" if file else "has several importance matrices" if usual else "has no importance matrix"
    example = f"{store.origin.repo}:FILE" if store.origin.repo else "a path"
    choices = f": {abbreviate(usual, 8)}" if usual else ""
    raise InputError(f"{store.origin.title} {fault}. Give --imatrix the file's name, as {example}{choices}.")
