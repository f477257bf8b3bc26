"""Turns text into windows of tokens, and keeps evaluation off the text that calibrated."""

import base64
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import xxhash

from hubquant.errors import InputError
from hubquant.sources.texts import Document, Text

_CHARACTERS_PER_TOKEN = 6  # A first guess of how much to read.
_PHRASE = 16  # Tokens.
_MOST_MARKS = 4096
# Some templates print today's date, which would make each day's calibration another.
_FIXED_DATE = "{% macro strftime_now(format) %}1 January 2025{% endmacro %}"


def load_tokenizer(side_files: Mapping[str, bytes], model_type: str) -> Any:
    """Loads a copy of the tokenizer, so that the source's files stay untouched and its code is not run."""
    with tempfile.TemporaryDirectory() as folder:
        for name in (name for name in side_files if not name.endswith(".py")):
            (Path(folder) / name).parent.mkdir(parents=True, exist_ok=True)
            (Path(folder) / name).write_bytes(side_files[name])
        try:
            described = transformers.AutoConfig.for_model(model_type)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=described, trust_remote_code=False)
            if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # Some classes load without their files.
                raise ValueError("it has no vocabulary")
        except Exception as error:  # The tokenizers library raises nothing more specific.
            raise InputError(
                f"The source's tokenizer did not load ({str(error).splitlines()[0]}), and running the model needs it. "
                "Add tokenizer.json to the source, or use --method rtn."
            ) from error
    return tokenizer


def read_windows(text: Text, tokenizer: Any, count: int, length: int) -> torch.Tensor:
    """Up to `count` consecutive windows from the start of the text. Each begins as the tokenizer begins a text."""
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    own = length - len(start)
    parts, size, enough, tokens = [], 0, count * own * _CHARACTERS_PER_TOKEN, None
    for document in text.documents:
        parts.append(_render(document, tokenizer))
        size += len(parts[-1])
        if size > enough:
            if len(found := _encode(parts, tokenizer)) > count * own:
                tokens = found
                break
            enough *= 2
    tokens = _encode(parts, tokenizer) if tokens is None else tokens
    count = min(count, len(tokens) // own)
    windows = torch.tensor(tokens[: count * own], dtype=torch.long).view(count, own)
    return torch.cat([torch.tensor(start, dtype=torch.long).expand(count, -1), windows], dim=1)


def fingerprint(windows: torch.Tensor) -> dict[str, Any]:
    """Hashes of one in `every` of the text's phrases. They recognise the text under any name, and do not reveal it."""
    every = min(64, windows.numel() // _MOST_MARKS + 1)
    marks = np.unique(_marks(windows.flatten(), every))
    return {"every": every, "marks": base64.b64encode(marks.astype("<u4").tobytes()).decode()}


def windows_hash(windows: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(repr(windows.tolist()).encode())


def shortest_window(seen: Mapping[str, Any]) -> int:
    """A window of the text must be this long to be all but sure to hold a phrase with a mark."""
    return _PHRASE + 7 * int(seen["every"])


def unseen(windows: torch.Tensor, seen: Mapping[str, Any]) -> torch.Tensor:
    """The windows that are not in the fingerprinted text. A chat template's few fixed phrases do not count."""
    known = np.frombuffer(base64.b64decode(seen["marks"]), "<u4")
    shared = (np.isin(_marks(window, seen["every"]), known) for window in windows)
    return windows[torch.tensor([not found.any() or found.mean() < 0.25 for found in shared], dtype=torch.bool)]


def _marks(window: torch.Tensor, every: int) -> np.ndarray:
    tokens = window.numpy().astype(np.uint64)
    hashes = np.zeros(max(0, len(tokens) - _PHRASE + 1), np.uint64)
    for position in range(_PHRASE):
        hashes = (hashes + tokens[position : position + len(hashes)]) * np.uint64(0x9E3779B97F4A7C15)
    marks = (hashes >> np.uint64(32)).astype(np.uint32)
    return marks[marks % every == 0]  # type: ignore[no-any-return]


def _encode(parts: list[str], tokenizer: Any) -> list[int]:
    text = "".join(parts).encode(errors="replace").decode()  # JSON can spell half of a character.
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _render(document: Document, tokenizer: Any) -> str:
    if isinstance(document, str):
        return document
    if not tokenizer.chat_template:
        return "".join(f"{turn['role']}: {turn['content']}\n\n" for turn in document)
    try:
        template = _FIXED_DATE + tokenizer.get_chat_template()
        return str(tokenizer.apply_chat_template(document, tokenize=False, chat_template=template))
    except Exception as error:  # A template can raise what it likes.
        raise InputError(
            f"The chat template refuses the chat that begins {document[0]['content'][:40]!r}: {error}."
        ) from error
