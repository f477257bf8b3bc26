"""The interface to a model's files, in a folder or on the Hub, and the functions that open and read them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

import numpy as np

from hubquant.checkpoints.folder import Folder
from hubquant.errors import InputError
from hubquant.json_text import parse_object
from hubquant.model.dtypes import DTYPES
from hubquant.model.tensors import Tensor
from hubquant.progress import Progress
from hubquant.records.checksum import start_checksum
from hubquant.records.results import Origin
from hubquant.text import expand_home

_CHUNK = 1 << 20
_HUB_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/([^/?#]+/[^/?#]+?)(?:\.git)?"
    r"(?:/(tree|blob|resolve|commit)/([^/?#]+)/?([^?#]*))?/?(?:[?#].*)?"
)


class FileStore(Protocol):
    """The files of a model or dataset: a local `Folder`, a `HubRepo`, or an adapter's `Overlay` on its base."""

    path: Path  # The folder that holds the files, or will hold them after `fetch`.
    files: dict[str, int]  # Each file's size, by its relative path.
    origin: Origin

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        """Return a range of a file's bytes, as an array of uint8."""

    def is_local(self, file: str) -> bool:
        """Return whether the file can be read without the network."""

    def local_path(self, file: str) -> Path | None:
        """Return the file's path on this machine, or None if the file is not here."""
        return None

    def version(self, file: str) -> object:
        """Return a value that changes whenever the file's content may have changed, without reading the file."""
        return None

    def fetch(self, files: Iterable[str], progress: Progress) -> None:
        """Download whole files to this machine."""
        return


def read_file(store: FileStore, file: str) -> bytes:
    """Return all bytes of a file."""
    return store.read(file, 0, store.files[file]).tobytes()


def read_object(store: FileStore, file: str) -> dict[str, Any]:
    """Parse a file that holds a JSON object. Return {} if the store has no such file."""
    return parse_object(read_file(store, file), file) if file in store.files else {}


def read_rows(store: FileStore, tensor: Tensor, start: int, stop: int) -> np.ndarray:
    """Return the rows `start:stop` of a tensor, in the dtype in which they are stored."""
    first, last = tensor.span(start, stop)
    data = store.read(tensor.file, first, last - first)
    return data.view(DTYPES[tensor.dtype]).reshape(stop - start, tensor.columns)


def tensor_checksum(store: FileStore, tensor: Tensor) -> str:
    """Return the checksum of a tensor's stored bytes."""
    checksum = start_checksum(tensor)
    for start in range(0, tensor.nbytes, _CHUNK):
        checksum.update(store.read(tensor.file, tensor.offset + start, min(_CHUNK, tensor.nbytes - start)).data)
    return checksum.hexdigest()


def header_bytes(store: FileStore, file: str, tensors: Iterable[Tensor]) -> bytes:
    """Return everything that comes before the file's first tensor."""
    length = min((tensor.offset for tensor in tensors if tensor.file == file), default=0)
    return store.read(file, 0, length).tobytes()


def open_store(location: str | os.PathLike[str], revision: str | None = None) -> FileStore:
    """Open a local folder, a Hub id or a Hub URL."""
    text = os.fspath(location)
    path = expand_home(text)
    if text and path.is_dir():
        folder = Folder(path)
        if revision not in (None, folder.origin.commit):
            raise InputError(f"--revision applies to Hub repos, and {text} is a folder. Leave it out.")
        return folder
    if path.is_file():
        raise InputError(f"{text} is a file. Give the folder that holds config.json and the .safetensors files.")
    if url := _HUB_URL.fullmatch(text.strip()):
        repo, page, ref, inner_path = url.groups()
        if page == "tree" and inner_path:  # Otherwise the model at the repo's root would be opened by mistake.
            raise InputError(
                f"{text} names a subfolder, or a revision with a slash in it. Download that folder with `hf download "
                f"{repo}` and give its path, or give {repo} with --revision."
            )
        text, revision = repo, revision or (ref and unquote(ref))
    elif not isinstance(location, str) or text.startswith((".", "/", "~")):
        raise InputError(f"The folder {text} does not exist. Give a model's folder, or a Hub id such as org/model.")
    return open_repo(text, revision)


def open_repo(repo: str, revision: str | None, kind: str = "model") -> FileStore:
    """Open a Hub repo of the `kind` "model" or "dataset". In offline mode, open its snapshot in the Hub's cache."""
    from hubquant.checkpoints.hub_repo import open_hub_repo  # The Hub's client is slow to import.

    return open_hub_repo(repo, revision, kind)


def download_advice(store: FileStore) -> str:
    """Return a sentence that tells the user to download a Hub repo, or "" for a folder.

    The sentence goes before the advice to give a subfolder, because a Hub id cannot name a subfolder.
    """
    return f"Run `hf download {store.origin.repo} --local-dir {store.origin.name}`. " if store.origin.repo else ""
