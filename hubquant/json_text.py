"""JSON files as editors save them."""

import json
from typing import Any

from hubquant.errors import InputError

_DEEPEST = 50  # Far more than any model's file has, and far less than would overflow the stack of what copies it.


def refuse_lfs_pointer(start: bytes, file: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def parse_object(data: bytes, file: str) -> dict[str, Any]:
    """The object in `data`. Given bytes, `json` detects a BOM and UTF-16 by itself."""
    refuse_lfs_pointer(data, file)
    try:
        value = shallow(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}). Mend it, or download it again.") from error
    if not isinstance(value, dict):
        raise InputError(f"{file} does not hold a JSON object. Mend it, or download it again.")
    return value


def shallow(value: Any) -> Any:
    """The value, or a ValueError if it is nested too deeply."""
    level: list[Any] = [[value]]
    for _ in range(_DEEPEST + 1):
        inner = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [each for each in inner if isinstance(each, (dict, list))]):
            return value
    raise ValueError(f"it is nested more than {_DEEPEST} deep")


def dump_object(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
