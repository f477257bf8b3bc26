"""What travels with the weights: tokenizer, templates, licence, and the facts in the source's card."""

import codecs
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import yaml

from hubquant.json_text import parse_object, refuse_lfs_pointer
from hubquant.records.files import CARD, CONFIG, EMBEDDING_STEPS, INDEX, is_embedding_file, is_side_file
from hubquant.records.reports import EMBEDDING_TASKS, Origin
from hubquant.sources.store import Store, read_file
from hubquant.sources.tokenizer_code import code_files

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_CARRIED = ("license", "license_name", "license_link", "language", "datasets", "tags")
# Tags that describe the source's files, or the tools that load them, and so do not hold for a copy.
_OF_THE_FILES = re.compile(
    r"safetensors|pytorch|tf|jax|onnx|openvino|core-?ml|gguf|ggml|mlx|awq|gptq|auto-?round|exl\d|bitsandbytes|bnb|vllm"
    r"|compressed-tensors|transformers(\.js)?|peft|lora|adapter|custom_code|quanti[sz]ed|(mx|nv)?(fp|bf|int)\d+|\d+-?bit"
    r"|w\d+a\d+|tensorboard|text-generation-inference|\w+_compatible|model-index|eval-results|base_model:.*",
    re.IGNORECASE,
)
_OTHER_TASKS = (*EMBEDDING_TASKS, "text-ranking")  # For the rest, the output's own parts decide its `pipeline_tag`.


def card_metadata(store: Store) -> dict[str, Any]:
    """The metadata of the source's card. A broken card has none."""
    text = read_file(store, CARD).decode("utf-8-sig", errors="replace") if CARD in store.files else ""
    match = _FRONT_MATTER.match(text)
    try:
        # BaseLoader leaves every value as text. Otherwise Norwegian, `no`, would be False.
        metadata = yaml.load(match[1], yaml.BaseLoader) if match else None
    except (yaml.YAMLError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def carried_metadata(metadata: dict[str, Any]) -> dict[str, str | list[str]]:
    """The fields that stay true of a quantized copy. Scores do not."""

    def is_text(value: Any) -> bool:
        items = value if isinstance(value, list) else [value]
        return bool(items) and all(isinstance(item, str) and item not in ("", "null", "~") for item in items)

    carried = {key: metadata[key] for key in _CARRIED if is_text(metadata.get(key))}
    tags = carried.pop("tags", [])
    tags = [tag for tag in ([tags] if isinstance(tags, str) else tags) if not _OF_THE_FILES.fullmatch(tag)]
    return carried | ({"tags": tags} if tags else {})


def described_origin(store: Store) -> Origin:
    """The store's origin, with what its card says."""
    origin, metadata = store.origin, card_metadata(store)
    # A folder has no settings to ask, but a gated model's card keeps the gate's wording.
    gated_copy = not origin.repo and any(str(key).startswith("extra_gated") for key in metadata)
    carried = carried_metadata(metadata)
    task = (origin.adapter and origin.adapter.metadata.get("pipeline_tag")) or metadata.get("pipeline_tag")
    if task in _OTHER_TASKS:
        carried["pipeline_tag"] = str(task)
    elif EMBEDDING_STEPS in store.files and not task:
        carried["pipeline_tag"] = EMBEDDING_TASKS[0]
    return replace(origin, restricted=gated_copy or origin.restricted, metadata=carried)


def side_file_names(store: Store, origin: Origin) -> list[str]:
    """A card's licence link may name a file of the repo."""
    linked = str(origin.metadata.get("license_link")).removeprefix("./")
    is_text = linked.endswith((".md", ".txt", ".pdf", ".html")) and linked != CARD
    pooling = [file for file in store.files if is_embedding_file(file)] if EMBEDDING_STEPS in store.files else []
    usual = [file for file in store.files if is_side_file(file) or (file == linked and is_text)]
    return list(dict.fromkeys([*usual, *pooling, *code_files(store)]))


def left_out_files(store: Store, copied: Collection[str]) -> list[str]:
    """The source's files that are neither `copied` nor rewritten. `copied` includes the shards."""
    return sorted(store.files.keys() - {*copied, CARD, CONFIG, INDEX})


def read_side_files(store: Store, origin: Origin) -> dict[str, bytes]:
    return {file: _read_side_file(store, file) for file in side_file_names(store, origin)}


def _read_side_file(store: Store, file: str) -> bytes:
    """The file as it is, but for a BOM before JSON, on which the loaders fail or silently skip the file."""
    data = read_file(store, file)
    refuse_lfs_pointer(data, file)
    if file.endswith(".json") and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    # Parsing a large tokenizer would take more memory than the conversion, and a cut one ends in the wrong way.
    if (
        file.startswith("tokenizer")
        and file.endswith(".json")
        and (len(data) < 1 << 20 or data[-9:].rstrip()[-1:] != b"}")
    ):
        parse_object(data, file)
    return data.removeprefix(codecs.BOM_UTF8) if file.endswith(".json") else data
