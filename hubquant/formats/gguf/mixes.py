"""llama.cpp's presets. A label names a mix: a base type, with some kinds of tensors raised in some layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hubquant.model.entries import Role
from hubquant.model.weights import Weight


@dataclass(frozen=True)
class Mix:
    """`file_type` is llama.cpp's number for the label."""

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
    "Q4_0": Mix("Q4_0", 2),
    "IQ4_NL": Mix("IQ4_NL", 25),
    "IQ4_XS": Mix("IQ4_XS", 30),
    "Q3_K_L": Mix("Q3_K", 13),
    "Q3_K_M": Mix("Q3_K", 12),
    "Q3_K_S": Mix("Q3_K", 11),
    "Q2_K": Mix("Q2_K", 10),
}
_VALUES = ("attn_v", "attn_qkv")
_LARGE_MODEL_LAYERS = 80  # By these llama.cpp knows a model of 70B weights.


def mixed_types(label: str, weights: Sequence[Weight], keys: Mapping[str, Any]) -> dict[str, str]:
    """Each module's type by its id, before any falls back. `keys` are the family's, as the file has them."""
    kinds = {weight.id: weight.name.rpartition(".")[2] for weight in weights}
    values = {id: number for number, id in enumerate(id for id, kind in kinds.items() if kind in _VALUES)}
    head = Role.HEAD if any(weight.role is Role.HEAD for weight in weights) else Role.EMBEDDING
    base, has_eight_experts = MIXES[label].base, keys.get("expert_count") == 8
    shared_heads = keys["attention.head_count"] // (_of_first_layer(keys["attention.head_count_kv"]) or 1 << 30)

    def raised(weight: Weight, kind: str) -> str | None:
        if weight.role is head:
            return "Q8_0" if base == "Q8_0" else "Q6_K"
        if has_eight_experts and kind in (*_VALUES, "attn_k"):  # Beside so few experts, these cost almost nothing.
            return "Q8_0"
        if kind in _VALUES:
            found = _of_values(label, values[weight.id], len(values), shared_heads) or base
            is_large = keys["block_count"] == _LARGE_MODEL_LAYERS and shared_heads > 1
            return "Q5_K" if is_large and found in ("Q3_K", "Q4_K") else found
        if kind == "attn_output" and has_eight_experts:
            return "Q5_K" if base in ("Q2_K", "Q3_K", "Q4_K", "IQ4_NL", "IQ4_XS") and label != "Q3_K_L" else None
        if kind == "attn_output":
            return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(label)
        return _of_down(label, weight.layer or 0, keys["block_count"]) if kind.startswith("ffn_down") else None

    return {weight.id: raised(weight, kinds[weight.id]) or base for weight in weights}


def _of_values(label: str, number: int, count: int, shared_heads: int) -> str | None:
    return {
        "Q2_K": "Q4_K" if shared_heads >= 4 else "Q3_K",
        "Q3_K_M": "Q5_K" if number < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if number < 4 else None,
        **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if shared_heads >= 4 else None),
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _is_favoured(number, count) else None),
    }.get(label)


def _of_down(label: str, layer: int, count: int) -> str | None:
    return {
        "Q2_K": "Q3_K",
        "Q3_K_M": "Q5_K" if layer < count // 16 else "Q4_K",
        "Q3_K_L": "Q5_K",
        **dict.fromkeys(("Q4_K_S", "IQ4_NL", "IQ4_XS"), "Q5_K" if layer < count // 8 else None),
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _is_favoured(layer, count) else None),
    }.get(label)


def _is_favoured(layer: int, count: int) -> bool:
    """The first and the last eighth of the layers are, and every third between them."""
    first_between, first_of_last = count // 8, 7 * count // 8
    return layer not in range(first_between, first_of_last) or (layer - first_between + 1) % 3 == 0


def _of_first_layer(value: int | Sequence[int]) -> int:
    return value if isinstance(value, int) else value[0]
