"""Writes a plan's schemes as a recipe."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hubquant.errors import InputError
from hubquant.recipes.applying import apply_recipe
from hubquant.recipes.dialects import parse_recipe
from hubquant.recipes.recipe import Recipe, commonest, widest
from hubquant.recipes.torch_rules import auto_round_settings, gptq_settings
from hubquant.values.architecture import Architecture
from hubquant.values.choices import FLOAT
from hubquant.values.entries import Checkpoint, Part, Role
from hubquant.values.plan import Scheme, Schemes, Weight
from hubquant.values.text import some

DIALECTS = ("optiq", "auto-round", "gptq", "modules")


def export_recipe(
    dialect: str,
    architecture: Architecture,
    checkpoint: Checkpoint,
    weights: Sequence[Weight],
    schemes: Schemes,
    about: dict[str, Any],
    imported: Recipe | None,
) -> tuple[dict[str, Any], list[str]]:
    """The recipe, and a note on what the dialect cannot express. `about` has OptiQ's facts about the plan's making."""
    parts = {weight.part for weight in weights}
    part = Part.MTP if dialect == "modules" and Part.MTP in parts else Part.TEXT
    modules = [weight for weight in weights if weight.module and weight.part is part]
    if not any(weight.id in schemes for weight in modules):
        raise InputError(f"--export {dialect} describes the {part} model, of which this plan packs nothing.")

    if dialect == "optiq":
        content = _optiq(partial(architecture.mlx_name, checkpoint), modules, schemes, about, imported)
    elif dialect == "modules":
        content = _modules(modules, schemes)
    else:
        write = gptq_settings if dialect == "gptq" else auto_round_settings
        live = partial(architecture.torch_name, checkpoint)
        content = write(
            [replace(w, name=live(w.id), each=w.each and live(w.each)) for w in weights], schemes, architecture.fused
        )

    recipe = parse_recipe(content)
    assert recipe
    wishes = apply_recipe(recipe, architecture, checkpoint, weights).wishes
    lost = [w.label for w in modules if wishes.get(w.id) != schemes.get(w.id) and w.columns % 32 == 0]
    return content, [f"The {dialect} dialect cannot express the plan for {some(lost)}."] if lost else []


def _optiq(
    mlx_name: Callable[[str], str],
    modules: Sequence[Weight],
    schemes: Schemes,
    about: dict[str, Any],
    imported: Recipe | None,
) -> dict[str, Any]:
    counted = [weight for weight in reversed(modules) if weight.module and weight.module.counted]
    per_layer = {mlx_name(w.id): _entry(schemes.get(w.id)) for w in counted if w.columns % 32 == 0}
    packed = [(schemes[weight.id], weight.size) for weight in counted if weight.id in schemes]
    # Its readers give an embedding the highest width, so one is listed only where it has another.
    implied = widest(scheme for scheme, _ in packed)
    for weight in modules:
        if weight.module and not weight.module.counted and schemes.get(weight.id) != implied:
            per_layer[mlx_name(weight.id)] = _entry(schemes.get(weight.id))
    if imported and imported.dialect == "optiq" and imported.content["per_layer"] == per_layer:
        return dict(imported.content)  # Its order and its account of itself still hold.

    achieved = sum(scheme.bits * size for scheme, size in packed) / max(1, sum(size for _, size in packed))
    widths = Counter(scheme.bits for scheme, _ in packed)
    low = widths[min(widths)] if len(widths) > 1 else 0
    return {
        "method": "static_mixed_precision",
        "base_model": about["base_model"],
        "reference": about["reference"],
        "target_bpw": about["target_bpw"] or achieved,
        "achieved_bpw": achieved,
        "n_high_bits": len(packed) - low,
        "n_low_bits": low,
        "threshold": 0.0,
        "per_layer": per_layer,
    }


def _modules(modules: Sequence[Weight], schemes: Schemes) -> dict[str, Any]:
    packed = [weight for weight in modules if weight.id in schemes]
    routed = [weight for weight in packed if weight.module and weight.module.role is Role.ROUTED_EXPERT]
    base = commonest(schemes[w.id] for w in [weight for weight in packed if weight not in routed] or packed)
    return {
        "group_size": base.group_size,
        "bits": base.bits,
        "expert_bits": commonest(schemes[weight.id] for weight in routed or packed).bits,
        "modules": {weight.id: _entry(schemes[weight.id]) for weight in packed},
    }


def _entry(scheme: Scheme | None) -> dict[str, Any]:
    return dict(scheme.packing) if scheme else {"bits": FLOAT}
