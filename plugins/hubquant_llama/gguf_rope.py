"""RoPE in llama.cpp: the order of a head's rows, the scalings, and what llama.cpp computes differently.

A GGUF file states a linear or YaRN scaling in metadata keys. It stores Llama 3's scaling, LongRoPE and proportional
RoPE as tensors of frequency divisors.
"""

import math
from collections.abc import Iterator
from typing import Any

from hubquant.plugin import Arrangement
from hubquant_llama import rope
from hubquant_llama.blocks import Config
from hubquant_llama.releases import difference

TYPES_IN_KEYS = ("linear", "yarn")
UNSCALED_TYPES = ("default", "mrope", "dynamic")  # A dynamic scaling changes nothing within the model's own context.
_NO_ROTATION = 1e30  # A frequency that is divided by this number rotates nothing.


def interleaved(heads: int, head_dim: int) -> Arrangement:
    """Return the row order that interleaves the two halves of each head.

    transformers rotates row i of a head together with row i + head_dim / 2. llama.cpp's Llama rotates neighbours.
    """
    half = head_dim // 2
    within_head = [row // 2 + row % 2 * half for row in range(head_dim)]
    return Arrangement(rows=tuple(head * head_dim + row for head in range(heads) for row in within_head))


def scaling_of(config: Config) -> dict[str, Any]:
    """Return the config's RoPE scaling, with YaRN's attention factor restated as a ratio of two mscales."""
    return dict(rope.restated_for_mlx(config).get("rope_scaling") or {})


def scaling_keys(config: Config, scaling: Config) -> dict[str, Any]:
    """Return the `rope.scaling.*` keys, without that prefix."""
    kind = rope.rope_type(scaling)
    keys: dict[str, Any] = {}
    if kind in TYPES_IN_KEYS:
        keys |= {"type": kind, "factor": float(scaling["factor"])}
    if kind in ("yarn", "longrope"):
        keys["original_context_length"] = scaling[rope.ORIGINAL_CONTEXT]
    if kind == "yarn":
        keys |= {f"yarn_{key}": float(scaling[key]) for key in rope.YARN_BETAS if key in scaling}
        factor = max(scaling["factor"], 1)
        mscale, mscale_all_dim = scaling.get("mscale", 1), scaling.get("mscale_all_dim", 0)
        gain = rope.yarn_gain(factor, mscale) / rope.yarn_gain(factor, mscale_all_dim)
        keys["attn_factor"] = gain / rope.yarn_gain(factor, 1)  # llama.cpp multiplies this key by YaRN's usual gain.
        if not scaling.get("truncate", True):
            keys["yarn_truncate"] = False
    if kind == "longrope":
        factor = scaling.get("factor") or config["max_position_embeddings"] / scaling[rope.ORIGINAL_CONTEXT]
        gain = rope.longrope_gain(factor, scaling[rope.ORIGINAL_CONTEXT])
        keys |= {"type": kind, "attn_factor": float(scaling.get("attention_factor") or gain)}
    return keys


def llama3_divisors(scaling: Config, theta: float, rotary_dim: int) -> list[float]:
    """Return the divisor of each pair's frequency under Llama 3's scaling.

    A low frequency is divided by the whole factor, and a high frequency by 1. Frequencies in between are interpolated.
    """
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    divisors = []
    for pair in range(rotary_dim // 2):
        turns = scaling[rope.ORIGINAL_CONTEXT] * theta ** (-2 * pair / rotary_dim) / math.tau
        smooth = float(turns > low) if high == low else min(max((turns - low) / (high - low), 0), 1)
        divisors.append(float(1 / (smooth + (1 - smooth) / scaling["factor"])))
    return divisors


def proportional_divisors(head_dim: int, rotating_share: float, factor: float = 1.0) -> list[float]:
    """Return the divisor of each pair's frequency under proportional RoPE.

    Only the first pairs of a head rotate, and they keep the frequencies that they have in a whole head.
    """
    pairs = head_dim // 2
    rotating = int(pairs * rotating_share)
    return [factor] * rotating + [_NO_ROTATION] * (pairs - rotating)


def differences(config: Config) -> Iterator[str]:
    """Yield a note for each RoPE setting that llama.cpp computes differently."""
    if not rope.is_scaled(config):
        return
    scaling = scaling_of(config)
    kind = rope.rope_type(scaling)
    if kind == "yarn" and any(scaling.get(key, default) != default for key, default in rope.YARN_BETAS.items()):
        note = (
            "llama.cpp may ignore YaRN's beta_fast and beta_slow. Give them as --yarn-beta-fast and --yarn-beta-slow."
        )
        yield difference(config, note, "beta_fast")
    if kind == "yarn" and not scaling.get("truncate", True):
        note = (
            "llama.cpp b9222 ignores truncate: false in YaRN, so it rotates a little differently than the source did."
        )
        yield difference(config, note, "truncate")
    if kind == "longrope" and scaling["long_factor"] != scaling["short_factor"]:
        note = "llama.cpp picks long_factor or short_factor by its context's size, and not by the text's length."
        yield difference(config, note, "short_factor")
