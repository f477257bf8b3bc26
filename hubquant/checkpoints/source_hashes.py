"""Hashes a source, so that a manifest can record what a copy was made from.

Published manifests store these hashes, so their values must never change. A file on the Hub is not downloaded for
hashing, because the Hub lists a hash for it.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from hashlib import sha256
from typing import Any

import xxhash
from msgspec.structs import replace

from hubquant.checkpoints.adapters.adapter_config import adapter_weights_file
from hubquant.checkpoints.adapters.overlay import Overlay
from hubquant.checkpoints.config_sections import text_section
from hubquant.checkpoints.file_store import FileStore, read_object
from hubquant.checkpoints.folder import Folder
from hubquant.checkpoints.side_files import side_file_names
from hubquant.checkpoints.source import Source, find_shards
from hubquant.json_text import dump_object
from hubquant.progress import Progress
from hubquant.records.checksum import file_checksum
from hubquant.records.files import ADAPTER_CONFIG, CONFIG
from hubquant.records.provenance import SourceHashes, hash_values, side_files_hash
from hubquant.records.results import Origin
from hubquant.text import format_size

# These keys of config.json never affect how a weight is read or quantized. Every other key is assumed to.
_KEYS_NOT_AFFECTING_WEIGHTS = re.compile(
    r".*_token_ids?|.*dropout|rope_.*|.*norm_eps|max_position_embeddings|sliding_window|use_cache|initializer_range"
    r"|auto_map|_name_or_path|transformers_version"
)
_KEYS_AFFECTING_INFERENCE = re.compile(
    r"rope|rotary|_eps|multiplier|scal(ing|ar)|softcap|sliding_window|hidden_act|per_tok"
)
_ANNOUNCE_ABOVE_BYTES = 10**9


def hash_tree(store: FileStore, origin: Origin) -> SourceHashes:
    """Hash a source on the Hub by its file tree and its config. No weight file or tokenizer is read."""
    weights = hash_weights(store, weight_files(store), Progress())
    return replace(_hash_files(store, side_file_names(store, origin)), weights=weights)


def _hash_files(store: FileStore, side_files: Collection[str]) -> SourceHashes:
    """Hash the named side files, and config.json as it is stored."""
    config = read_object(_base_store(store), CONFIG)
    files = {name: _content_hash(store, name) for name in sorted(side_files)}
    return SourceHashes(
        files=files | {CONFIG: hash_json(_sorted_keys(config))},
        weight_config=hash_json(_sorted_keys(config, _KEYS_NOT_AFFECTING_WEIGHTS)),
        run_config=hash_run_config(config),
    )


def hash_all_but_weights(source: Source, side_files: Mapping[str, bytes]) -> SourceHashes:
    """Hash a source's config and side files. `side_files` has the content of each file as it will be copied."""
    checksums = {file: file_checksum(file, data) for file, data in side_files.items()}
    runtime_files = hash_values(file_checksum(CONFIG, dump_object(dict(source.config))), side_files_hash(checksums))
    hashes = _hash_files(source.store, side_files)
    return replace(hashes, run_config=hash_run_config(source.config), runtime_files=runtime_files)


def hash_run_config(config: Mapping[str, Any]) -> str:
    """Hash the config's settings that change what a model computes from unchanged weights, such as RoPE's."""
    text = text_section(config)
    settings = {
        key: value for key, value in text.items() if _KEYS_AFFECTING_INFERENCE.search(key) and value is not None
    }
    return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())


def weight_files(store: FileStore) -> list[str]:
    """List the source's shards, followed by the adapter's config and weights if there is an adapter."""
    adapter = [ADAPTER_CONFIG, adapter_weights_file(store.adapter)] if isinstance(store, Overlay) else []
    return [*sorted(find_shards(_base_store(store))[0]), *adapter]


def hash_weights(store: FileStore, files: Collection[str], progress: Progress) -> str:
    """Hash the weight files. A local file is read only where it has not been hashed before."""
    unread = sum(folder.start_hashing(name) for folder, name in _local_files(store, files))
    if unread > _ANNOUNCE_ABOVE_BYTES:
        progress.say(f"Reading {format_size(unread)} of {store.origin.full_title} for its hash")
    return hash_json({file: _content_hash(store, file) if file in store.files else None for file in files})


def hash_while_reading(store: FileStore, files: Collection[str]) -> None:
    """Hash the local files during later reads, so that `hash_weights` has little left to read."""
    for folder, name in _local_files(store, files):
        folder.start_hashing(name)


def hash_json(value: Any) -> str:
    """Hash a value by its JSON text. The order of keys matters."""
    return sha256(json.dumps(value).encode()).hexdigest()[:32]


def _base_store(store: FileStore) -> FileStore:
    return store.base if isinstance(store, Overlay) else store


def _locate(store: FileStore, file: str) -> tuple[FileStore, str]:
    """Return the store that really holds a file, and the file's name in that store."""
    return store.places[file] if isinstance(store, Overlay) else (store, file)


def _local_files(store: FileStore, files: Collection[str]) -> Iterator[tuple[Folder, str]]:
    for holder, name in (_locate(store, file) for file in files if file in store.files):
        if isinstance(holder, Folder):
            yield holder, name


def _content_hash(store: FileStore, file: str) -> str:
    holder, name = _locate(store, file)
    return holder.content_hash(name) if isinstance(holder, Folder) else str(holder.version(name))


def _sorted_keys(value: Any, without: re.Pattern[str] | None = None) -> Any:
    """Sort the keys of nested dicts, and drop the keys that match `without`."""
    if not isinstance(value, dict):
        return value
    return {key: _sorted_keys(value[key], without) for key in sorted(value) if not (without and without.fullmatch(key))}
