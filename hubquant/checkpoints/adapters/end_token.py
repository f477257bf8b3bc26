"""Gives a fine-tuned model the end token of its adapter's tokenizer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hubquant.checkpoints.adapters.overlay import Overlay
from hubquant.checkpoints.config_sections import text_section
from hubquant.checkpoints.file_store import FileStore, read_object
from hubquant.checkpoints.source import Source
from hubquant.errors import InputError
from hubquant.json_text import dump_object
from hubquant.records.files import GENERATION_CONFIG

_EOS = "eos_token_id"


def with_end_token(tuned: Source, store: Overlay) -> Source:
    """Make the model stop at the end token of the adapter's tokenizer, if that differs from the base's.

    peft saves no generation config. With the base's end tokens alone, the tuned model would write on past the end of
    its answer. The new token's id goes before the base's ids, in config.json and generation_config.json.
    """
    token = _end_token(store)
    if token is None or token == _end_token(store.base):
        return replace(tuned, store=store)
    new_id, config = _token_id(store, token), dict(tuned.config)
    text = {} if text_section(config) is config else text_section(config)
    has_file, generation = GENERATION_CONFIG in store.files, read_object(store, GENERATION_CONFIG)
    stated = (section[_EOS] for section in (generation, config, text) if section.get(_EOS) is not None)
    old_ids = _as_list(next(stated, []))
    ids = old_ids if new_id in old_ids else [new_id, *old_ids]
    if has_file and ids != _as_list(generation.get(_EOS)):
        store = store.with_content(GENERATION_CONFIG, dump_object(generation | {_EOS: ids}))

    def updated(section: Mapping[str, Any]) -> dict[str, Any]:
        # Some config classes take only one id, so keep a single id if generation_config.json holds the list.
        is_single = has_file and not isinstance(section.get(_EOS), list)
        return {**section, _EOS: new_id if is_single else ids}

    return replace(tuned, store=store, config=updated(config) | ({"text_config": updated(text)} if text else {}))


def _end_token(store: FileStore) -> str | None:
    """Return the text of the tokenizer's end token, or None if the tokenizer names none."""
    named = (read_object(store, file).get("eos_token") for file in ("tokenizer_config.json", "special_tokens_map.json"))
    match next(filter(None, named), None):
        case str(token) | {"content": str(token)}:
            return token
    return None


def _token_id(store: Overlay, token: str) -> int:
    """Return a token's id. Small files are searched first, because parsing tokenizer.json can take hundreds of MB."""
    added = read_object(store, "tokenizer_config.json").get("added_tokens_decoder")
    for key, entry in added.items() if isinstance(added, dict) else ():
        if isinstance(entry, dict) and entry.get("content") == token and key.isdecimal():
            return int(key)
    for file in ("added_tokens.json", "tokenizer.json", "vocab.json"):
        content = read_object(store, file)
        token_id = _id_in_tokenizer(content, token) if file == "tokenizer.json" else content.get(token)
        if isinstance(token_id, int):
            return token_id
    raise InputError(
        f"The adapter {store.adapter.origin.title} names the end token {token[:80]!r}, which is not in the "
        "tokenizer's vocabulary. Save the tokenizer that it was trained with into the adapter's folder, with "
        "save_pretrained."
    )


def _id_in_tokenizer(tokenizer: Mapping[str, Any], token: str) -> Any:
    added = tokenizer.get("added_tokens")
    for entry in added if isinstance(added, list) else ():
        if isinstance(entry, dict) and entry.get("content") == token:
            return entry.get("id")
    match tokenizer:
        case {"model": {"vocab": dict(ids)}}:
            return ids.get(token)
        case {"model": {"vocab": list(pieces)}}:  # Unigram lists each piece with its score.
            return next((id for id, piece in enumerate(pieces) if isinstance(piece, list) and token in piece), None)
    return None


def _as_list(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [ids]
