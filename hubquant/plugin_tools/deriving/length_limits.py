"""Finds a config's length limits: settings that take effect only beyond a number of tokens, such as a sliding window.

The check on a short text widens all limits. Each limit is then lowered in turn, and checked on a text that exceeds it.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hubquant.model.configs import ORIGINAL_CONTEXT
from hubquant.plugin_tools.deriving.from_transformers import text_settings
from hubquant.plugin_tools.shrinking import LONG_TOKENS

# Below about 20 tokens, no frequency of RoPE completes enough turns to lie on the ramp of YaRN or of Llama 3's scaling.
LOW_LIMIT = len(LONG_TOKENS) // 4
# The tokens that are given one at a time. `logit_distance` ignores the worst quarter, so these must be more.
_STEPS = len(LONG_TOKENS) // 3
_WIDE = 1024  # Longer than any text of the checks, even with an image.

_CONTEXT = "max_position_embeddings"
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
# Each of these keys gives a number of tokens after which attention changes.
_WINDOW_KEYS = r"(.*_)?window(_size)?|attention_chunk_size|index_topk|floor_scale"
_LOW_BLOCKS = {r".*topk_blocks": 4, r"(index|sparse)_block_size": LOW_LIMIT // 4}

Changes = dict[str, Any]


@dataclass(frozen=True)
class Limit:
    """A limit's name for messages, and the changes to the text model's config that lower it.

    The check gives its last `steps` tokens one at a time, because a cache has its own code for the window.
    """

    name: str
    changes: Changes
    steps: int = 0


def with_wide_windows(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with attention windows that cover every text of the checks."""
    return with_text_settings(config, {key: _WIDE for key, size in _windows(config).items() if size < _WIDE})


def limits_of(config: Mapping[str, Any]) -> Iterator[Limit]:
    """Yield each limit that a text within the model's context can exceed."""
    settings, text = text_settings(config), config.get("text_config") or config
    for key, size in _windows(config).items():
        if size < (settings.get(_CONTEXT) or size + 1):
            yield Limit(f"{key} ({size})", {key: LOW_LIMIT}, _STEPS)
    if any(key.endswith("topk_blocks") for key in settings):
        yield Limit("block-sparse attention", _lower_blocks({**settings, **text}), _STEPS)
    parsed = settings.get("rope_parameters") or {}
    # A config that is silent about RoPE may still have a scaling, as its family's default.
    ropes = {key: text[key] for key in _ROPE_KEYS if isinstance(text.get(key), dict)} or {"rope_parameters": parsed}
    changes: Changes = {key: lowered for key, rope in ropes.items() if (lowered := _lower_rope_limit(rope)) != rope}
    if changes and ORIGINAL_CONTEXT in settings:
        changes[ORIGINAL_CONTEXT] = LOW_LIMIT
    if parsed.get("rope_type") == "dynamic":
        changes[_CONTEXT] = LOW_LIMIT
    if changes:  # No steps: a scaling that depends on the text's length would rotate the cached keys differently.
        yield Limit("RoPE scaling", changes)


def with_text_settings(config: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
    """Apply changes to the text model's part of a config."""
    if text := config.get("text_config"):
        return {**config, "text_config": {**text, **changes}}
    return {**config, **changes}


def _windows(config: Mapping[str, Any]) -> dict[str, int]:
    """Return the sizes of the config's attention windows, by key."""
    settings = text_settings(config).items()
    return {key: size for key, size in settings if re.fullmatch(_WINDOW_KEYS, key) and type(size) is int and size > 0}


def _lower_blocks(settings: Mapping[str, Any]) -> Changes:
    """Return the changes that make block-sparse attention choose few and small blocks. The keys may be nested."""
    changes: Changes = {key: low for key in settings for name, low in _LOW_BLOCKS.items() if re.fullmatch(name, key)}
    if isinstance(nested := settings.get("sparse_attention_config"), dict):
        changes["sparse_attention_config"] = nested | _lower_blocks(nested)
    return changes


def _lower_rope_limit(rope: Mapping[str, Any]) -> dict[str, Any]:
    """Lower the original context length in RoPE settings, which may be nested by layer type."""
    nested = {key: _lower_rope_limit(value) for key, value in rope.items() if isinstance(value, dict)}
    kind = rope.get("rope_type") or rope.get("type")
    has_original = ORIGINAL_CONTEXT in rope or kind in ("llama3", "longrope", "yarn")
    return {**rope, **nested, **({ORIGINAL_CONTEXT: LOW_LIMIT} if has_original else {})}
