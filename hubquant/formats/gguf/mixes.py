"""llama.cpp's presets, such as Q4_K_M. Each is a mix: a base type, with more bits for some tensors in some layers.

The rules follow those of `llama-quantize`, in llama.cpp's `src/llama-quant.cpp`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hubquant.model.dtypes import BLOCKS
from hubquant.model.entries import Role
from hubquant.model.weights import Weight


@dataclass(frozen=True)
class Mix:
    """A preset's base type, and llama.cpp's number for the preset in `general.file_type`."""

    base: str
    file_type: int


MIXES = {
    "Q8_0": Mix("Q8_0", 7),
    "Q6_K": Mix("Q6_K", 18),
    "Q5_K_M": Mix("Q5_K", 17),
    "Q5_K_S": Mix("Q5_K", 16),
    "Q5_1": Mix("Q5_1", 9),
    "Q5_0": Mix("Q5_0", 8),
    "Q4_K_M": Mix("Q4_K", 15),
    "Q4_K_S": Mix("Q4_K", 14),
    "Q4_1": Mix("Q4_1", 3),
    "Q4_0": Mix("Q4_0", 2),
    "IQ4_NL": Mix("IQ4_NL", 25),
    "IQ4_XS": Mix("IQ4_XS", 30),
    "Q3_K_L": Mix("Q3_K", 13),
    "Q3_K_M": Mix("Q3_K", 12),
    "Q3_K_S": Mix("Q3_K", 11),
    "Q2_K": Mix("Q2_K", 10),
    "IQ3_M": Mix("IQ3_S", 27),
    "IQ3_S": Mix("IQ3_S", 26),
    "IQ3_XS": Mix("IQ3_S", 22),
    "IQ3_XXS": Mix("IQ3_XXS", 23),
    "IQ2_M": Mix("IQ2_S", 29),
    "IQ2_S": Mix("IQ2_XS", 28),
    "IQ2_XS": Mix("IQ2_XS", 20),
    "IQ2_XXS": Mix("IQ2_XXS", 19),
    "IQ1_M": Mix("IQ1_M", 31),
    "IQ1_S": Mix("IQ1_S", 24),
}
# Publishers' labels that `llama-quantize` lacks. Each is one of its mixes, with the embedding and the head in Q8_0.
WIDENED_MIXES = {"Q6_K_L": "Q6_K", "Q5_K_L": "Q5_K_M", "Q4_K_L": "Q4_K_M", "Q3_K_XL": "Q3_K_L", "Q2_K_L": "Q2_K"}
MIXES |= {label: MIXES[plain] for label, plain in WIDENED_MIXES.items()}
# The presets under 3 bits that have codebooks. Each has a type for its embedding and its most sensitive tensors, and
# one for its attention outputs.
_SMALLEST_MIXES = {
    **dict.fromkeys(("IQ2_M", "IQ2_S"), ("IQ3_S", "IQ3_S")),
    **dict.fromkeys(("IQ2_XS", "IQ2_XXS"), ("Q2_K", None)),
    **dict.fromkeys(("IQ1_M", "IQ1_S"), ("Q2_K", "IQ2_XXS")),
}
_VALUE_KINDS = ("attn_v", "attn_qkv")
_EMBEDDING_KINDS = ("token_embd", "per_layer_token_embd")
# The tensors that have one type in all layers, by kind and then by preset.
_TYPES_BY_KIND = {
    "attn_output": {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K", "IQ3_M": "Q4_K", "IQ3_XXS": "IQ3_S"},
    **{kind: {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"} for kind in ("attn_q", "attn_k")},
    **{kind: {"IQ3_XXS": "IQ3_S"} for kind in _EMBEDDING_KINDS},
}
_LARGE_MODEL_LAYERS = 80  # llama.cpp assumes that a model with this many layers has 70B weights.


def mixed_types(label: str, weights: Sequence[Weight], keys: Mapping[str, Any]) -> dict[str, str]:
    """Return each module's type in a preset, by weight id, before any fallback for rows that its blocks do not fit.

    `keys` are the family's GGUF keys, without their prefix.
    """
    if label in WIDENED_MIXES:
        widened = (weight.id for weight in weights if weight.name in (*_EMBEDDING_KINDS, "output"))
        return mixed_types(WIDENED_MIXES[label], weights, keys) | dict.fromkeys(widened, "Q8_0")
    kinds = {weight.id: weight.name.rpartition(".")[2] for weight in weights}
    value_ids = [weight_id for weight_id, kind in kinds.items() if kind in _VALUE_KINDS]
    value_numbers = {weight_id: number for number, weight_id in enumerate(value_ids)}
    head = Role.HEAD if any(weight.role is Role.HEAD for weight in weights) else Role.EMBEDDING
    base, has_eight_experts = MIXES[label].base, keys.get("expert_count") == 8
    kv_heads = _of_first_layer(keys["attention.head_count_kv"])
    queries_per_kv = keys["attention.head_count"] // kv_heads if kv_heads else 0

    # llama.cpp counts tensors here and not layers, so shared experts halve the number of layers that get more bits.
    downs = sorted((weight.layer or 0, weight.name, weight.id) for weight in weights if "ffn_down" in kinds[weight.id])
    first_downs = {weight_id for _, _, weight_id in downs[: keys["block_count"] // 8]}

    def raised_in_smallest_mix(weight: Weight, kind: str) -> str | None:
        sensitive_type, output_type = _SMALLEST_MIXES[label]
        if kind in _VALUE_KINDS:
            return "Q4_K" if max(queries_per_kv, keys.get("expert_count", 0)) >= 4 else sensitive_type
        if kind == "attn_output":
            return "Q5_K" if has_eight_experts else output_type
        if kind == "attn_k" and has_eight_experts:
            return "Q4_K"
        return sensitive_type if kind in _EMBEDDING_KINDS or weight.id in first_downs else None

    def raised_type(weight: Weight, kind: str) -> str | None:
        if weight.role is head and label in (*_SMALLEST_MIXES, "IQ3_XXS"):
            return "Q8_0" if weight.columns % BLOCKS["Q5_K"].weights else "Q5_K"
        if weight.role is head:
            return "Q8_0" if base == "Q8_0" else "Q6_K"
        if label in _SMALLEST_MIXES:
            return raised_in_smallest_mix(weight, kind)
        # These tensors are tiny compared with the experts, so more bits cost almost nothing.
        if has_eight_experts and kind in (*_VALUE_KINDS, "attn_k"):
            return "Q8_0"
        if kind in _VALUE_KINDS:
            value_type = _value_type(label, value_numbers[weight.id], len(value_ids), queries_per_kv) or base
            is_large = keys["block_count"] == _LARGE_MODEL_LAYERS and queries_per_kv > 1
            return "Q5_K" if is_large and value_type in ("Q3_K", "Q4_K") else value_type
        if kind == "attn_output" and has_eight_experts:
            return "Q5_K" if base.startswith(("Q2_K", "Q3_K", "Q4_K", "IQ")) and label != "Q3_K_L" else None
        layer, layers = weight.layer or 0, keys["block_count"]
        if kind.startswith("ffn_down"):
            return _down_type(label, layer, layers, has_eight_experts)
        if kind.startswith(("ffn_gate", "ffn_up")):
            return "IQ3_XXS" if label == "IQ3_XS" and layer in range(layers // 8, 7 * layers // 8) else None
        return _TYPES_BY_KIND.get(kind, {}).get(label)

    return {weight.id: raised_type(weight, kinds[weight.id]) or base for weight in weights}


def _value_type(label: str, number: int, count: int, queries_per_kv: int) -> str | None:
    """Return the type of value projection `number` of `count`, or None for the base type."""
    return {
        "Q2_K": "Q4_K" if queries_per_kv >= 4 else "Q3_K",
        "Q3_K_M": "Q5_K" if number < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if number < 4 else None,
        "IQ3_M": "Q4_K",
        **dict.fromkeys(("IQ3_S", "IQ3_XS", "IQ3_XXS"), "Q4_K" if queries_per_kv >= 4 else None),
        **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if queries_per_kv >= 4 else None),
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _gets_more_bits(number, count) else None),
    }.get(label)


def _down_type(label: str, layer: int, count: int, has_eight_experts: bool) -> str | None:
    """Return the type of the down projection in `layer` of `count`, or None for the base type."""
    return {
        "Q2_K": "Q3_K",
        "Q3_K_M": "Q5_K" if layer < count // 16 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "IQ3_M": "Q4_K" if layer < count // 8 or (has_eight_experts and _gets_more_bits(layer, count)) else None,
        **dict.fromkeys(("Q4_K_S", "IQ4_NL", "IQ4_XS"), "Q5_K" if layer < count // 8 else None),
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _gets_more_bits(layer, count) else None),
    }.get(label)


def _gets_more_bits(layer: int, count: int) -> bool:
    """Return whether a layer is in the first or the last eighth, or is one of every three layers between them."""
    first_between, first_of_last = count // 8, 7 * count // 8
    return layer not in range(first_between, first_of_last) or (layer - first_between + 1) % 3 == 0


def _of_first_layer(value: int | Sequence[int]) -> int:
    return value if isinstance(value, int) else value[0]
