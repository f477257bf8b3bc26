"""This machine's cache of results that are slow to compute, such as measured costs and the hashes of large files."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import xxhash

from hubquant.text import expand_home


def cache_folder() -> Path:
    """Return the cache's folder: `$HUBQUANT_CACHE`, or else `hubquant` in the user's cache folder."""
    root = os.environ.get("HUBQUANT_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hubquant"
    return expand_home(root)


def cached_file(kind: str, key: object, suffix: str) -> Path:
    """Return the file for a key, which must cover all that the content depends on. `kind` names the subfolder."""
    return cache_folder() / kind / f"{xxhash.xxh3_128_hexdigest(repr(key).encode())}{suffix}"


def write_cached(
    kind: str, key: object, suffix: str, write: Callable[[IO[bytes]], object], most_bytes: int | None = None
) -> None:
    """Let `write` fill the key's file. Then delete the oldest others until this kind fits `most_bytes`."""
    path = cached_file(kind, key, suffix)
    with suppress(OSError):  # The run can go on without a cache, so a failed write is ignored.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            with (draft := Path(folder) / path.name).open("wb") as file:
                write(file)
            draft.replace(path)
        if most_bytes is not None:
            _delete_oldest(path, most_bytes)


def _delete_oldest(newest: Path, most_bytes: int) -> None:
    """Delete the oldest files beside `newest`, until the files with its suffix take at most `most_bytes`."""
    total = 0
    for path in sorted(newest.parent.glob(f"*{newest.suffix}"), key=lambda path: -path.stat().st_mtime_ns):
        total += path.stat().st_size
        if total > most_bytes and path != newest:
            path.unlink()


def load_cached(kind: str, key: object) -> Any:
    """Return the JSON value that was saved under the key, or None."""
    with suppress(OSError, ValueError):
        return json.loads(cached_file(kind, key, ".json").read_bytes())
    return None


def save_cached(kind: str, key: object, value: object) -> None:
    """Save a JSON value under the key."""
    write_cached(kind, key, ".json", lambda file: file.write(json.dumps(value).encode()))
