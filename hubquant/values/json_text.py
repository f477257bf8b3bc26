"""JSON files as editors save them."""

import json
from typing import Any

from hubquant.errors import InputError


def refuse_lfs_pointer(start: bytes, file: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def parse_object(data: bytes, file: str) -> dict[str, Any]:
    """The object in `data`. Given bytes, `json` detects a BOM and UTF-16 by itself."""
    refuse_lfs_pointer(data, file)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}). Mend it, or download it again.") from error
    if not isinstance(value, dict):
        raise InputError(f"{file} does not hold a JSON object. Mend it, or download it again.")
    return value


def dump_object(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
