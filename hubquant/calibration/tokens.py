"""Turns text into windows of tokens, and recognises the calibration text so that evaluation can avoid it."""

import base64
import json
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import xxhash

from hubquant.checkpoints.text_datasets import Document, Message, Text
from hubquant.errors import InputError

_CHARACTERS_PER_TOKEN = 6  # A first guess of how much text to read.
# A long document is cut this far beyond the needed tokens, so that the cut cannot change how they are tokenized.
_SPARE_CHARACTERS, _SPARE_TOKENS = 1 << 16, 1024
_SPREAD_TOKENS = 4096  # This much of the bundled text has prose, code, a chat, a manual and a second language.
_PHRASE_TOKENS = 16  # The length of the phrases that a fingerprint hashes.
_MOST_HASHES = 4096  # A fingerprint keeps about this many hashes, or one in 64 for a very long text.
# Some templates print today's date, which would change the calibration text every day.
_FIXED_DATE = "{% macro strftime_now(format) %}1 January 2025{% endmacro %}"


def load_tokenizer(side_files: Mapping[str, bytes], model_type: str) -> Any:
    """Load the tokenizer from a copy of its files, so that the source stays untouched and its code is not run."""
    with tempfile.TemporaryDirectory() as folder:
        for name in (name for name in side_files if not name.endswith(".py")):
            (Path(folder) / name).parent.mkdir(parents=True, exist_ok=True)
            (Path(folder) / name).write_bytes(side_files[name])
        try:
            config = transformers.AutoConfig.for_model(model_type)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
            if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # Some classes load without their files.
                raise ValueError("it has no vocabulary")
        except Exception as error:  # The tokenizers library raises nothing more specific.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InputError(
                f"The source's tokenizer did not load ({cause}), and running the model needs it. "
                "Add tokenizer.json to the source, or use --method rtn."
            ) from error
    return tokenizer


def read_windows(text: Text, tokenizer: Any, count: int, length: int, spread: bool = False) -> torch.Tensor:
    """Return up to `count` windows from the start of the text, each with BOS if the tokenizer adds it.

    The windows are consecutive. With `spread`, few and short windows get gaps, and so sample many documents.
    """
    bos = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    text_tokens = length - len(bos)
    stride = (max(length, _SPREAD_TOKENS // count) if spread else length) - len(bos)
    documents = (_render(document, tokenizer, text.bundled) for document in text.documents)
    tokens = _first_tokens(documents, tokenizer, count * stride)
    count = min(count, len(tokens) // stride)
    windows = torch.tensor(tokens[: count * stride], dtype=torch.long).view(count, stride)[:, :text_tokens]
    return torch.cat([torch.tensor(bos, dtype=torch.long).expand(count, -1), windows], dim=1)


def fingerprint(windows: torch.Tensor) -> dict[str, Any]:
    """Hash a sample of the text's phrases. The hashes identify the text under any file name, but do not reveal it."""
    every = min(64, windows.numel() // _MOST_HASHES + 1)
    hashes = np.unique(_phrase_hashes(windows.flatten(), every))
    return {"every": every, "marks": base64.b64encode(hashes.astype("<u4").tobytes()).decode()}


def windows_hash(windows: torch.Tensor) -> str:
    """Return a hash that identifies these exact windows."""
    return xxhash.xxh3_64_hexdigest(repr(windows.tolist()).encode())


def shortest_window(fingerprint: Mapping[str, Any]) -> int:
    """Return the length from which a window of the fingerprinted text almost surely contains a hashed phrase."""
    return _PHRASE_TOKENS + 7 * int(fingerprint["every"])


def unseen_windows(windows: torch.Tensor, fingerprint: Mapping[str, Any]) -> torch.Tensor:
    """Return the windows that are not from the fingerprinted text.

    A window counts as unseen if under a quarter of its hashes match. A few may match, because a chat template repeats
    fixed phrases.
    """
    seen_hashes = np.frombuffer(base64.b64decode(fingerprint["marks"]), "<u4")
    by_window = (np.isin(_phrase_hashes(window, fingerprint["every"]), seen_hashes) for window in windows)
    is_unseen = [not matches.any() or matches.mean() < 0.25 for matches in by_window]
    return windows[torch.tensor(is_unseen, dtype=torch.bool)]


def _phrase_hashes(window: torch.Tensor, every: int) -> np.ndarray:
    """Hash each phrase of the window, and return the hashes that are multiples of `every`."""
    tokens = window.numpy().astype(np.uint64)
    hashes = np.zeros(max(0, len(tokens) - _PHRASE_TOKENS + 1), np.uint64)
    for position in range(_PHRASE_TOKENS):
        hashes = (hashes + tokens[position : position + len(hashes)]) * np.uint64(0x9E3779B97F4A7C15)
    high_halves = (hashes >> np.uint64(32)).astype(np.uint32)
    return high_halves[high_halves % every == 0]  # type: ignore[no-any-return]


def _first_tokens(documents: Iterable[str], tokenizer: Any, needed: int) -> list[int]:
    """Tokenize the start of the documents, and return at least `needed` tokens, or all that there are.

    No more text is tokenized than necessary, because a tokenizer takes about 300 bytes for each character.
    """
    parts: list[str] = []
    size, enough = 0, needed * _CHARACTERS_PER_TOKEN
    for part in documents:
        cut = max(0, enough - size) + _SPARE_CHARACTERS
        while cut < len(part):
            if len(tokens := _encode([*parts, part[:cut]], tokenizer)) > needed + _SPARE_TOKENS:
                return tokens
            cut *= 2
        parts.append(part)
        size += len(part)
        if size > enough:
            if len(tokens := _encode(parts, tokenizer)) > needed:
                return tokens
            enough *= 2
    return _encode(parts, tokenizer)


def _encode(parts: list[str], tokenizer: Any) -> list[int]:
    text = "".join(parts).encode(errors="replace").decode()  # JSON can hold a lone surrogate.
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _render(document: Document, tokenizer: Any, is_bundled: bool) -> str:
    """Return a document as text. A chat goes through the chat template, if there is one."""
    if isinstance(document, str):
        return document
    plain = [_with_calls_as_text(message) for message in document]
    without_template = "".join(f"{message['role']}: {message['content']}\n\n" for message in plain)
    if not tokenizer.chat_template:
        return without_template
    try:
        template = _FIXED_DATE + tokenizer.get_chat_template()
        if "tool_calls" in template and plain != document:
            with suppress(Exception):  # Some templates take only one call in a turn, or only their own kind of id.
                return str(tokenizer.apply_chat_template(document, tokenize=False, chat_template=template))
        return str(tokenizer.apply_chat_template(plain, tokenize=False, chat_template=template))
    except Exception as error:  # A template can raise any exception.
        if is_bundled:  # The user cannot edit the bundled chats.
            return without_template
        raise InputError(
            f"The chat template refuses the chat that begins {document[0]['content'][:40]!r}: {error}."
        ) from error


def _with_calls_as_text(message: Message) -> Message:
    """Turn a message's tool calls into lines of JSON, for a template that would drop or refuse them."""
    calls = (json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ()))
    content = "\n".join(filter(None, [message["content"], *calls]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
