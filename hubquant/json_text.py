"""Decodes text and JSON files in the encodings that editors save, and refuses broken ones with a remedy."""

import codecs
import json
from collections.abc import Mapping
from typing import Any

from hubquant.errors import InputError

_CHUNK_BYTES = 1 << 20
_MAX_DEPTH = 50  # No model's file is this deep, and recursive code handles this depth without overflowing the stack.


def is_lfs_pointer(start: bytes) -> bool:
    """Return whether a file that begins with these bytes is a Git LFS pointer."""
    return start.startswith(b"version https://git-lfs")


def refuse_lfs_pointer(start: bytes, file: str) -> None:
    """Raise InputError if a file that begins with the bytes `start` is a Git LFS pointer."""
    if is_lfs_pointer(start):
        raise InputError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def detect_encoding(start: bytes) -> str:
    """Return the encoding of a file that begins with these bytes: UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    return json.detect_encoding(start)


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode a file in UTF-8, UTF-16 or UTF-32, and drop its BOM. `errors` is as for `bytes.decode`."""
    return data.decode(detect_encoding(data), errors)


def as_utf8(data: bytes, file: str) -> bytes:
    """Re-encode a file as UTF-8 without a BOM, the only encoding that model loaders read.

    Raises InputError unless the file is in UTF-8, UTF-16 or UTF-32.
    """
    try:
        if detect_encoding(data) != "utf-8":
            return decode_text(data).encode()
        # Validate in chunks, because a large tokenizer would take four times its size as one string.
        chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
        for _ in codecs.iterdecode(chunks, "utf-8"):
            pass
    except UnicodeDecodeError as error:
        raise _not_utf8(file) from error
    return data


def _not_utf8(file: str) -> InputError:
    return InputError(f"{file} is not UTF-8 text. Save it as UTF-8, or download it again.")


def parse_json(data: bytes, file: str) -> Any:
    """Parse the bytes of a JSON file. Raises an InputError that names `file` if they are not valid."""
    refuse_lfs_pointer(data, file)
    try:
        return check_nesting(json.loads(decode_text(data, errors="surrogatepass")))
    except UnicodeDecodeError as error:
        raise _not_utf8(file) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}). Mend it, or download it again.") from error


def parse_object(data: bytes, file: str) -> dict[str, Any]:
    """Parse the bytes of a JSON file that must hold an object."""
    value = parse_json(data, file)
    if not isinstance(value, dict):
        raise InputError(f"{file} does not hold a JSON object. Mend it, or download it again.")
    return value


def read_object(files: Mapping[str, bytes], file: str) -> dict[str, Any]:
    """Parse one of `files` as a JSON object. Return an empty object if the file is missing."""
    return parse_object(files[file], file) if file in files else {}


def check_nesting(value: Any) -> Any:
    """Return a parsed JSON value unchanged. Raises ValueError if the value is nested too deeply."""
    level: list[Any] = [[value]]
    for _ in range(_MAX_DEPTH + 1):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, (dict, list))]
        if not level:
            return value
    raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")


def dump_object(value: dict[str, Any] | list[Any]) -> bytes:
    """Return the bytes of an indented JSON file that holds the value."""
    return json.dumps(value, indent=2).encode() + b"\n"
