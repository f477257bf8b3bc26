"""Reads calibration and evaluation text: the bundled corpus, a text or JSON file, a Python list or a Hub dataset."""

import fnmatch
import gzip
import io
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hubquant.checkpoints.file_store import open_repo
from hubquant.errors import InputError
from hubquant.json_text import decode_text, detect_encoding
from hubquant.progress import Progress
from hubquant.text import abbreviate, expand_home, install_command

Message = dict[str, Any]  # As chat templates take it: a role, text as its content, and perhaps tool calls.
Document = str | list[Message]  # Text, or a chat.
GIVEN_IN_PYTHON = "a list of texts"
_CORPUS = Path(__file__).with_name("corpus")
_TEXT_KEYS = ("text", "content", "document")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_RECORDS_FOR_FIELD = 100  # If none of a file's first records has a usual field, its only text field is used.
_LONGEST_PIECE = 1 << 20  # A line of plain text with more characters is read in pieces.
_ROLES = {"human": "user", "gpt": "assistant"}
_DATA_FILE = re.compile(r".*\.(txt|jsonl|ndjson|json|parquet)(\.gz)?")
_DATASET = re.compile(r"(?:(?:https?://)?(?:huggingface|hf)\.co/datasets/)?(\w[\w.-]*/[\w.-]+)/?(?::(.+))?")


@dataclass(frozen=True)
class Text:
    """A lazy stream of documents. `title` names the text without a local path, so that it can be published."""

    title: str
    documents: Iterator[Document]
    bundled: bool = False


def open_text(location: str | os.PathLike[str] | Sequence[Any] | None, purpose: str, progress: Progress) -> Text:
    """Open a file, a Hub dataset or a list of documents. With None, open the bundled text.

    `purpose` is "calibration" or "evaluation". It selects the bundled file, or a dataset's preferred split. The items
    of a list have the same forms as the records of a JSON file.
    """
    if location is None:
        bundled = _CORPUS / f"{purpose}.jsonl"
        return Text(
            f"hubquant's bundled {purpose} text (model-generated)", _read_documents(bundled, bundled.name), True
        )
    if not isinstance(location, str | os.PathLike):
        items = ((item, f"The {purpose} text, item {number}") for number, item in enumerate(location, 1))
        return Text(GIVEN_IN_PYTHON, _to_documents(items))
    path = expand_home(location)
    if path.is_file():
        return Text(path.name, _read_documents(path, path.name))
    if not (dataset := match_dataset(str(location))):
        raise InputError(
            f"{location} is not a file. Give a text file, a JSON Lines file or a Hub dataset such as org/name."
        )
    return Text(":".join(filter(None, dataset.groups())), _read_dataset(dataset[1], dataset[2], purpose, progress))


def bundled_evaluation_by_kind() -> dict[str, Text]:
    """Return the bundled evaluation text, split into prose, code, dialogue and other languages."""
    file, documents = _CORPUS / "evaluation.jsonl", defaultdict(list)
    for line, document in zip(file.read_bytes().splitlines(), _read_documents(file, file.name), strict=True):
        kind = json.loads(decode_text(line))["kind"]
        documents[kind if kind in ("prose", "code", "dialogue") else "other languages"].append(document)
    return {kind: Text(kind, iter(of_kind), True) for kind, of_kind in documents.items()}


def match_dataset(location: str) -> re.Match[str] | None:
    """Match a Hub dataset, `org/name[:pattern]`, with the id and the pattern as groups. Return None for a file."""
    match = _DATASET.fullmatch(location)
    return None if not match or _DATA_FILE.fullmatch(match[1]) or Path(location).exists() else match


def _read_dataset(name: str, pattern: str | None, purpose: str, progress: Progress) -> Iterator[Document]:
    """Yield the documents of a Hub dataset, starting with the split for `purpose`. Files are downloaded as needed."""
    repo = open_repo(name, None, "dataset")
    data = [file for file in repo.files if _DATA_FILE.fullmatch(file) and not file.startswith("dataset_info")]
    if not (files := fnmatch.filter(data, f"*{pattern or ''}*")):
        condition = f" that matches {pattern}" if pattern else ""
        raise InputError(f"{name} has no text, JSON or Parquet file{condition}.")
    splits = ("train",) if purpose == "calibration" else ("test", "valid")
    for file in sorted(files, key=lambda file: (not any(split in file for split in splits), file)):
        repo.fetch([file], progress)
        if not (path := repo.local_path(file)):
            raise InputError(f"{file} of {name} is too large to download. Choose another file with {name}:PATTERN.")
        yield from _read_documents(path, file)


def _read_documents(path: Path, name: str) -> Iterator[Document]:
    """Yield the documents of a Parquet, JSON, JSON Lines or plain text file. Each plain text line is a document."""
    if name.endswith(".parquet"):
        yield from _to_documents((row, f"{name}, row {n}") for n, row in enumerate(_parquet_rows(path, name), 1))
        return
    is_json = re.search(r"\.(jsonl?|ndjson)(\.gz)?$", name)
    start = next((piece for _, piece in _lines(path, name, _LONGEST_PIECE) if piece.strip()), "")
    lines = _lines(path, name, -1 if is_json or re.match(r'\s*\{\s*"', start) else _LONGEST_PIECE)
    number, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    if is_json and re.match(r'\s*\[(?!\s*\{\s*"(role|from|content)")', first):  # A list of records, not of messages.
        items = _parse_json("".join(chain([first], (line for _, line in lines))), name, number)
        yield from _to_documents((item, f"{name}, item {position}") for position, item in enumerate(items, 1))
    elif is_json or re.match(r'\s*\{\s*".*\}\s*$', first):
        filled = ((position, line.rstrip()) for position, line in chain([(number, first)], lines) if line.strip())
        yield from _to_documents(
            (_parse_json(line, name, position), f"{name}, line {position}") for position, line in filled
        )
    else:
        yield from chain([first], (line for _, line in lines))


def _lines(path: Path, name: str, longest: int) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. A line is split after `longest` characters, unless `longest` is -1."""
    number = 1
    try:
        with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
            encoding = detect_encoding(file.read(4))
            file.seek(0)
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            while line := text.readline(longest):
                if re.search("[\0\udc80-\udcff]", line):
                    raise InputError(f"{name}, line {number}, is not UTF-8 or UTF-16 text. Save the file as UTF-8.")
                yield number, line
                number += line.endswith("\n")
    except (UnicodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is damaged after line {number - 1} ({error}). Save the file as UTF-8.") from error


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(f"{name}, line {line}, is not valid JSON. Each line must be one object.") from error


def _to_documents(records: Iterator[tuple[Any, str]]) -> Iterator[Document]:
    """Turn records into documents. Each record comes with its position, for error messages.

    If none of the first records has a field with a usual name, the only text field is used. That field must be the same
    throughout the file, so that a record's label is never mistaken for its text.
    """
    first_records: list[tuple[Any, str]] = []
    for record, place in islice(records, _RECORDS_FOR_FIELD):
        first_records.append((record, place))
        if _text_fields(record):
            break
    has_usual_field = bool(first_records and _text_fields(first_records[-1][0]))
    guessed_field = None
    for record, place in chain(first_records, records):
        if isinstance(record, dict):
            usual_fields = _text_fields(record)
            candidates = [key for key, value in record.items() if isinstance(value, str | list)]
            if usual_fields or (has_usual_field and len(candidates) < 2):
                record = next((record[key] for key in usual_fields if record[key] is not None), "")
            elif len(candidates) == 1 and guessed_field in (None, candidates[0]):
                record = record[guessed_field := candidates[0]]
            else:
                raise InputError(
                    f'{place}, has the fields {abbreviate(record) or "none"}. Call the one to use "text" or "messages".'
                )
        yield _to_document(record, place)


def _text_fields(record: Any) -> list[str]:
    """List the record's fields that have a usual name for a chat or a text, in order of preference."""
    fields = record.items() if isinstance(record, dict) else ()
    keys = {str(key).lower(): key for key, value in fields if isinstance(value, str | list | None)}
    return [keys[name] for name in (*_CHAT_KEYS, *_TEXT_KEYS) if name in keys]


def _to_document(record: Any, place: str) -> Document:
    """Turn a record into a chat, or into text that ends in a blank line."""
    if isinstance(record, str):
        return record.strip("\n") + "\n\n" if record.strip() else ""
    try:
        messages = [_to_message(turn) for turn in record]
    except (TypeError, AttributeError, KeyError):
        messages = []
    if not messages or not all(isinstance(message[key], str) for message in messages for key in ("role", "content")):
        raise InputError(f'{place}, is neither text nor a list of messages with a "role" and a "content". Mend it.')
    return messages


def _to_message(turn: Any) -> Message:
    """Turn a chat turn in OpenAI's or ShareGPT's form into a message. A turn with tool calls may lack content."""
    role, legacy_call = turn.get("role", turn.get("from")), turn.get("function_call")
    calls = _parsed_if_json(turn.get("tool_calls")) or ([legacy_call] if legacy_call else [])
    key = "value" if "value" in turn and "content" not in turn else "content"
    content = turn.get(key) if calls else turn[key]
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if _ROLES.get(role, role) == "tool" and not is_parts and not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False, default=str)  # A server gets a tool's result as JSON text.
    if isinstance(content, list):  # Keep only the text parts.
        content = "".join(part.get("text") or "" for part in content)
    message = {"role": _ROLES.get(role, role), "content": "" if content is None else content}
    if calls:
        message["tool_calls"] = [_to_tool_call(call) for call in calls]
    if message["role"] == "tool":
        message |= {key: turn[key] for key in ("tool_call_id", "name") if turn.get(key)}
    return message


def _to_tool_call(call: Any) -> dict[str, Any]:
    """Turn a tool call into the form that chat templates take, with its arguments parsed from JSON text."""
    function = call.get("function") or call
    arguments = _parsed_if_json(function.get("arguments")) or {}
    identified = {"id": call["id"]} if call.get("id") else {}
    return {**identified, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parsed_if_json(value: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _parquet_rows(path: Path, name: str) -> Iterator[dict[str, Any]]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise InputError(f"Reading {name} needs pyarrow. Run: {install_command('calibrate')}") from error
    try:
        for batch in parquet.ParquetFile(path).iter_batches(256):
            yield from batch.to_pylist()
    except ArrowException as error:
        raise InputError(f"{name} is not a Parquet file ({error}). Download it again.") from error
