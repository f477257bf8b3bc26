"""Tells whether a tokenizer, a template or a config beside the weights can be loaded."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec

from hubquant.checkpoints.chat_rendering import GENERATION_TAG
from hubquant.checkpoints.generation_config import check_generation_config, parse_numbers
from hubquant.errors import InputError
from hubquant.json_text import as_utf8, parse_json, parse_object, refuse_lfs_pointer
from hubquant.records.files import (
    EMBEDDING_STEPS,
    GENERATION_CONFIG,
    IMATRIX_FILE,
    is_embedding_file,
    is_loaded_as_text,
    is_model_file,
)
from hubquant.text import abbreviate

if TYPE_CHECKING:
    from jinja2.nodes import Node

_TOKEN_ID = re.compile(rb'[^\\]":\s*(\d+)\s*[,}]')
_NORMALIZER_FIELD = 3  # A SentencePiece model stores this protobuf field after its pieces and trainer settings.
# A text-only model may share a multimodal model's tokenizer, and lack rows for <image_soft_token> and the like.
_PLACEHOLDER = re.compile(r"[<\[]\S*(image|img|vision|video|audio|unused|reserved)\S*[>\]]", re.IGNORECASE)
_TEXT_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


class _AddedToken(msgspec.Struct):
    id: int
    content: str = ""


class _Model(msgspec.Struct):
    vocab: msgspec.Raw = msgspec.Raw(b"{}")


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []


def fault_in(file: str, data: bytes) -> str | None:
    """Return why a loader would fail on this file, if that can be told from the file alone."""
    try:
        content = _parse_side_file(file, data)
    except InputError as error:
        return str(error)
    if not data.strip() or (file == "tokenizer.json" and not content.get("model")):
        return f"{file} is empty. Remove it, or download it again."
    for template in _templates(file, data, content):
        if fault := _template_fault(template):
            return f"The chat template in {file} {fault}. Mend it, or copy the base model's."
    if ".model" in file and data.startswith(b"\n") and not _is_whole_sentencepiece(data):
        return f"{file} is cut short. Download it again."
    return None


def source_notes(files: Mapping[str, bytes], embedding_rows: int | None) -> list[str]:
    """Return warnings about the files that are copied from a source. Refuse a file with which the output cannot run."""
    notes = []
    for file, data in files.items():
        # A large tokenizer.json was checked as it was read. Parsing it would take more memory than the conversion.
        if file == "tokenizer.json" or file.endswith(".py") or not (fault := fault_in(file, data)):
            continue
        if not _can_run_despite_fault(file, files):
            raise InputError(f"The output would not run with this file of the source. {fault}")
        notes.append(f"A file of the source is damaged, and is copied as it is. {fault}")
    notes += _notes_on_tokens_without_rows(files, embedding_rows) if embedding_rows else ()
    if embedding_rows and GENERATION_CONFIG in files:
        _refuse_end_tokens_without_rows(parse_object(files[GENERATION_CONFIG], GENERATION_CONFIG), embedding_rows)
    return notes


def _parse_side_file(file: str, data: bytes) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty object for any other file. Refuse a file that cannot be read."""
    refuse_lfs_pointer(data, file)
    if file == IMATRIX_FILE:
        from hubquant.formats.gguf.imatrix_file import parse_imatrix  # This imports the GGUF format.

        parse_imatrix(file, data)
    if is_loaded_as_text(file) and as_utf8(data, file) != data:
        raise InputError(f"{file} is not plain UTF-8, which is all that loaders read. Save it as UTF-8 without a BOM.")
    if file == EMBEDDING_STEPS or file.endswith("token_map.json"):  # These hold lists.
        return {"items": parse_json(data, file)}
    content = parse_object(data, file) if file.endswith(".json") else {}
    if file == GENERATION_CONFIG:
        for key, number in parse_numbers(content, file).items():
            if repr(number) != repr(content[key]):
                raise InputError(f"{key} in {file} is {content[key]!r}. Write {number} there.")
        check_generation_config(content, file)
    return content


def _templates(file: str, data: bytes, content: Mapping[str, Any]) -> list[str]:
    """List the chat templates in a Jinja file, or in the parsed `content` of a config."""
    given = data.decode(errors="replace") if file.endswith(".jinja") else content.get("chat_template")
    listed = [each.get("template") for each in given if isinstance(each, dict)] if isinstance(given, list) else [given]
    return [template for template in listed if isinstance(template, str)]


def _can_run_despite_fault(file: str, files: Mapping[str, bytes]) -> bool:
    """Whether no loader needs the file: a licence, a config's template beside a template file, or an empty template."""
    if file == "tokenizer_config.json":
        templates = _templates(file, b"", parse_object(files[file], file))
        return "chat_template.jinja" in files or not "".join(templates).strip()
    return not is_model_file(file) and not is_embedding_file(file)


def _template_fault(template: str) -> str | None:
    """Return what is wrong with a chat template. It is only parsed, because compiling computes constant expressions."""
    import jinja2  # jinja2 is slow to import, and `plan` checks no template.

    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        tree = environment.parse(GENERATION_TAG.sub(r"{% \2with %}", template))
        unknown = next(_unknown_names(tree, {"Filter": environment.filters, "Test": environment.tests}), None)
    except jinja2.TemplateSyntaxError as error:
        return f"is not valid Jinja (line {error.lineno}: {error.message})"
    except RecursionError:
        return "is nested too deeply"
    if unknown:
        return f"is not valid Jinja ({unknown})"
    return None if template.strip() else "is empty"


def _unknown_names(node: "Node", known: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Yield an error for each unknown filter or test. Conditionals are skipped, as Jinja checks them only when run."""
    kind, name = type(node).__name__, getattr(node, "name", None)
    if kind in known and name not in known[kind]:
        yield f"line {node.lineno}: there is no {kind.lower()} named {name!r}"
    if kind not in ("If", "CondExpr"):
        for child in node.iter_child_nodes():
            yield from _unknown_names(child, known)


def _is_whole_sentencepiece(data: bytes) -> bool:
    """Whether the protobuf message is complete. Each of its fields is a key, a length and that many bytes."""
    position = last_field = 0
    while position < len(data):
        key, position = _varint(data, position)
        length, position = _varint(data, position)
        position, last_field = position + length, max(last_field, key >> 3)
    return position == len(data) and last_field >= _NORMALIZER_FIELD


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it, which is past the end for a truncated number."""
    value = 0
    for offset, byte in enumerate(data[position : position + 10]):
        value |= (byte & 127) << 7 * offset
        if byte < 128:
            return value, position + offset + 1
    return 0, len(data) + 1


def _refuse_end_tokens_without_rows(generation: Mapping[str, Any], rows: int) -> None:
    given = generation.get("eos_token_id")
    if beyond := [id for id in (given if isinstance(given, list) else [given]) if isinstance(id, int) and id >= rows]:
        raise InputError(
            f"eos_token_id in {GENERATION_CONFIG} has {beyond[0]}, and the embedding only {rows:,} rows, so the model "
            "can never end an answer with that token. Write the id of the tokenizer's end token there."
        )


def _notes_on_tokens_without_rows(files: Mapping[str, bytes], rows: int) -> Iterator[str]:
    """Refuse tokens that have no row in the embedding. If they are all unused placeholders, only yield a warning."""
    settings = parse_object(files.get("tokenizer_config.json", b"{}"), "tokenizer_config.json")
    beyond = {id: text for id, text in sorted(_last_tokens(files, settings).items()) if id >= rows}
    if not beyond:
        return
    templates = [text for file, data in files.items() for text in _templates(file, data, {})]
    in_use = str([*templates, settings.get("chat_template"), *map(settings.get, _TEXT_TOKENS)])
    sizes = f"The tokenizer has {max(beyond) + 1:,} ids and the embedding only {rows:,} rows"
    needed = [text or f"id {id}" for id, text in beyond.items() if text in in_use or not _PLACEHOLDER.fullmatch(text)]
    if needed:
        raise InputError(
            f"{sizes}, so text with {abbreviate(needed)} would fail or give garbage. If you added tokens, call "
            "resize_token_embeddings and save the model again. Otherwise replace tokenizer.json and "
            "tokenizer_config.json with those that the model was trained with."
        )
    yield f"{sizes}. Only placeholders lack a row ({abbreviate(beyond.values())}), so keep those out of prompts."


def _last_tokens(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[int, str]:
    """Return the added tokens by id, and the vocabulary's last ids without their text."""
    tokens: dict[int, str] = {}
    with suppress(KeyError, msgspec.DecodeError, RecursionError):
        if "tokenizer.json" in files:
            tokenizer = msgspec.json.decode(files["tokenizer.json"], type=_Tokenizer)
        else:
            tokenizer = _Tokenizer(_Model(msgspec.Raw(files["vocab.json"])))
        vocabulary = memoryview(tokenizer.model.vocab)
        if bytes(vocabulary[:1]) == b"[":
            tokens[len(msgspec.json.decode(vocabulary, type=list[msgspec.Raw])) - 1] = ""
        else:  # A vocabulary is saved in the order of its ids, so its end has the largest.
            tokens |= dict.fromkeys(map(int, _TOKEN_ID.findall(vocabulary[-1000:])), "")
        tokens |= {token.id: token.content for token in tokenizer.added_tokens}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        if listed := settings.get("added_tokens_decoder"):
            tokens |= {int(id): str(token["content"]) for id, token in listed.items()}
        else:  # transformers reads the older file only without that list.
            tokens |= {int(id): text for text, id in parse_object(files["added_tokens.json"], "").items()}
    return tokens
