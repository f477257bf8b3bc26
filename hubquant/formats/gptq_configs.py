"""The `quantization_config` of GPTQModel and of AutoRound, which is written for outputs and read as a recipe.

A written config lists every module that differs from the base setting, and no two of its rules disagree about a module.
So a loader's order of precedence does not matter. A config that is read follows the precedence of its own tool.
"""

import re
from collections.abc import Sequence
from typing import Any

from hubquant.calibration.method import RTN, Method, MethodSettings
from hubquant.formats.recipes.dialect import (
    ConfigDialect,
    EntryReader,
    Fused,
    PlanOrigin,
    defaults_in,
    layout_name,
    method_settings,
    names_at,
    object_at,
)
from hubquant.formats.recipes.recipe import Content, Match, Recipe, RecipeMethod, Rule, commonest
from hubquant.formats.served import (
    float_part_words,
    fused_group_patterns,
    kept_matrices,
    layer_modules,
    name_from_layer,
)
from hubquant.model.entries import Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight, group_fused_modules
from hubquant.quants.scheme import Scheme, Schemes
from hubquant.text import matches

# Writing the schemes: GPTQModel's `dynamic` and AutoRound's `extra_config`.

_FLOAT_ENTRY = {"bits": 16, "data_type": "fp"}


def _gptq_settings(weights: Sequence[Weight], schemes: Schemes, fused: Fused) -> dict[str, Any]:
    """Return GPTQModel's `quantization_config` for these schemes."""
    modules, head = layer_modules(weights), _packed_head(weights, schemes)
    # vLLM's MoeWNA16 kernel reads all experts in the base scheme, even where other modules outnumber them.
    expert_choices = expert_schemes(modules, schemes)
    base = expert_choices.pop() if len(expert_choices) == 1 else _base_scheme(modules, schemes)
    # Float rules come first, because vLLM takes the first match. AutoRound skips rules that have no prefix.
    floats: dict[str, Any] = {f"-:.*{word}.*": {} for word in float_part_words(weights, schemes)}
    floats |= {rf"-:.*\.{re.escape(name_from_layer(name))}$": {} for name in kept_matrices(weights)}
    packed = {}
    for pattern, members in fused_group_patterns([*modules, *head], schemes, fused):
        if not (scheme := schemes.get(members[0].id)):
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
    # transformers ignores `dynamic`, and learns from `modules_in_block_to_quantize` what is packed. That list is left
    # out if the experts or the head are packed, because transformers loads neither. vLLM would also assume that the
    # head is float, because the list cannot name it.
    if floats and not head and not any(weight.expert_name and weight.id in schemes for weight in modules):
        inside = (name_from_layer(weight.name).split(".", 2)[2] for weight in modules if weight.id in schemes)
        settings["modules_in_block_to_quantize"] = [list(dict.fromkeys(inside))]
    return settings


def _auto_round_settings(weights: Sequence[Weight], schemes: Schemes, fused: Fused) -> dict[str, Any]:
    """Return AutoRound's `quantization_config` for these schemes."""
    modules, head = layer_modules(weights), _packed_head(weights, schemes)
    base = _base_scheme(modules, schemes)
    extra: dict[str, Any] = {f".*{word}.*": _FLOAT_ENTRY for word in float_part_words(weights, schemes)}
    extra |= dict.fromkeys(kept_matrices(weights), _FLOAT_ENTRY)
    for name, members in group_fused_modules([*modules, *head], fused).items():
        for member in members:
            scheme = schemes.get(member.id)
            if scheme != base or member in head:
                entry = _entry(scheme) if scheme else _FLOAT_ENTRY
                extra |= dict.fromkeys(member.matrix_names, entry)
                if member.expert_name and all(schemes.get(other.id) == scheme for other in members):
                    extra[name] = entry  # vLLM reads only the key of the experts' container.
    prefixes = dict.fromkeys(re.split(r"\.\d+\.", weight.name)[0] for weight in modules)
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


def expert_schemes(weights: Sequence[Weight], schemes: Schemes) -> set[Scheme]:
    """Return the schemes of the routed experts that are packed."""
    return {schemes[weight.id] for weight in weights if weight.expert_name and weight.id in schemes}


def _packed_head(weights: Sequence[Weight], schemes: Schemes) -> list[Weight]:
    heads = (weight for weight in weights if weight.part is Part.TEXT and weight.role is Role.HEAD)
    return [weight for weight in heads if weight.id in schemes]


def _base_scheme(modules: Sequence[Weight], schemes: Schemes) -> Scheme:
    """Return the scheme that the most matrices have, counting each expert."""
    used = [schemes[weight.id] for weight in modules if weight.id in schemes for _ in weight.matrix_names]
    return commonest(used or [Scheme(4, 128)])


def _meta() -> dict[str, Any]:
    """Return the `meta` entry, which names the tool and the method. `quant_method` names only the layout."""
    from importlib.metadata import version  # It is slow to import, and registering the format does not need it.

    return {"quantizer": [f"hubquant:{version('hubquant')}"], "method": RTN}


def _entry(scheme: Scheme) -> dict[str, int]:
    return {"bits": scheme.bits, "group_size": scheme.group_size}


# Reading and writing the method that chose the codes.

# The fields of `MethodSettings`, by each tool's keys.
_GPTQ_KEYS = {"damp_percent": "damping", "damp_auto_increment": "damping_step", "act_group_aware": "group_aware"}
_AUTO_ROUND_KEYS = {
    "nsamples": "samples",
    "seqlen": "seq_len",
    "iters": "iters",
    "batch_size": "batch_size",
    "gradient_accumulate_steps": "accumulation",
}


def _read_gptq_method(content: Content, meta: Content) -> RecipeMethod:
    settings = {**content, **meta}  # Older versions keep the settings at the top.
    values = method_settings(settings, _GPTQ_KEYS | _AUTO_ROUND_KEYS)
    if isinstance(fallback := settings.get("fallback"), dict) and str(fallback.get("threshold")).endswith("%"):
        values |= method_settings(fallback, {"threshold": "fewest_tokens"})
    return RecipeMethod(meta.get("method"), "gptq", MethodSettings(**values))


def _read_auto_round_method(content: Content, meta: Content) -> RecipeMethod:
    if content.get("iters") in (0, "0"):
        return RecipeMethod(meta.get("method"), RTN, MethodSettings(**method_settings(meta, _GPTQ_KEYS)))
    values = {"seq_len": 2048, **method_settings(content, _AUTO_ROUND_KEYS)}  # AutoRound's own default.
    return RecipeMethod(None, "autoround", MethodSettings(**values))


def record_method(config: Content, method: Method) -> dict[str, Any]:
    """Return a GPTQ or AutoRound `quantization_config` with the method and its settings written in."""
    meta, settings = {**config["meta"], "method": method.name}, method.settings
    if "group_aware" in method.used_settings:
        meta |= {key: getattr(settings, name) for key, name in _GPTQ_KEYS.items()}
        fallback = {"strategy": "rtn", "threshold": f"{settings.fewest_tokens * 100:g}%"}
        meta |= {"true_sequential": True, "fallback": fallback}
    tuned = {}
    if "accumulation" in method.used_settings:
        tuned = {key: getattr(settings, name) for key, name in _AUTO_ROUND_KEYS.items()}
    if "iters" in config:  # AutoRound keeps these settings at the top, and GPTQModel under `meta`.
        return {**config, **tuned, "meta": meta}
    return {**config, "meta": meta | tuned}


# The dialects.


class _BlockDialect(ConfigDialect):
    """A dialect whose base setting applies only inside the transformer's blocks, or to a head that it names."""

    def reaches(self, recipe: Recipe, name: str) -> bool:
        if recipe.blocks:
            return name.startswith(recipe.blocks)
        return bool(re.search(r"\.\d+\.", name)) or (name == "lm_head" and recipe.content.get("lm_head") is True)

    def write(self, inventory: Inventory, schemes: Schemes, about: PlanOrigin) -> dict[str, Any]:
        return record_method(super().write(inventory, schemes, about), about.method)

    def _is_in_scope(self, recipe: Recipe, weight: Weight, name: str) -> bool:
        return self.reaches(recipe, name) and (weight.part is Part.TEXT or bool(recipe.blocks))


class GptqDialect(_BlockDialect):
    """GPTQModel's config, with its rules under `dynamic`."""

    name = format = "gptq"
    key = '"dynamic" (GPTQ)'
    settings = staticmethod(_gptq_settings)

    def recognises(self, content: Content) -> bool:
        if layout := layout_name(content):
            return layout == self.name
        return bool({"dynamic", "desc_act"} & {*content}) and not AutoRoundDialect().recognises(content)

    def read(self, content: Content, entries: EntryReader) -> Recipe:
        defaults, rules = {"bits": 4} | defaults_in(content, 128), []
        for key, entry in object_at(content, "dynamic").items():
            scheme = None if key.startswith("-:") else entries.scheme(key, entry, defaults)
            rules.append(Rule(key, re.sub(r"^[+-]:", "", key), Match.START, scheme))
        rules.sort(key=lambda rule: rule.scheme is not None)  # In GPTQModel, any `-:` rule wins.
        method = _read_gptq_method(content, object_at(content, "meta"))
        base = entries.scheme("the top level", content, defaults)
        only = names_at(content, "modules_in_block_to_quantize")
        return Recipe(self, self.format, tuple(rules), base, method=method, only=only)

    def packs(self, recipe: Recipe, inventory: Inventory, weight: Weight, name: str, rule: Rule | None) -> bool:
        """Return whether GPTQModel would pack the module. GPTQModel has a list of modules for each architecture."""
        is_listed = not recipe.only or weight.layer is None or bool(weight.expert_name) or name.endswith(recipe.only)
        is_skipped = matches(weight.id, *inventory.architecture.runtimes.get("GPTQModel", ()))
        return self._is_in_scope(recipe, weight, name) and is_listed and not is_skipped


class AutoRoundDialect(_BlockDialect):
    """AutoRound's config, with its rules under `extra_config`."""

    name = format = "auto-round"
    key = '"extra_config" (AutoRound)'
    settings = staticmethod(_auto_round_settings)

    def recognises(self, content: Content) -> bool:
        if layout := layout_name(content):
            return layout.removeprefix("intel/") == self.name
        return bool({"extra_config", "packing_format"} & {*content})

    def read(self, content: Content, entries: EntryReader) -> Recipe:
        defaults = {"bits": 4} | defaults_in(content, 128)
        listed = object_at(content, "extra_config").items()
        rules = [Rule(key, key, Match.ANYWHERE, entries.scheme(key, entry, defaults)) for key, entry in listed]
        unconverted = names_at(content, "modules_to_not_convert")
        rules += [Rule(name, re.escape(name), Match.ANYWHERE, None) for name in unconverted]
        blocks = names_at(content, "block_name_to_quantize") or names_at(content, "to_quant_block_names")
        method = _read_auto_round_method(content, object_at(content, "meta"))
        base = entries.scheme("the top level", content, defaults)
        return Recipe(self, self.format, tuple(rules), base, blocks, method)

    def packs(self, recipe: Recipe, inventory: Inventory, weight: Weight, name: str, rule: Rule | None) -> bool:
        """Return whether AutoRound would pack the module. Odd shapes and modules outside blocks need an exact name."""
        has_usual_shape = not any(side % 32 for side in weight.shape[-2:])
        return (self._is_in_scope(recipe, weight, name) and has_usual_shape) or bool(rule and rule.pattern == name)
