"""Writes a shrunken copy of a source: random weights under the source's tensor names, small enough to run in seconds.

Every layer stays, so that no per-layer list in a config has to be understood. Only sizes and counts shrink.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from math import log2, prod
from pathlib import Path
from typing import Any

import numpy as np

from hubquant.checkpoints.safetensors_container import header_for
from hubquant.errors import InputError
from hubquant.json_text import dump_object
from hubquant.model.dtypes import DTYPES, MX_GROUP
from hubquant.model.entries import Dropped, Kept, Linear, Stored
from hubquant.model.inventory import Inventory
from hubquant.model.tensors import Tensor
from hubquant.records.files import CONFIG, SINGLE_SHARD

VOCABULARY, FIRST_SPECIAL_TOKEN = 320, 256
TOKENS = [(37 * position + 11) % FIRST_SPECIAL_TOKEN for position in range(24)]
MAX_WEIGHTS = 300_000_000
_HEADS, _EXPERTS = 4, 4
# Keys about storage and code. An `attn_implementation` may name a kernel that transformers would fetch and run.
_REMOVED_KEYS = r"quantization_config|transformers_weights|auto_map|.*_implementation(_internal)?"
_MAX_COUNTS = {  # Each regex must match a whole key.
    r"(.*_)?(num|n)_(local_|routed_)?experts": _EXPERTS,
    r".*experts_per_tok(en)?|moe_top_?k|moe_k|(n|o)_groups?": 2,
    r"topk_group": 1,
    r"split_ngram_parts": 2,
    r".*(key_value|key|kv)_heads": _HEADS // 2,
    r".*heads|n_head": _HEADS,
    r".*vocab_size.*": VOCABULARY,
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
_BLOCKS = "_blocks"  # The suffix of MXFP4 code tensors. They stay MXFP4, because no float tensor has such a name.
_INNER_SIZE_KEYS = r".*(intermediate|ffn).*_(size|dim).*|.*_rank|n_inner|d_ff|block_ff_dim"
_WIDTH_KEYS = r".*(hidden|intermediate)_size|(embed|projection|.*_(in|out)put)_dim"
_TOWER_WIDTH = 128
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
    return shrunken | (storage if any(name.endswith(_BLOCKS) for name in inventory.tensors) else {})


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
        small |= {k: walk(v, f"{path}{k}.") for k, v in small.items() if k.endswith("_config") and isinstance(v, dict)}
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
    widths = _new_widths(config, small, keep_hidden_size)
    size, patch = (_first(vision.get(key)) for key in ("image_size", "patch_size"))
    side = size // patch if type(size) is type(patch) is int and patch > 0 else 0
    # Projectors merge squares of 2, 3 or 4 patches. Only with 8 are the patches' fractional positions exact.
    small_side = 8 if side % 3 else 12

    def shrunk(key: str, value: Any, so_far: Any) -> Any:
        if key.endswith("_config") and isinstance(value, dict):
            return so_far if key in ("text_config", "audio_config") else walk(value, so_far)
        if side and key in ("image_size", "image_grid_pinpoints") and value:
            return (np.array(value) * small_side * patch // size).tolist()
        if side and key.endswith("position_embeddings") and value == side**2:
            return small_side**2
        if type(value) is not int or not re.fullmatch(_WIDTH_KEYS, key):
            return so_far
        # A projector's widths are often those of the tower or of the text model, times the patches that it merges.
        multiples = [(value // old, new) for old, new in widths.items() if value % old == 0 and 0 < value <= 16 * old]
        return prod(min(multiples)) if multiples else so_far if keep_hidden_size else min(so_far, 2 * _TOWER_WIDTH)

    def walk(section: Mapping[str, Any], so_far: Mapping[str, Any]) -> dict[str, Any]:
        return {key: shrunk(key, section.get(key), value) for key, value in so_far.items()}

    if not config.get("text_config"):  # The text model's own sizes are at the top, and have shrunk already.
        return small | {"vision_config": walk(vision, small["vision_config"])}
    return walk(config, small)


def _new_widths(config: Mapping[str, Any], small: Mapping[str, Any], keep_hidden_size: bool) -> dict[int, int]:
    """Map the hidden sizes of the tower and of the text model to those of the shrunken copy."""
    key = "embed_dim" if "embed_dim" in config["vision_config"] else "hidden_size"
    tower, small_tower = (each["vision_config"].get(key) or 0 for each in (config, small))
    if small_tower == tower and not keep_hidden_size:  # `shrink_sections` did not know the tower's keys.
        small_tower = min(tower, _TOWER_WIDTH)
    text, small_text = ((each.get("text_config") or each).get("hidden_size") or 0 for each in (config, small))
    return {old: new for old, new in ((tower, small_tower), (text, small_text)) if old}


def _first(size: Any) -> Any:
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
    heads_key, hidden_key = (
        next((key for key in keys if key in sizes), None) for keys in (_HEAD_KEYS, _HIDDEN_SIZE_KEYS)
    )
    if heads_key and hidden_key:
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
        small |= {key: hidden_size for key in _HIDDEN_SIZE_KEYS if sizes.get(key) == sizes[hidden_key]}
        small |= {"head_dim": head_dim} if "head_dim" in sizes else {}
        small |= (
            {"num_key_value_heads": small[heads_key]} if sizes.get("num_key_value_heads") == sizes[heads_key] else {}
        )
    if "index_n_heads" in sizes and sizes["index_n_heads"] == sizes.get("num_key_value_heads"):
        small["index_n_heads"] = small["num_key_value_heads"]  # Such an indexer chooses blocks for each key head.
    return small | {key: "float32" for key in ("dtype", "torch_dtype") if key in small}


def _partial_rotary_factor(config: Mapping[str, Any]) -> float:
    key = "partial_rotary_factor"
    return float(config.get(key) or (config.get("rope_parameters") or {}).get(key) or 1)


def shrunken_tensors(inventory: Inventory, config: Mapping[str, Any]) -> list[Tensor]:
    """List the tensors of the shrunken copy, in the shapes that the plugin's table gives for `config`.

    These are the source's tensors, without the dropped ones and without most experts.
    """
    checkpoint = replace(inventory.checkpoint, config=config)
    tables = (getattr(inventory.architecture, part) for part in dict.fromkeys(w.part for w in inventory.weights))
    tensors = {}
    for entry in (entry for table in tables for entry in table(checkpoint) if not isinstance(entry, Dropped)):
        layouts = (layout for layout in stored_tensors(entry) if layout[0].name in inventory.tensors)
        for tensor in next(layouts, ()):
            dtype = inventory.tensors[tensor.name].dtype
            tensors[tensor.name] = replace(tensor, dtype=dtype) if dtype in ("I32", "I64") else tensor
            if tensor.name.endswith(_BLOCKS):
                groups = (*tensor.shape[:-1], tensor.columns // MX_GROUP)
                scales = f"{tensor.name.removesuffix(_BLOCKS)}_scales"
                tensors[tensor.name] = Tensor(tensor.name, "U8", (*groups, MX_GROUP // 2))
                tensors[scales] = Tensor(scales, "U8", groups)
    return list(tensors.values())


def stored_tensors(entry: Linear | Kept) -> Iterator[list[Tensor]]:
    """Yield a list of tensors for each layout in which a release may store the entry."""
    default = Stored(f"{entry.name}.weight" if isinstance(entry, Linear) else entry.name, entry.shape)
    for layout in entry.stored or (default,):
        count = entry.shape[0] if "{expert}" in layout.name else 1
        yield [Tensor(layout.name.replace("{expert}", str(number)), "F32", layout.shape) for number in range(count)]


def write_random_checkpoint(folder: Path, config: Mapping[str, Any], tensors: Iterable[Tensor]) -> None:
    """Write `config` and one shard of random `tensors` into a new folder."""
    folder.mkdir(parents=True)
    (folder / CONFIG).write_bytes(dump_object(dict(config)))
    header, placed = header_for(SINGLE_SHARD, tensors, {"format": "pt"})
    rng = np.random.default_rng(0)
    with (folder / SINGLE_SHARD).open("wb") as file:
        file.write(header)
        for tensor in placed.values():
            file.write(_random_values(tensor, rng).astype(DTYPES[tensor.dtype]).tobytes())


def _random_values(tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Draw values for a tensor, such that quantizing the tensor loses nothing."""
    if tensor.dtype in ("I32", "I64") and len(tensor.shape) == 1:  # Sizes and multipliers, which must not be 0.
        return 1 + np.arange(tensor.columns) % 4
    if tensor.dtype in ("I32", "I64"):  # A table that routes each token to fixed experts.
        return (rng.integers(_EXPERTS, size=(*tensor.shape[:-1], 1)) + np.arange(tensor.columns)) % _EXPERTS
    if tensor.name.endswith(_BLOCKS):  # Two FP4 codes a byte, for -2 and 1 as below.
        return np.asarray(rng.choice([0xC, 0x2, 0x2], (*tensor.shape, 2)) @ np.array([1, 16]))
    if tensor.dtype == "U8":  # MXFP4 scales of 2^-4.
        return np.full(tensor.shape, 127 - 4)
    if len(tensor.shape) < 2 or tensor.name.endswith("bias"):
        values = rng.uniform(0.25, 0.75, tensor.shape)  # Values near 0 or 1 would hide a mistake in a norm.
        return values if tensor.name.endswith("weight") else values - 0.5
    # Groups of -2 and 1 lie exactly on every grid of 4 or 8 bits. So the output must compute the same logits as the
    # source, and the check need not match output tensors to source tensors.
    # A patch convolution is scaled by all its inputs, or its outputs would drown the position embeddings.
    inputs = prod(tensor.shape[1:]) if len(tensor.shape) > 3 else tensor.columns
    step = np.float32(2.0 ** -round(log2(2 * inputs) / 2))
    return np.where(rng.integers(3, size=tensor.shape, dtype=np.uint8), step, -2 * step)


def write_tokenizer(folder: Path) -> None:
    """Write a tokenizer whose tokens are `<0>`, `<1>` and so on. GPTQModel and llama.cpp need a tokenizer."""
    options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    # A small vocabulary is not enlarged, so the embedding may have no more rows than these tokens.
    vocabulary = {tokens_as_text([token]): token for token in range(FIRST_SPECIAL_TOKEN)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": text, **options} for text, token in vocabulary.items()],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": tokens_as_text([1]),
        "pad_token": tokens_as_text([2]),
    }
    (folder / "tokenizer.json").write_bytes(dump_object(tokenizer))
    (folder / "tokenizer_config.json").write_bytes(dump_object(settings))


def tokens_as_text(tokens: Iterable[int]) -> str:
    """Return the text that the tokenizer of `write_tokenizer` encodes as these tokens."""
    return "".join(f"<{token}>" for token in tokens)
