"""Tells whether a tokenizer, a template or a config beside the weights can be loaded."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec

from hubquant.errors import InputError
from hubquant.json_text import parse_object, refuse_lfs_pointer
from hubquant.records.files import EMBEDDING_STEPS

_TOKEN_ID = re.compile(rb'[^\\]":\s*(\d+)')
_GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")  # transformers' own, which changes no syntax.
_NORMALIZER_FIELD = 3  # Of a SentencePiece model. It follows the pieces and the trainer's settings.


class _AddedToken(msgspec.Struct):
    id: int


class _Model(msgspec.Struct):
    vocab: msgspec.Raw = msgspec.Raw(b"{}")


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []


def fault_in(file: str, data: bytes) -> str | None:
    """Why a loader would fail on this file, if that can be told from the file alone."""
    try:
        refuse_lfs_pointer(data, file)
        text = b'{"steps": %s}' % data if file == EMBEDDING_STEPS else data  # This one holds a list.
        content = parse_object(text, file) if file.endswith(".json") else {}
    except InputError as error:
        return str(error)
    if not data.strip() or (file == "tokenizer.json" and not content.get("model")):
        return f"{file} is empty."
    given = data.decode(errors="replace") if file.endswith(".jinja") else content.get("chat_template")
    templates = (
        [each.get("template") for each in given if isinstance(each, dict)] if isinstance(given, list) else [given]
    )
    for template in templates:
        if isinstance(template, str) and (fault := _template_fault(template)):
            return f"The chat template in {file} {fault}."
    if ".model" in file and data.startswith(b"\n") and not _is_whole_sentencepiece(data):
        return f"{file} is cut short."
    return None


def source_notes(files: Mapping[str, bytes], embedding_rows: int | None) -> Iterator[str]:
    """Warnings about the files that are copied from a source."""
    for file, data in files.items():
        # A large tokenizer.json was checked as it was read. Parsing it would take more memory than the conversion.
        if file != "tokenizer.json" and not file.endswith(".py") and (fault := fault_in(file, data)):
            yield f"A file of the source is damaged, and is copied as it is. {fault}"
    if embedding_rows and (count := _token_count(files)) > embedding_rows:
        yield (
            f"The tokenizer has {count:,} ids and the embedding only {embedding_rows:,} rows, so text with one of the "
            "last tokens fails or gives garbage. If you added tokens, resize the embedding and save the model again."
        )


def _template_fault(template: str) -> str | None:
    import jinja2  # It is slow to import, and `plan` checks no template.

    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", template))
    except (jinja2.TemplateSyntaxError, RecursionError) as error:
        return f"is not valid Jinja ({error})"
    return None if template.strip() else "is empty"


def _is_whole_sentencepiece(data: bytes) -> bool:
    """Walks the fields of its protobuf message, each of which is a key, a length and that many bytes."""
    position = last_field = 0
    while position < len(data):
        key, position = _varint(data, position)
        length, position = _varint(data, position)
        position, last_field = position + length, max(last_field, key >> 3)
    return position == len(data) and last_field >= _NORMALIZER_FIELD


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it, which is past the end if the number is cut."""
    value = 0
    for offset, byte in enumerate(data[position : position + 10]):
        value |= (byte & 127) << 7 * offset
        if byte < 128:
            return value, position + offset + 1
    return 0, len(data) + 1


def _token_count(files: Mapping[str, bytes]) -> int:
    """The highest id plus one, or 0 where the files do not say."""
    ids = [-1]
    with suppress(KeyError, msgspec.DecodeError, RecursionError):
        tokenizer = msgspec.json.decode(files["tokenizer.json"], type=_Tokenizer)
        vocabulary = memoryview(tokenizer.model.vocab)
        ids += [token.id for token in tokenizer.added_tokens]
        if bytes(vocabulary[:1]) == b"[":
            ids.append(len(msgspec.json.decode(vocabulary, type=list[msgspec.Raw])) - 1)
        else:  # A tokenizer is saved in the order of its ids.
            ids += map(int, _TOKEN_ID.findall(vocabulary[-1000:]))
    with suppress(KeyError, InputError, TypeError, ValueError):
        ids += map(int, parse_object(files["tokenizer_config.json"], "")["added_tokens_decoder"])
    return max(ids) + 1
