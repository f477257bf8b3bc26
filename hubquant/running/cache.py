"""Keeps measured costs, so that a ladder of presets takes one measurement."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

Table = dict[str, list[float]]


def cache_folder() -> Path:
    root = os.environ.get("HUBQUANT_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hubquant"
    return Path(root).expanduser()


def cached(key: object, measure: Callable[[], Table]) -> tuple[Table, bool]:
    """The table, and whether it was known. `key` must cover all that the measurement depends on."""
    path = cache_folder() / f"costs-{xxhash.xxh3_128_hexdigest(repr(key).encode())}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes()), True
    table = measure()
    with suppress(OSError):  # A cache that cannot be written costs time, not the run.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(table, file)
        Path(file.name).replace(path)
    return table, False
