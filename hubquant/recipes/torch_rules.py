"""Writes schemes as GPTQModel's `dynamic` and AutoRound's `extra_config`, for a config and a recipe alike.

Every module that differs from the base setting is listed, and no two rules disagree about a module, so a reader's
order of precedence does not matter.
"""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from hubquant.recipes.recipe import commonest
from hubquant.values.entries import Part, Role
from hubquant.values.plan import Scheme, Schemes, Weight
from hubquant.values.sharing import fused_units

_FLOAT = {"bits": 16, "data_type": "fp"}


def gptq_settings(weights: Sequence[Weight], schemes: Schemes, fused: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    blocks, head = _blocks(weights), _packed_head(weights, schemes)
    base = _base(blocks, schemes)
    # Float rules come first, because vLLM takes the first match. AutoRound skips rules that have no prefix.
    floats: dict[str, Any] = {f"-:.*{word}.*": {} for word in _float_parts(weights, schemes)}
    floats |= {rf"-:.*\.{re.escape(_tail(name))}$": {} for name in _kept_matrices(weights)}
    packed = {}
    for name, members in fused_units([*blocks, *head], fused).items():
        agree = len({schemes.get(member.id) for member in members}) == 1
        for group in [members] if agree else [[member] for member in members]:
            pattern = _pattern(group, name if agree else None)
            if not (scheme := schemes.get(group[0].id)):
                floats[f"-:{pattern}"] = {}
            elif scheme != base:
                packed[f"+:{pattern}"] = _entry(scheme)
    settings = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        **_entry(base),
        "sym": True,
        "desc_act": False,
        "lm_head": bool(head),
        "pack_dtype": "int32",
        "meta": _meta(),
    }
    if floats or packed:
        settings["dynamic"] = floats | packed
    # transformers ignores `dynamic`, and learns from this list what is packed. It never loads packed experts,
    # nor a packed head, which vLLM would take for float because the list lacks it.
    if floats and not head and not any(weight.each and weight.id in schemes for weight in blocks):
        inside = (_tail(weight.name).split(".", 2)[2] for weight in blocks if weight.id in schemes)
        settings["modules_in_block_to_quantize"] = [list(dict.fromkeys(inside))]
    return settings


def auto_round_settings(
    weights: Sequence[Weight], schemes: Schemes, fused: Mapping[str, tuple[str, ...]]
) -> dict[str, Any]:
    blocks, head = _blocks(weights), _packed_head(weights, schemes)
    base = _base(blocks, schemes)
    extra: dict[str, Any] = {f".*{word}.*": _FLOAT for word in _float_parts(weights, schemes)}
    extra |= dict.fromkeys(_kept_matrices(weights), _FLOAT)
    for name, members in fused_units([*blocks, *head], fused).items():
        for member in members:
            scheme = schemes.get(member.id)
            if scheme != base or member in head:
                entry = _entry(scheme) if scheme else _FLOAT
                extra |= dict.fromkeys(member.torch_names, entry)
                if member.each and all(schemes.get(other.id) == scheme for other in members):
                    extra[name] = entry  # vLLM reads only the key of the experts' container.
    prefixes = dict.fromkeys(re.split(r"\.\d+\.", weight.name)[0] for weight in blocks)
    return {
        "quant_method": "auto-round",
        "packing_format": "auto_round:auto_gptq",
        **_entry(base),
        "sym": True,
        "data_type": "int",
        "iters": 0,  # AutoRound's own way to say that nothing was tuned.
        "meta": _meta(),
        "block_name_to_quantize": ",".join(prefixes),
        "extra_config": extra,
    }


def _blocks(weights: Sequence[Weight]) -> list[Weight]:
    return [w for w in weights if w.part is Part.TEXT and w.module and w.module.counted and w.module.layer is not None]


def _kept_matrices(weights: Sequence[Weight]) -> list[str]:
    """What no choice can pack, but a reader may take for a linear module of a block."""
    kept = (w.name for w in weights if w.part is Part.TEXT and not w.module and len(w.shape) == 2)
    return [name.removesuffix(".weight") for name in kept if re.search(r"\.\d+\..*\.weight$", name)]


def _packed_head(weights: Sequence[Weight], schemes: Schemes) -> list[Weight]:
    return [w for w in weights if w.part is Part.TEXT and w.module and w.module.role is Role.HEAD and w.id in schemes]


def _base(blocks: Sequence[Weight], schemes: Schemes) -> Scheme:
    used = [schemes[weight.id] for weight in blocks if weight.id in schemes for _ in weight.torch_names]
    return commonest(used or [Scheme(4, 128)])


def _meta() -> dict[str, Any]:
    """`quant_method` names the layout. This names what chose the codes."""
    return {"quantizer": [f"hubquant:{version('hubquant')}"], "method": "rtn"}


def _entry(scheme: Scheme) -> dict[str, int]:
    return {"bits": scheme.bits, "group_size": scheme.group_size}


def _float_parts(weights: Sequence[Weight], schemes: Schemes) -> list[str]:
    """For each other part that is all float, a word that only its names have, such as `visual`."""
    text_words = {word for weight in weights if weight.part is Part.TEXT for word in weight.name.split(".")}
    packed_parts = {Part.TEXT} | {weight.part for weight in weights if weight.id in schemes}
    firsts = (
        next((word for word in weight.name.split(".") if word not in text_words), None)
        for weight in weights
        if weight.part not in packed_parts
    )
    return [word for word in dict.fromkeys(firsts) if word]


def _tail(name: str) -> str:
    """From `layers.3.` on. Loaders disagree about what comes before."""
    match = re.search(r"\w+\.\d+\..*", name)
    return match[0] if match else name


def _pattern(members: Sequence[Weight], unit: str | None) -> str:
    """Matches the members, and the `unit` that a server fuses them into."""
    parent = _tail(members[0].name).rpartition(".")[0]
    names = [name for member in members for name in (member.name, member.each) if name]
    routed = bool(members[0].each)
    leaves = dict.fromkeys(name.rpartition(".")[2] for name in (*names, *([unit] if unit and not routed else [])))
    choice = f"({'|'.join(leaves)})" if len(leaves) > 1 else next(iter(leaves))
    if routed:  # transformers renames the block around the experts in some families.
        layers, number, *_, container = parent.split(".")
        return rf".*\.{layers}\.{number}\.\w+\.{container}" + (
            rf"(\.\d+\.{choice})?$" if unit else rf"\.\d+\.{choice}$"
        )
    return rf".*\.{re.escape(parent)}\.{choice}$" if parent else f".*{choice}$"
