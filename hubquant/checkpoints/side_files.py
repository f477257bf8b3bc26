"""Finds and reads what is copied along with the weights: tokenizer, templates, licence and the card's metadata."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import msgspec
import yaml

from hubquant.checkpoints.file_store import FileStore, read_file
from hubquant.checkpoints.scrubbing import is_private_text, scrubbed_file
from hubquant.errors import InputError
from hubquant.json_text import (
    as_utf8,
    decode_text,
    dump_object,
    is_lfs_pointer,
    parse_json,
    parse_object,
    refuse_lfs_pointer,
)
from hubquant.records.files import (
    CARD,
    CONFIG,
    EMBEDDING_STEPS,
    GENERATION_CONFIG,
    INDEX,
    has_legal_word,
    is_document,
    is_embedding_file,
    is_legal_file,
    is_loaded_as_text,
    is_read_by_runtimes,
    is_side_file,
)
from hubquant.records.results import EMBEDDING_TASKS, RANKING_TASK, Origin
from hubquant.text import abbreviate, matches, printable

_FRONT_MATTER_START = re.compile(r"\s*---[^\S\n]*\n")
_GATE = re.compile(r"^extra_gated\w*:", re.MULTILINE)
_FILE_URL = re.compile(r"https://[^?#]+?/(?:blob|resolve|raw)/[^/]+/([^?#]+).*")
_USUAL_MODULE_FOLDER = re.compile(r"\d+_(Pooling|Dense(_\d+)?)/")
_SCORING_FOLDER = re.compile(r"\d+_(LogitScore|CausalScoreHead)/")
_CONTENT_HASH = re.compile(r"[0-9a-f]{30}")  # The Hub's cache, DVC and git-annex name a link's target by its hash.
_CARRIED_FIELDS = ("license", "license_name", "license_link", "language", "datasets", "tags")
# These tags describe the source's files or the tools that load them, so they do not apply to a copy.
_FILE_FORMAT_TAG = re.compile(
    r"safetensors|pytorch|tf|jax|onnx|openvino|core-?ml|gguf|ggml|mlx|awq|gptq|auto-?round|exl\d|bitsandbytes|bnb|vllm"
    r"|compressed-tensors|transformers(\.js)?|peft|lora|adapter|custom_code|quanti[sz]ed|(mx|nv)?(fp|bf|int)\d+|\d+-?bit"
    r"|w\d+a\d+|tensorboard|text-generation-inference|\w+_compatible|model-index|eval-results|base_model:.*",
    re.IGNORECASE,
)
_CARRIED_TASKS = (*EMBEDDING_TASKS, RANKING_TASK)  # Any other `pipeline_tag` follows from the output's parts.


_AUTO_MAP_FILES = (
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(\w*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)
_COMMENT_OR_ALIAS = re.compile(rb"[#;].*|\bas\s+\w+")  # A word in a comment must not publish the script of that name.


TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_NUMERIC_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_length", "max_new_tokens")


class UnreadableCard(InputError):
    """A card's metadata cannot be parsed. The message gives the problem and the line, and never quotes the card."""


def read_card_metadata(store: FileStore) -> dict[str, Any]:
    """Return the YAML metadata of the source's card, or {} if it has none. Raises UnreadableCard if it is broken."""
    file = CARD if CARD in store.files else next((file for file in store.files if file.lower() == CARD.lower()), None)
    data = read_file(store, file) if file else b""
    if is_lfs_pointer(data):
        raise UnreadableCard(f"{file} is a Git LFS pointer.")
    text = re.sub(r"\r\n?", "\n", decode_text(data, errors="replace"))

    def fault(position: int, problem: str) -> UnreadableCard:
        line = text.count("\n", 0, position) + 1
        return UnreadableCard(f"The metadata in {file} {problem} (line {line}).")

    if not (opening := _FRONT_MATTER_START.match(text)):
        if gate := _GATE.search(text):
            raise fault(gate.start(), "does not follow a first line of ---")
        return {}
    start = opening.end()
    if (end := text.find("\n---", start - 1)) < 0:
        raise fault(start - 1, "is opened with --- and never closed")
    # The text below the metadata may be in any encoding. A card may also hold the replacement character itself.
    if (garbled := text.find("\ufffd", start, end)) >= 0 and "\ufffd".encode() not in data:
        raise fault(garbled, "is not UTF-8")
    try:
        # BaseLoader leaves every value as text. Otherwise Norwegian, `no`, would be False.
        metadata = yaml.load(text[start:end], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise fault(start + (mark.index if mark else getattr(error, "position", 0)), "is not valid YAML") from error
    if metadata and not isinstance(metadata, dict):
        raise fault(start, "is not of the form `key: value`")
    return metadata or {}


def carried_metadata(metadata: dict[str, Any]) -> dict[str, str | list[str]]:
    """Return the metadata fields that also apply to a quantized copy. Evaluation scores, for example, do not."""

    def is_text(value: Any) -> bool:
        items = value if isinstance(value, list) else [value]
        return bool(items) and all(isinstance(item, str) and item not in ("", "null", "~") for item in items)

    def public_part(value: Any) -> Any:
        """Drop local paths and credentials. Training tools often list a dataset by its local path."""
        if isinstance(value, list):
            return [item for item in value if public_part(item) is not None]
        return None if isinstance(value, str) and is_private_text(value) else value

    carried = {key: value for key in _CARRIED_FIELDS if is_text(value := public_part(metadata.get(key)))}
    tags = carried.pop("tags", [])
    tags = [tag for tag in ([tags] if isinstance(tags, str) else tags) if not _FILE_FORMAT_TAG.fullmatch(tag)]
    return carried | ({"tags": tags} if tags else {})


def read_origin(store: FileStore) -> Origin:
    """Return the store's origin, completed with the metadata of its card."""
    origin = store.origin
    try:
        metadata = read_card_metadata(store)
    except UnreadableCard as fault:
        origin, metadata = replace(origin, card_fault=str(fault)), {}
    # Only the Hub can say whether a repo is gated, but a downloaded card still has its `extra_gated_*` fields.
    gated_copy = not origin.repo and any(str(key).startswith("extra_gated") for key in metadata)
    carried = carried_metadata(metadata)
    task = (origin.adapter and origin.adapter.metadata.get("pipeline_tag")) or metadata.get("pipeline_tag")
    if task in _CARRIED_TASKS:
        carried["pipeline_tag"] = str(task)
    elif EMBEDDING_STEPS in store.files and not task:
        is_reranker = any(_SCORING_FOLDER.match(file) for file in store.files)
        carried["pipeline_tag"] = RANKING_TASK if is_reranker else EMBEDDING_TASKS[0]
    return replace(origin, restricted=gated_copy or origin.restricted, metadata=carried)


def card_warnings(store: FileStore) -> list[str]:
    """Return a warning for each card, the source's or its adapter's, whose metadata cannot be read."""
    return [
        f"The licence of {part.title} could not be read, nor whether that model is gated. {part.card_fault}"
        for part in read_origin(store).parts
        if part.card_fault
    ]


def licence_warning(store: FileStore) -> str | None:
    """Return a warning about documents that may be a licence but are not copied, or None.

    These documents may be private, so the warning must not go on a card.
    """
    suspects = [file for file in store.files if "/" not in file and has_legal_word(file) and not is_legal_file(file)]
    if not suspects:
        return None
    linked = _linked_licence(read_origin(store))
    if not (not_copied := [file for file in suspects if file != linked]):
        return None
    return (
        f"Not copied, because the name is not that of a model's licence: {abbreviate(not_copied)}. If the model's "
        f"licence is among these files, give its name as license_link in the metadata of the source's {CARD}."
    )


def side_file_names(store: FileStore, origin: Origin) -> list[str]:
    """List the source's files that are copied to the output. Of its Python files, only a tokenizer's are copied."""
    linked = _linked_licence(origin)
    usual = [file for file in store.files if is_side_file(file) or file == linked]
    return list(dict.fromkeys([*usual, *_embedding_files(store), *tokenizer_code_files(store)]))


def _linked_licence(origin: Origin) -> str | None:
    """Return the file that the card's `license_link` names by a path or a repo URL, or None."""
    link = str(origin.metadata.get("license_link", ""))
    address = _FILE_URL.fullmatch(link)
    file = unquote(address[1] if address else link).removeprefix("./")
    return file if is_document(file) and file != CARD and printable(file) == file else None


def _embedding_files(store: FileStore) -> list[str]:
    """List the files of a sentence-transformers model's modules.

    A module's folder is listed in modules.json or has a usual name such as 1_Pooling. Other numbered folders, such as
    500_steps, are training checkpoints.
    """
    if EMBEDDING_STEPS not in store.files:
        return []
    steps = parse_json(read_file(store, EMBEDDING_STEPS), EMBEDDING_STEPS)
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise InputError(f"{EMBEDDING_STEPS} does not hold a list of modules. Mend it, or download it again.")
    folders = {PurePosixPath(), *(PurePosixPath(str(step.get("path"))) for step in steps)}
    files = filter(is_embedding_file, store.files)
    return [file for file in files if PurePosixPath(file).parent in folders or _USUAL_MODULE_FOLDER.match(file)]


def left_out_files(store: FileStore, copied: Collection[str]) -> list[str]:
    """List the source's files that are neither copied nor rewritten. `copied` must include the shards."""
    return sorted(store.files.keys() - {*copied, CARD, CONFIG, INDEX})


def read_side_files(store: FileStore, origin: Origin, *globs: str) -> dict[str, bytes]:
    """Return the content of each file that is copied to the output, by name. With `globs`, read only their matches."""
    names = (file for file in side_file_names(store, origin) if not globs or matches(file, *globs))
    return {file: _read_side_file(store, file) for file in names}


def _read_side_file(store: FileStore, file: str) -> bytes:
    """Read a side file, remove its private data, and mend an encoding or a quoted number that loaders fail on."""
    _refuse_link_to_other_file(store, file)
    data = read_file(store, file)
    refuse_lfs_pointer(data, file)
    if is_loaded_as_text(file):
        data = as_utf8(data, file)
    if file == GENERATION_CONFIG:
        settings = parse_object(data, file)
        if (mended := dump_object(parse_numbers(settings, file))) != dump_object(settings):
            data = mended
    # Parsing a large tokenizer would take more memory than the conversion, so it is parsed only if it looks truncated.
    is_tokenizer = file.startswith("tokenizer") and file.endswith(".json")
    if is_tokenizer and (len(data) < 1 << 20 or not data[-9:].rstrip().endswith(b"}")):
        parse_object(data, file)
    return scrubbed_file(file, data)


def _refuse_link_to_other_file(store: FileStore, file: str) -> None:
    """Raise InputError if a side file is a symbolic link to an unrelated file.

    Otherwise a link in a cloned repo could get any file on this machine published.
    """
    if not (path := store.local_path(file)):
        return
    target, name = path.resolve(), PurePosixPath(file)
    is_same_name = target.parts[-len(name.parts) :] == name.parts
    is_same_kind = is_same_name or is_legal_file(target.name) or _CONTENT_HASH.search(target.name)
    if not is_same_kind and not (is_read_by_runtimes(file) and target.suffix == name.suffix):
        raise InputError(
            f"{path} is a link to {target}, which may be private and would be published with the model. Remove the "
            "link, or put a copy of the file in its place."
        )


def tokenizer_code_files(store: FileStore) -> list[str]:
    """List the Python files of a custom tokenizer or processor. The files are searched as text, and never run.

    They are the modules that an `auto_map` names, and the sibling modules that those import.
    """
    if not any(file.endswith(".py") for file in store.files):
        return []
    pending, code_files = [reference.partition(".")[0] for reference in _auto_map_classes(store)], set()
    while pending:
        file = f"{pending.pop()}.py"
        if file in store.files and file not in code_files and "/" not in file:
            code_files.add(file)
            for module, names in _RELATIVE_IMPORT.findall(read_file(store, file)):
                imported = re.findall(rb"\w+", module or _COMMENT_OR_ALIAS.sub(b"", names))
                pending += map(decode_text, imported)
    return sorted(code_files)


def _auto_map_classes(store: FileStore) -> Iterator[str]:
    """Yield each `module.Class` that the `auto_map` of a tokenizer or processor names."""
    for file in _AUTO_MAP_FILES:
        with suppress(InputError):  # A broken config is reported when it is copied.
            if file in store.files:
                yield from _class_names(parse_object(read_file(store, file), file).get("auto_map"))


def _class_names(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.rpartition("--")[2]  # transformers may have put the id of the repo in front.
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _class_names(item)


def parse_numbers(
    settings: Mapping[str, Any], file: str, keys: Iterable[str] = TOKEN_IDS + _NUMERIC_SETTINGS
) -> dict[str, Any]:
    """Return generation settings with quoted numbers such as "2" parsed, because loaders fail on them or ignore them.

    Raises InputError if one of `keys` has a value that is not a number.
    """
    numbers = dict(settings)
    for key in (key for key in keys if settings.get(key) is not None):
        kind: Any = int | list[int] if key in TOKEN_IDS else int | float
        try:
            numbers[key] = msgspec.convert(settings[key], kind, strict=False)
        except msgspec.ValidationError as error:
            wanted = "the token's id, or a list of ids," if key in TOKEN_IDS else "a number"
            raise InputError(f"{key} in {file} is {settings[key]!r:.80}. Write {wanted} there.") from error
    return numbers


def check_generation_config(settings: Mapping[str, Any], file: str) -> None:
    """Raise InputError for the common mistakes that make transformers' `GenerationConfig` raise."""
    numbers = parse_numbers(settings, file, ("max_new_tokens", "num_return_sequences", "num_beams"))
    if (length := numbers.get("max_new_tokens")) is not None and length <= 0:
        raise InputError(f"max_new_tokens in {file} is {length}. Remove it, or write a number above 0.")
    answers, beams = numbers.get("num_return_sequences") or 1, numbers.get("num_beams") or 1
    if answers > max(beams, 1) and (beams > 1 or not settings.get("do_sample")):
        raise InputError(
            f"num_return_sequences in {file} is {answers}, which needs as many num_beams, or do_sample without beams. "
            "Remove it."
        )
    if settings.get("early_stopping") not in (None, True, False, "never"):
        raise InputError(f'early_stopping in {file} is not true, false or "never". Write one of these.')
