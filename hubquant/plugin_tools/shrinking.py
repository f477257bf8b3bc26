"""Shrinks a model's config, so that a copy with random weights runs in seconds.

Every layer stays, so that no per-layer list in a config has to be understood. Only sizes and counts shrink.
"""

import json
import re
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from hubquant.errors import InputError
from hubquant.model.inventory import Inventory

_VOCABULARY, FIRST_SPECIAL_TOKEN = 320, 256
# The texts on which a shrunken copy is run. The tokens are scattered over the vocabulary, and none is special.
LONG_TOKENS = [(37 * position + 11) % FIRST_SPECIAL_TOKEN for position in range(96)]
TOKENS = LONG_TOKENS[:24]
_MAX_HEADS, MAX_EXPERTS = 4, 4
# Keys about storage and code. An `attn_implementation` may name a kernel that transformers would fetch and run.
_REMOVED_KEYS = r"quantization_config|transformers_weights|auto_map|.*_implementation(_internal)?"
_MAX_COUNTS = {  # Each regex must match a whole key.
    r"(.*_)?(num|n)_(local_|routed_)?experts": MAX_EXPERTS,
    r".*experts_per_tok(en)?|moe_top_?k|moe_k|(n|o)_groups?": 2,
    r"topk_group": 1,
    r"split_ngram_parts": 2,
    r".*(key_value|key|kv)_heads": _MAX_HEADS // 2,
    r".*heads|n_head": _MAX_HEADS,
    r".*compressed_vocab_size": FIRST_SPECIAL_TOKEN,  # This must be the number of tokens in the copy's tokenizer.
    r".*vocab_size.*": _VOCABULARY,
}
_OFTEN_DEFAULTED_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_HEAD_KEYS = ("num_attention_heads", "num_heads", "n_head", "n_heads")
_HIDDEN_SIZE_KEYS = (
    "hidden_size",
    "n_embd",
    "n_embed",
    "d_model",
    "model_dim",
    "word_embed_proj_dim",
    "block_dim",
    "ple_embed_dim",
)
MXFP4_SUFFIX = "_blocks"  # A tensor of this name stays MXFP4 in the copy, because no loader takes it as floats.
_INNER_SIZE_KEYS = r".*(intermediate|ffn).*_(size|dim).*|.*_rank|n_inner|d_ff|block_ff_dim"
_DIMENSION_KEYS = r".*(hidden|intermediate)_size|(embed|projection|.*_(in|out)put)_dim"
_TOWER_HIDDEN_SIZE = 128
_TOKEN_KEYS = r".*token_(id|index)|.*_(start|end|patch|newline)_id"


def shrink_config(inventory: Inventory, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of the shrunken copy. `overrides` sets values by `key` or by `section.key`."""
    config, text = inventory.checkpoint.config, inventory.checkpoint.text_config
    # Sizes that a config leaves to the family's defaults must shrink too. The source's shapes have confirmed them.
    defaults = getattr(inventory.architecture, "defaults", {})
    text = {key: defaults[key] for key in _OFTEN_DEFAULTED_KEYS if key in defaults} | dict(text)
    config = {**config, "text_config": text} if config.get("text_config") else text
    shrunken = shrink_sections(config, overrides)
    storage = {"quantization_config": {"quant_method": "mxfp4", "dequantize": True}}
    return shrunken | (storage if any(name.endswith(MXFP4_SUFFIX) for name in inventory.tensors) else {})


def shrink_sections(
    config: Mapping[str, Any], overrides: Mapping[str, Any], keep_hidden_size: bool = False
) -> dict[str, Any]:
    """Shrink a config and every `*_config` nested in it, and then apply `overrides`.

    With `keep_hidden_size`, the hidden size and the heads stay as they are.
    """
    text = config.get("text_config") or config
    hidden_sizes = {text.get("hidden_size"): _shrink_section(text, {}, keep_hidden_size).get("hidden_size")}
    settable: set[str] = set()
    tokens: dict[str, int] = {}  # Equal ids stay equal, because two keys may name one token.

    def walk(section: Mapping[str, Any], path: str) -> dict[str, Any]:
        small = _shrink_section(section, hidden_sizes, keep_hidden_size)
        for key in (key for key, value in small.items() if re.fullmatch(_TOKEN_KEYS, key) and value is not None):
            small[key] = tokens.setdefault(str(small[key]), FIRST_SPECIAL_TOKEN + len(tokens))
        nested = (key for key, value in small.items() if key.endswith("_config") and isinstance(value, dict))
        small |= {key: walk(small[key], f"{path}{key}.") for key in nested}
        settable.update(small, (path + key for key in small))
        return small | {key: overrides.get(path + key, overrides.get(key, value)) for key, value in small.items()}

    shrunken = walk(config, "")
    if unknown := [key for key in overrides if key not in settable]:
        raise InputError(
            f"--shrink names {unknown[0]}, which is not a key of config.json or of a `*_config` in it. Check its "
            "spelling. Give any other nested object, such as rope_parameters, as a whole."
        )
    return shrunken


def shrink_with_towers(config: Mapping[str, Any], keep_hidden_size: bool = False) -> dict[str, Any]:
    """Shrink a config so that its vision tower can run too: on a small image, and with projectors that still fit."""
    small = shrink_sections(config, {}, keep_hidden_size)
    if not isinstance(vision := config.get("vision_config"), dict):
        return small
    hidden_sizes = _new_hidden_sizes(config, small, keep_hidden_size)
    size, patch = (side_length(vision.get(key)) for key in ("image_size", "patch_size"))
    side = size // patch if type(size) is type(patch) is int and patch > 0 else 0
    # Projectors merge squares of 2, 3 or 4 patches. A side of 8 is preferred, because its fractions are exact floats.
    small_side = 8 if side % 3 else 12

    def shrink_value(key: str, value: Any, so_far: Any) -> Any:
        """Return a key's final value, from the source's `value` and the one that `shrink_sections` gave it."""
        if key.endswith("_config") and isinstance(value, dict):
            return so_far if key in ("text_config", "audio_config") else walk(value, so_far)
        if side and key in ("image_size", "image_grid_pinpoints") and value:
            return (np.array(value) * small_side * patch // size).tolist()
        if side and key.endswith("position_embeddings") and value == side**2:
            return small_side**2
        if type(value) is not int or not re.fullmatch(_DIMENSION_KEYS, key):
            return so_far
        # A projector's dimensions are often those of the tower or of the text model, times the patches that it merges.
        multiples = [
            (value // old, new) for old, new in hidden_sizes.items() if value % old == 0 and 0 < value <= 16 * old
        ]
        if multiples:
            return prod(min(multiples))
        return so_far if keep_hidden_size else min(so_far, 2 * _TOWER_HIDDEN_SIZE)

    def walk(section: Mapping[str, Any], so_far: Mapping[str, Any]) -> dict[str, Any]:
        return {key: shrink_value(key, section.get(key), value) for key, value in so_far.items()}

    if not config.get("text_config"):  # The text model's own sizes are at the top, and have shrunk already.
        return small | {"vision_config": walk(vision, small["vision_config"])}
    return walk(config, small)


def _new_hidden_sizes(config: Mapping[str, Any], small: Mapping[str, Any], keep_hidden_size: bool) -> dict[int, int]:
    """Map the hidden sizes of the tower and of the text model to those of the shrunken copy."""
    key = "embed_dim" if "embed_dim" in config["vision_config"] else "hidden_size"
    tower, small_tower = (each["vision_config"].get(key) or 0 for each in (config, small))
    if small_tower == tower and not keep_hidden_size:  # `shrink_sections` did not know the tower's keys.
        small_tower = min(tower, _TOWER_HIDDEN_SIZE)
    text, small_text = ((each.get("text_config") or each).get("hidden_size") or 0 for each in (config, small))
    return {old: new for old, new in ((tower, small_tower), (text, small_text)) if old}


def side_length(size: Any) -> Any:
    """Return the side of a square, which a config gives either as a number or as a pair."""
    return size[0] if isinstance(size, list | tuple) else size


def _shrink_section(
    config: Mapping[str, Any], hidden_sizes: Mapping[Any, Any], keep_hidden_size: bool
) -> dict[str, Any]:
    """Shrink the keys at one level of a config. `hidden_sizes` maps the text model's hidden size to the new one."""
    small = {key: value for key, value in config.items() if not re.fullmatch(_REMOVED_KEYS, key)}
    sizes = {key: value for key, value in small.items() if type(value) is int and value > 0}
    if keep_hidden_size:
        sizes = {key: value for key, value in sizes.items() if not re.search(r"head|groups?$|_rank$", key)}
    # Sizes that differ stay different, so that the check catches a shape which uses the wrong key.
    inner_sizes = sorted({value for key, value in sizes.items() if re.fullmatch(_INNER_SIZE_KEYS, key)})
    for key, value in sizes.items():
        if limit := next((limit for pattern, limit in _MAX_COUNTS.items() if re.fullmatch(pattern, key)), None):
            small[key] = min(value, limit)
        elif re.fullmatch(_INNER_SIZE_KEYS, key):
            small[key] = min(value, 64 + 96 * inner_sizes.index(value))
        elif key.endswith("_hidden_size"):
            small[key] = hidden_sizes.get(value, value)
    small |= _head_and_hidden_sizes(config, sizes, small)
    if "index_n_heads" in sizes and sizes["index_n_heads"] == sizes.get("num_key_value_heads"):
        small["index_n_heads"] = small["num_key_value_heads"]  # Such an indexer chooses blocks for each key head.
    return small | {key: "float32" for key in ("dtype", "torch_dtype") if key in small}


def _head_and_hidden_sizes(
    config: Mapping[str, Any], sizes: Mapping[str, int], small: Mapping[str, Any]
) -> dict[str, int]:
    """Return the shrunken hidden size and head size, which must fit the number of heads in `small`.

    `sizes` are the keys of `config` that may shrink.
    """
    heads_key = next((key for key in _HEAD_KEYS if key in sizes), None)
    hidden_key = next((key for key in _HIDDEN_SIZE_KEYS if key in sizes), None)
    if not (heads_key and hidden_key):
        return {}
    default_head_dim = sizes[hidden_key] // sizes[heads_key]
    head_dim = source_head_dim = sizes.get("head_dim", default_head_dim)
    has_default_head_dim = source_head_dim == default_head_dim
    # Heads keep their size if RoPE has a setting for each frequency, or covers a fixed part of a head.
    if not re.search(r'_factor": \[|_section"|rotary_(dim|pct)|rope_head_dim', json.dumps(config)):
        head_dim = min(head_dim, 32 if has_default_head_dim else 64)
        if head_dim * _partial_rotary_factor(config) % 2:
            head_dim = source_head_dim
    elif "rotary_dim" in sizes and "head_dim" not in sizes:
        head_dim = min(head_dim, 2 * sizes["rotary_dim"])
    hidden_size = small[heads_key] * head_dim if has_default_head_dim else min(sizes[hidden_key], 128)
    changes = {key: hidden_size for key in _HIDDEN_SIZE_KEYS if sizes.get(key) == sizes[hidden_key]}
    if "head_dim" in sizes:
        changes["head_dim"] = head_dim
    if sizes.get("num_key_value_heads") == sizes[heads_key]:  # Multi-head attention must not become grouped.
        changes["num_key_value_heads"] = small[heads_key]
    return changes


def _partial_rotary_factor(config: Mapping[str, Any]) -> float:
    key = "partial_rotary_factor"
    return float(config.get(key) or (config.get("rope_parameters") or {}).get(key) or 1)
