"""Reads the metadata of a source's model card: its licence, its task, and whether the model is gated."""

import re
from dataclasses import replace
from typing import Any

import yaml

from hubquant.checkpoints.file_store import FileStore, read_file
from hubquant.checkpoints.scrubbing import is_private_text
from hubquant.errors import InputError
from hubquant.json_text import (
    decode_text,
    is_lfs_pointer,
)
from hubquant.records.files import (
    CARD,
    EMBEDDING_STEPS,
)
from hubquant.records.results import EMBEDDING_TASKS, RANKING_TASK, Origin

_FRONT_MATTER_START = re.compile(r"\s*---[^\S\n]*\n")
_GATE = re.compile(r"^extra_gated\w*:", re.MULTILINE)
_SCORING_FOLDER = re.compile(r"\d+_(LogitScore|CausalScoreHead)/")
_CARRIED_FIELDS = ("license", "license_name", "license_link", "language", "datasets", "tags")
# These tags describe the source's files or the tools that load them, so they do not apply to a copy.
_FILE_FORMAT_TAG = re.compile(
    r"safetensors|pytorch|tf|jax|onnx|openvino|core-?ml|gguf|ggml|mlx|awq|gptq|auto-?round|exl\d|bitsandbytes|bnb|vllm"
    r"|compressed-tensors|transformers(\.js)?|peft|lora|adapter|custom_code|quanti[sz]ed|(mx|nv)?(fp|bf|int)\d+|\d+-?bit"
    r"|w\d+a\d+|tensorboard|text-generation-inference|\w+_compatible|model-index|eval-results|base_model:.*",
    re.IGNORECASE,
)
_CARRIED_TASKS = (*EMBEDDING_TASKS, RANKING_TASK)  # Any other `pipeline_tag` follows from the output's parts.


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
