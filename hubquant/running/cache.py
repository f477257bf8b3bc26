"""Keeps measured costs, so that a ladder of presets takes one measurement."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import xxhash

Table = dict[str, list[float]]


def cache_folder() -> Path:
    root = os.environ.get("HUBQUANT_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hubquant"
    return Path(root).expanduser()


def load_costs(key: object) -> Table | None:
    """`key` must cover all that the measurement depends on."""
    with suppress(OSError, ValueError):
        return dict(json.loads(_file_for(key).read_bytes()))
    return None


def save_costs(key: object, table: Table) -> None:
    with suppress(OSError):  # A cache that cannot be written costs time, not the run.
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=cache_folder(), delete=False) as file:
            json.dump(table, file)
        Path(file.name).replace(_file_for(key))


def _file_for(key: object) -> Path:
    return cache_folder() / f"costs-{xxhash.xxh3_128_hexdigest(repr(key).encode())}.json"
