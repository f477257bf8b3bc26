"""Removes the credentials and local paths that training left in a model's files. A clean file keeps its exact bytes."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from hubquant.errors import InputError
from hubquant.json_text import decode_text, dump_object, parse_json
from hubquant.records.files import is_vocabulary
from hubquant.redaction import CREDENTIAL, HIDDEN, redact

_CREDENTIAL_KEY = re.compile(
    r"token|(.*[_.-])?((hf|hub|huggingface|auth|access|api|bearer|github|session)[_-]?token|password|secret"
    r"|(api|access|secret|private|hf|wandb)[_-]?key(_id)?|authorization)",
    re.IGNORECASE,
)
_CREDENTIAL_VALUE = re.compile(r"[^<\[*].{5,}")  # Neither a special token nor a placeholder, such as <HUB_TOKEN>.
_HEX_CREDENTIAL_KEY = re.compile(r".*(token|key)", re.IGNORECASE)
_HEX_CREDENTIAL = re.compile(r"[0-9a-fA-F]{32,}")
# These keys hold text such as stop strings, which is kept even if it looks like a path.
_TEXT_KEY = re.compile(r"stop|\w*(strings?|words|sequences?)")
# These keys hold a vocabulary's tokens, which may be any text.
_TOKENS_KEY = re.compile(
    r"added_tokens_decoder|\w+_special_tokens|(bos|eos|unk|sep|pad|cls|mask|image|video|audio)_token"
)
_LOCAL_PATH = re.compile(r"(/[\w.@-]+/[^\s/]|~/|\.\./|[A-Za-z]:[\\/]|\\\\\w|file://)[^\n{]*")
_PATH_KEY = re.compile(r"(.*_)?(file|dir)|.*_path")
_SOURCE_NAME_KEYS = ("name_or_path", "_name_or_path")  # Always removed, because a local path can look like a Hub id.


def scrubbed_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config without the entries that hold a credential or a local path."""
    return {
        key: value if _TOKENS_KEY.fullmatch(str(key)) else _scrubbed_value(value, bool(_TEXT_KEY.fullmatch(str(key))))
        for key, value in config.items()
        if not _is_credential_entry(str(key), value) and not _is_path_entry(str(key), value)
    }


def scrubbed_file(file: str, data: bytes) -> bytes:
    """Return a file without its private data.

    A JSON file loses its private entries. In any other file, each credential is overwritten with asterisks.
    """
    if is_vocabulary(file):
        return data
    if (content := _json_in(file, data)) is not None:
        scrubbed = _scrubbed_value(content)
        return data if scrubbed == content else dump_object(scrubbed)
    # Latin-1 gives each byte one character, so a PDF or a safetensors file keeps its offsets.
    data = CREDENTIAL.sub(lambda match: "*" * len(match[0]), data.decode("latin-1")).encode("latin-1")
    if places := credentials_in(file, data):
        raise InputError(f"{file} holds a credential ({places[0]}), and would be published. Remove the credential.")
    return data


def credentials_in(file: str, data: bytes) -> list[str]:
    """Return where a file holds credentials, as in `key use_auth_token` or `line 3`, without quoting them."""
    if is_vocabulary(file):
        return []
    if (content := _json_in(file, data)) is not None:
        return [redact(f"key {key}") for key in dict.fromkeys(_credential_keys(content, ""))]
    text = decode_text(data, errors="replace")
    lines = (text.count("\n", 0, match.start()) + 1 for match in CREDENTIAL.finditer(text))
    return [f"line {line}" for line in dict.fromkeys(lines)]


def is_private_text(text: str) -> bool:
    """Return whether the text is a local path or holds a credential."""
    return bool(_LOCAL_PATH.fullmatch(text) or CREDENTIAL.search(text))


def _json_in(file: str, data: bytes) -> Any:
    """Parse a JSON file. Return None for any other file."""
    with suppress(InputError):
        return parse_json(data, file) if file.endswith(".json") else None
    return None


def _scrubbed_value(value: Any, is_text: bool = False) -> Any:
    """Return a JSON value without private data. With `is_text`, a list keeps the items that look like paths."""
    if isinstance(value, Mapping):
        return scrubbed_config(value)
    if isinstance(value, list):
        kept = (item for item in value if is_text or not (isinstance(item, str) and _LOCAL_PATH.fullmatch(item)))
        return [_scrubbed_value(item, is_text) for item in kept]
    return CREDENTIAL.sub(HIDDEN, value) if isinstance(value, str) else value


def _is_credential_entry(key: str, value: Any) -> bool:
    if "." not in key and CREDENTIAL.search(key):  # Dotted keys are module names, of which there may be 50,000.
        return True
    if not isinstance(value, str) or _TOKENS_KEY.fullmatch(key):
        return False
    if _HEX_CREDENTIAL.fullmatch(value) and _HEX_CREDENTIAL_KEY.fullmatch(key):
        return True
    return bool(CREDENTIAL.fullmatch(value) or (_CREDENTIAL_KEY.fullmatch(key) and _CREDENTIAL_VALUE.fullmatch(value)))


def _is_path_entry(key: str, value: Any) -> bool:
    if not value or not isinstance(value, str) or _TOKENS_KEY.fullmatch(key) or _TEXT_KEY.fullmatch(key):
        return False
    is_named_as_path = _PATH_KEY.fullmatch(key) and value.startswith(("/", "./"))
    return bool(key in _SOURCE_NAME_KEYS or is_named_as_path or _LOCAL_PATH.fullmatch(value))


def _credential_keys(value: Any, key: str) -> Iterator[str]:
    """Yield the keys within a JSON value that hold a credential. `key` is the key of the value itself."""
    if isinstance(value, Mapping):
        for inner_key, inner in value.items():
            if _is_credential_entry(inner_key, inner):
                yield inner_key
            elif not _TOKENS_KEY.fullmatch(inner_key):
                yield from _credential_keys(inner, inner_key)
    elif isinstance(value, list):
        for item in value:
            yield from _credential_keys(item, key)
    elif isinstance(value, str) and CREDENTIAL.search(value):
        yield key
