"""The `quantization_config` of compressed-tensors, which is written for outputs and read as a recipe."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from hubquant.errors import InputError
from hubquant.formats.recipes.dialect import ConfigDialect, EntryReader, Fused, as_int, layout_name, names_at, object_at
from hubquant.formats.recipes.recipe import Content, Match, Recipe, Rule, commonest
from hubquant.formats.served import float_part_words, fused_group_patterns, kept_matrices, name_from_layer
from hubquant.model.entries import Part, Role
from hubquant.model.weights import Weight
from hubquant.quants.scheme import FP8, FP8_BLOCK, INT8, MXFP4, MXFP8, NVFP4, NVFP4_W4A4, Scheme, Schemes

_EVERY_LINEAR, _REGEX = "Linear", "re:"
_FP8 = {"num_bits": 8, "type": "float"}
_FP4 = {"num_bits": 4, "type": "float"}
_INT8 = {"num_bits": 8, "type": "int"}
_NVFP4 = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
# For each named scheme: the config's `format`, its `weights`, and its `input_activations` if it has any.
_NAMED_SETTINGS: dict[Scheme, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    FP8: ("float-quantized", _FP8 | {"strategy": "channel"}, _FP8 | {"strategy": "token"}),
    FP8_BLOCK: (
        "float-quantized",
        _FP8 | {"strategy": "block", "block_structure": [128, 128]},
        _FP8 | {"strategy": "group", "group_size": 128},
    ),
    INT8: ("int-quantized", _INT8 | {"strategy": "channel"}, _INT8 | {"strategy": "token"}),
    NVFP4: ("nvfp4-pack-quantized", _NVFP4, None),
    NVFP4_W4A4: ("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}),
    MXFP4: ("mxfp4-pack-quantized", _FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}, None),
}
# The schemes of floats, by a config's `num_bits` and `group_size`.
_FLOAT_SCHEMES: dict[object, Scheme] = {(8, None): FP8, (8, -1): FP8, (8, 32): MXFP8, (4, 16): NVFP4, (4, 32): MXFP4}
_ESSENTIALS = ("num_bits", "type", "strategy", "group_size", "symmetric", "dynamic")


class CompressedTensorsDialect(ConfigDialect):
    """The `quantization_config` of compressed-tensors, which is read as a recipe and written for outputs."""

    name = format = "compressed-tensors"
    key = '"config_groups" (compressed-tensors)'

    def recognises(self, content: Content) -> bool:
        return "config_groups" in content and layout_name(content) in ("", self.name)

    def read(self, content: Content, entries: EntryReader) -> Recipe:
        """Read the config as a recipe. `ignore` wins, then an exact name, then a regex, and then the class `Linear`."""
        return self._read(content, partial(_read_scheme, entries=entries), entries)

    def read_as_loader(self, content: Content) -> Recipe:
        entries = EntryReader()
        return self._read(
            content, lambda name, group: _activation_preset(group) or _read_scheme(name, group, entries), entries
        )

    def _read(
        self, content: Content, read_scheme: Callable[[str, Content], Scheme | None], entries: EntryReader
    ) -> Recipe:
        groups = object_at(content, "config_groups")
        base, rules = None, []
        for name in groups:
            scheme = read_scheme(name, object_at(groups, name))
            targets = names_at(groups[name] or {}, "targets")
            base = scheme if _EVERY_LINEAR in targets else base
            rules += [_target_rule(target, scheme) for target in targets if target != _EVERY_LINEAR]
        rules.sort(key=lambda rule: (rule.key.startswith(_REGEX), rule.key))
        if content.get("kv_cache_scheme") or content.get("sparsity_config") or content.get("transform_config"):
            entries.note("The recipe's KV cache scheme, sparsity and rotations are not applied.")
        ignored = (_target_rule(name, None) for name in names_at(content, "ignore"))
        return Recipe(self, self.format, (*ignored, *rules), base, label=base.mode if base and base.mode else None)

    def settings(self, weights: Sequence[Weight], schemes: Schemes, fused: Fused) -> dict[str, Any]:
        modules = [weight for weight in weights if weight.module and weight.part is Part.TEXT]
        packed = [weight for weight in modules if weight.id in schemes]
        base = commonest(schemes[weight.id] for weight in packed)
        # transformers takes the experts' scheme from the first group that has a regex with the word "experts".
        targets: dict[Scheme | None, list[str]] = {schemes[weight.id]: [] for weight in packed if weight.expert_name}
        targets.setdefault(base, []).append(_EVERY_LINEAR)
        for pattern, weight in _target_patterns(modules, schemes, fused):
            # In vLLM the head's class is not `Linear`, so the head needs a target even if it has the base scheme.
            if schemes.get(weight.id) != base or weight.expert_name or weight.role is Role.HEAD:
                targets.setdefault(schemes.get(weight.id), []).append(_REGEX + pattern)

        floats = [f".*{word}.*" for word in float_part_words(weights, schemes)]
        floats += [rf".*\.{_in_any_layer(re.escape(name_from_layer(name)))}$" for name in kept_matrices(weights)]
        ignore = [*targets.pop(None, []), *(_REGEX + pattern for pattern in dict.fromkeys(floats))]
        if not any(weight.role is Role.HEAD for weight in modules):  # Loaders see even a tied head as linear.
            ignore.append(f"{_REGEX}.*lm_head$")
        groups = [_config_group(scheme, names) for scheme, names in targets.items() if scheme]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": ignore,
        }


def _target_patterns(modules: Sequence[Weight], schemes: Schemes, fused: Fused) -> Iterator[tuple[str, Weight]]:
    """Yield a regex for each fused group, with its first module. Where all layers agree, they share one regex."""
    layer_counts = Counter(_in_any_layer(re.escape(weight.id)) for weight in modules)
    by_general_pattern: dict[str, dict[str, Weight]] = defaultdict(dict)
    for pattern, members in fused_group_patterns(modules, schemes, fused):
        by_general_pattern[_in_any_layer(pattern)][pattern] = members[0]
    for general, patterns in by_general_pattern.items():
        first = next(iter(patterns.values()))
        is_in_every_layer = len(patterns) == layer_counts[_in_any_layer(re.escape(first.id))]
        if is_in_every_layer and len({schemes.get(weight.id) for weight in patterns.values()}) == 1:
            yield general, first
        else:
            yield from patterns.items()


def _in_any_layer(pattern: str) -> str:
    """Widen a regex for one layer's module so that it matches that module in every layer."""
    return re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", pattern, count=1)


def _config_group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    """Return the entry of `config_groups` that gives these targets a scheme."""
    integers = {"num_bits": scheme.bits, "type": "int", "strategy": "group", "group_size": scheme.group_size}
    format, weights, activations = _NAMED_SETTINGS.get(scheme, ("pack-quantized", integers, None))
    return {
        "targets": targets,
        "format": format,
        "weights": weights | {"symmetric": True, "dynamic": False},
        "input_activations": activations
        and activations | {"symmetric": True, "dynamic": activations.get("dynamic", True)},
    }


def _read_scheme(name: str, group: Content, entries: EntryReader) -> Scheme | None:
    """Return the scheme that an entry of `config_groups` asks for, or None if it leaves weights float."""
    weights, activations = object_at(group, "weights"), object_at(group, "input_activations")
    if not weights:
        return None
    bits, strategy, size = weights.get("num_bits"), weights.get("strategy"), weights.get("group_size")
    if str(weights.get("type", "int")).lower() == "int":
        entry = {"bits": bits, "group_size": size or -1, "sym": weights.get("symmetric")}
        scheme = entries.scheme(name, entry | {"desc_act": weights.get("actorder") in ("group", True)}, {}, range(2, 9))
    elif floats := _FLOAT_SCHEMES.get((as_int(bits), as_int(size))):
        scheme = FP8_BLOCK if floats == FP8 and strategy == "block" else floats
    else:
        raise InputError(f"{name} asks for {bits}-bit floats in groups of {size}. Use FP8, NVFP4 or MXFP4.")
    if activations and not (scheme in (FP8, FP8_BLOCK) and activations.get("dynamic") is True):
        entries.note("The recipe's activation scheme is not applied. The presets fp8, int8 and nvfp4-w4a4 have one.")
    return scheme


def knows_activations(settings: Content) -> bool:
    """Return whether all activations in a `quantization_config` are rounded as in one of the presets."""
    groups = object_at(settings, "config_groups").values()
    return all(_activation_preset(group) for group in groups if group.get("input_activations"))


def _activation_preset(group: Content) -> Scheme | None:
    """Return the preset's scheme that has the weights and the activations of this entry of `config_groups`."""

    def essentials(entry: Content) -> list[object]:
        sides = (object_at(entry, "weights"), object_at(entry, "input_activations"))
        return [side.get(key) for side in sides for key in _ESSENTIALS]

    with_activations = (scheme for scheme, (*_, activations) in _NAMED_SETTINGS.items() if activations)
    equal = (scheme for scheme in with_activations if essentials(_config_group(scheme, [])) == essentials(group))
    return next(equal, None)


def _target_rule(target: str, scheme: Scheme | None) -> Rule:
    """Return the rule for a target. An exact name becomes a regex too, so that it does not win over `ignore`."""
    pattern = target.removeprefix(_REGEX) if target.startswith(_REGEX) else f"{re.escape(target)}$"
    return Rule(target, pattern, Match.START, scheme)
