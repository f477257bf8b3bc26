"""Estimates the memory that running the output takes: its weights, its KV cache and some headroom.

`room_for_weights` turns the memory of `--fit` into a size for the weights.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from hubquant.errors import CannotRunError, InputError
from hubquant.formats.format import Format, OutputNaming
from hubquant.model.configs import ORIGINAL_CONTEXT, scaled_context
from hubquant.model.dtypes import DTYPES
from hubquant.model.entries import Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight
from hubquant.records.results import CompanionReport, RunMemory
from hubquant.text import format_size, parse_size

HEADROOM = 0.2  # The share of a machine's memory that is left to the runtime's buffers and to the system.
_DEFAULT_CONTEXT = 8192
_STATE_BYTES = 4  # Recurrent states are kept in float32.
_ALIASES = {  # What some families call these keys of a config.
    "num_attention_heads": "n_head",
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "index_head_dim": "indexer_head_dim",
}

Config = Mapping[str, Any]


def parse_context(value: str | int) -> int:
    """Parse `--context` as a number of tokens. As in models' names, 32k means 32,768."""
    match = re.fullmatch(r"(\d{1,9})\s*([km]?)", str(value).strip().lower(), re.ASCII)
    if not match or not int(match[1]):
        raise InputError(f"--context {value!r} is not a number of tokens. Write one such as 4096 or 32k.")
    return int(match[1]) * {"": 1, "k": 1 << 10, "m": 1 << 20}[match[2]]


def longest_context(inventory: Inventory) -> int | None:
    """Return the longest context that the model is made for, or None if its config does not say."""
    config = inventory.checkpoint.text_config
    stated = _positive_int(config, "max_position_embeddings")
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(scaling, dict):
        return stated or None
    if original := _positive_int(config, ORIGINAL_CONTEXT):  # Phi-3 has it at the top of the config.
        scaling = scaling | {ORIGINAL_CONTEXT: original}
    return scaled_context(scaling, stated) or None


def run_memory(inventory: Inventory, weight_bytes: int, context: int | None) -> RunMemory:
    """Estimate the memory for running weights of this size with `context` tokens, or with the default context."""
    context = context or min(_DEFAULT_CONTEXT, longest_context(inventory) or _DEFAULT_CONTEXT)
    cache = cache_bytes(inventory, context)
    total = math.ceil((weight_bytes + cache) / (1 - HEADROOM))
    return RunMemory(context, weight_bytes, cache, total - weight_bytes - cache, total)


def projector_bytes(companions: Mapping[str, CompanionReport]) -> int:
    """Return the size of the vision projector, if any. llama.cpp loads it with the model by default."""
    return companions[Part.VISION].size if Part.VISION in companions else 0


def room_for_weights(inventory: Inventory, format: Format, fit: str | float, context: int | None) -> int:
    """Return the bytes that a machine with `fit` of memory has left after the KV cache, headroom and projector."""
    empty = run_memory(inventory, 0, context)
    room = int(parse_size(fit, "--fit") * (1 - HEADROOM)) - empty.cache_bytes
    if room <= 0:
        raise InputError(
            f"--fit {fit} is too little: the KV cache for {empty.context:,} tokens alone takes "
            f"{format_size(empty.cache_bytes)}, and {HEADROOM:.0%} is left as headroom. Lower --context. To limit "
            f"the size of the weight files instead of the memory, give --size {fit}."
        )
    if Part.VISION in inventory.companions:
        with suppress(CannotRunError):  # The tower is left out.
            size = format.companion(inventory, Part.VISION, OutputNaming("", "")).shard.nbytes
            if size >= room:
                cause = f"the vision projector alone takes {format_size(size)}"
                raise InputError(f"--fit {fit} is too little: {cause}. Give more, or --drop vision.")
            room -= size
    return room


def cache_bytes(inventory: Inventory, context: int) -> int:
    """Return the bytes of one sequence's KV cache, in the model's float type, and of its recurrent states."""
    config = inventory.in_transformers.config(inventory.checkpoint)
    config = config.get("text_config") or config
    layers, total = defaultdict(list), 0
    for weight in inventory.weights:
        if weight.part is Part.TEXT and weight.layer is not None:
            layers[weight.layer].append(weight)
    for layer, modules in layers.items():
        roles, itemsize = {module.role for module in modules}, DTYPES[modules[0].dtype].itemsize
        if Role.ATTENTION in roles and layer < len(layers) - _positive_int(config, "num_kv_shared_layers"):
            total += _cached_tokens(config, layer, context) * _values_per_token(config, modules) * itemsize
        if Role.LINEAR_ATTENTION in roles:
            total += _recurrent_state_size(config) * _STATE_BYTES
    # A short convolution caches its last inputs. For each channel, that is one fewer than the kernel's length.
    kernels = (
        weight
        for weight in inventory.weights
        if weight.part is Part.TEXT and re.search(r"conv(1d)?\.weight$", weight.id)
    )
    return total + sum((kernel.size - kernel.shape[0]) * DTYPES[kernel.dtype].itemsize for kernel in kernels)


def _cached_tokens(config: Config, layer: int, context: int) -> int:
    """Return the number of tokens that a layer caches.

    A sliding window counts only if the config says which layers have one. Otherwise runtimes cache all tokens.
    """
    window = min(context, _positive_int(config, "sliding_window") or context)
    if layer < len(ratios := config.get("compress_ratios") or ()):
        return window + (context // ratios[layer] if ratios[layer] else 0)
    if layer < len(kinds := config.get("layer_types") or ()):
        return window if kinds[layer] == "sliding_attention" else context
    if period := _positive_int(config, "sliding_window_pattern"):
        return window if (layer + 1) % period else context
    return context


def _values_per_token(config: Config, modules: Sequence[Weight]) -> int:
    """Return the number of values that an attention layer caches for each token."""
    indexer_dim = (
        _positive_int(config, "index_head_dim") if any(module.role is Role.INDEXER for module in modules) else 0
    )
    if latent_dim := _positive_int(config, "kv_lora_rank"):
        # The indexer counts twice, because mlx-lm caches unused values beside the indexer's keys.
        return latent_dim + _positive_int(config, "qk_rope_head_dim") + 2 * indexer_dim
    if config.get("compress_ratios"):  # One head is both key and value.
        return _positive_int(config, "head_dim") + indexer_dim
    rows = {module.id.rpartition(".")[2]: module.shape[0] for module in modules if module.role is Role.ATTENTION}
    if "k_proj" in rows:
        return rows["k_proj"] + rows.get("v_proj", rows["k_proj"]) + indexer_dim
    heads = _positive_int(config, "num_attention_heads") or 1
    head_dim = _positive_int(config, "head_dim") or _positive_int(config, "hidden_size") // heads
    return 2 * (_positive_int(config, "num_key_value_heads") or heads) * head_dim


def _recurrent_state_size(config: Config) -> int:
    """Return the number of values in the state of a gated delta net or a Mamba mixer. Families differ in their keys."""
    spellings = (
        ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
        ("mamba_num_heads", "mamba_head_dim", "ssm_state_size"),
        ("mamba_n_heads", "mamba_d_head", "mamba_d_state"),
        ("num_heads", "head_dim", "state_size"),
        ("intermediate_size", "state_size"),
    )
    sizes = (math.prod(_positive_int(config, key) for key in keys) for keys in spellings)
    return next(filter(None, sizes), 0)


def _positive_int(config: Config, key: str) -> int:
    """Return a config's value if it is a positive integer, and otherwise 0."""
    value = config.get(key, config.get(_ALIASES.get(key, key)))
    return value if isinstance(value, int) and value > 0 else 0
