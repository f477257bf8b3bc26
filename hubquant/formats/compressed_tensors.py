"""compressed-tensors, the format of vLLM and SGLang: its config, its tensors and what its runtimes load.

A family has this format only if its plugin gives a binding for it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hubquant.checkpoints.container import PlacedWeight
from hubquant.errors import InputError, NoRuntimeError
from hubquant.formats.format import Assembler, Format, RowReader, Write
from hubquant.formats.recipes.dialect import ConfigDialect, EntryReader, Fused, as_int, layout_name, names_at, object_at
from hubquant.formats.recipes.recipe import Content, Match, Recipe, Rule, commonest
from hubquant.formats.runtimes import Runtime
from hubquant.formats.served import (
    NOT_LINEAR,
    VLLM,
    ServedFormat,
    float_part_words,
    fused_group_patterns,
    kept_matrices,
    name_from_layer,
)
from hubquant.hooks import hookimpl
from hubquant.model.binding import Binding
from hubquant.model.configs import with_dtype
from hubquant.model.entries import Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.tensors import SourceQuantization, Tensor
from hubquant.model.weights import Weight, group_fused_modules
from hubquant.quants.codec import Codec
from hubquant.quants.int8 import Int8
from hubquant.quants.integers import Symmetric
from hubquant.quants.scheme import FP8, FP8_BLOCK, INT8, MXFP4, MXFP8, NVFP4, NVFP4_W4A4, Scheme, Schemes
from hubquant.quants.small_floats import Fp8, Microscaled, Nvfp4, Nvfp4W4a4
from hubquant_cards import FormatWording
from hubquant_kernels import Packed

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
_TRANSFORMERS = Runtime(
    "transformers", package="compressed_tensors", check="compressed-tensors", float_roles=NOT_LINEAR
)
_VLLM = replace(VLLM, nvidia_bits=(2, 3, 5, 6, 7))
_TILE = FP8_BLOCK.group_size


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
            content, lambda name, group: _with_activations(group) or _read_scheme(name, group, entries), entries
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
    return all(_with_activations(group) for group in groups if group.get("input_activations"))


def _with_activations(group: Content) -> Scheme | None:
    """Return the preset's scheme that has the weights and the activations of this entry of `config_groups`."""

    def essentials(entry: Content) -> list[object]:
        sides = (object_at(entry, "weights"), object_at(entry, "input_activations"))
        return [side.get(key) for side in sides for key in _ESSENTIALS]

    ours = (scheme for scheme, (*_, activations) in _NAMED_SETTINGS.items() if activations)
    return next((scheme for scheme in ours if essentials(_config_group(scheme, [])) == essentials(group)), None)


def _target_rule(target: str, scheme: Scheme | None) -> Rule:
    """Return the rule for a target. An exact name becomes a regex too, so that it does not win over `ignore`."""
    pattern = target.removeprefix(_REGEX) if target.startswith(_REGEX) else f"{re.escape(target)}$"
    return Rule(target, pattern, Match.START, scheme)


class CompressedTensors(ServedFormat):
    """The compressed-tensors format."""

    name = "compressed-tensors"
    supported_bits = (2, 3, 4, 5, 6, 7, 8)
    runtimes = (_TRANSFORMERS, _VLLM)
    wording = FormatWording(
        "in the compressed-tensors format",
        stored_beside_codes="scales",
        library="vllm",
        packages="transformers compressed-tensors",
        server="vLLM",
    )
    presets = {
        "fp8": FP8,
        "fp8-block": FP8_BLOCK,
        "int8": INT8,
        "nvfp4": NVFP4,
        "nvfp4-w4a4": NVFP4_W4A4,
        "mxfp4": MXFP4,
    }
    dialects = (CompressedTensorsDialect(),)
    packed_suffix = ".weight_packed"

    def must_stay_float(self, binding: Binding, weight: Weight) -> str | None:
        """Keep a module float if either runtime cannot load it packed, so that one output serves both."""
        reasons = (runtime.must_stay_float(binding, weight) for runtime in self.runtimes_for(binding))
        return super().must_stay_float(binding, weight) or next(filter(None, reasons), None)

    def substitutes(self, inventory: Inventory, schemes: Schemes) -> Iterator[tuple[Weight, Scheme, str]]:
        for weight in inventory.weights:
            if schemes.get(weight.id) == NVFP4_W4A4 and weight.layer is None:
                yield weight, NVFP4, "Only the layers' activations are measured, so these modules keep float inputs"
        # Activations are rounded in groups of a tile's columns. Only a fused matrix's last row of tiles may be short.
        for members in group_fused_modules(inventory.weights, inventory.binding.fused).values():
            inner = members if members[0].expert_name else members[:-1]
            if any(weight.columns % _TILE for weight in members) or any(weight.shape[-2] % _TILE for weight in inner):
                reason = f"Tiles of {_TILE} × {_TILE} do not fit, so these modules get an FP8 scale for each row"
                yield from ((weight, FP8, reason) for weight in members if schemes.get(weight.id) == FP8_BLOCK)

    def obstacles(self, runtime: Runtime, binding: Binding, weights: Sequence[Weight], schemes: Schemes) -> list[str]:
        obstacles = super().obstacles(runtime, binding, weights, schemes)
        if runtime is not _TRANSFORMERS:
            return obstacles
        expert_schemes_used = {
            schemes.get(weight.id) for weight in weights if weight.expert_name and weight.part is Part.TEXT
        }
        if len(expert_schemes_used) > 1 or None in expert_schemes_used:
            obstacles.append("it needs all routed experts of the model packed in one scheme")
        if FP8_BLOCK in expert_schemes_used:
            obstacles.append("it does not expand the scales of experts in FP8 tiles")
        if INT8 in expert_schemes_used:
            obstacles.append("it cannot load experts in INT8 with INT8 activations")
        if expert_schemes_used & {NVFP4, NVFP4_W4A4}:
            obstacles.append("it drops the global scales of NVFP4 experts, and gives wrong results without an error")
        return obstacles

    def notes(self, inventory: Inventory, schemes: Schemes) -> list[str]:
        notes = super().notes(inventory, schemes)
        if MXFP4 in schemes.values() and _VLLM.name in inventory.binding.runtimes:
            notes.append("On Blackwell GPUs, vLLM also rounds MXFP4 modules' activations to 4 bits.")
        if NVFP4_W4A4 in schemes.values() and _VLLM.name in inventory.binding.runtimes:
            notes.append("NVFP4 activations need a Blackwell GPU. On older NVIDIA GPUs, vLLM leaves activations float.")
        if _needs_bfloat16(inventory.weights, schemes):
            notes.append("The config's dtype is now bfloat16, because transformers runs FP4 weights in no other.")
        return notes

    def codec(self, scheme: Scheme, dtype: str, storage: SourceQuantization | None = None) -> Codec:
        # The loaders cast scales to the model's dtype, so codes are chosen against scales in that dtype.
        if scheme in (FP8, FP8_BLOCK):
            exact = Fp8(scheme, "F32")  # float32 holds the scales of an FP8 source exactly.
            return exact if storage and exact.holds(storage) else Fp8(scheme, dtype)
        codecs: dict[Scheme, type[Codec]] = {NVFP4: Nvfp4, NVFP4_W4A4: Nvfp4W4a4, MXFP4: Microscaled, INT8: Int8}
        return codecs.get(scheme, Symmetric)(scheme, dtype)

    def tensors(self, weight: Weight, codec: Codec) -> tuple[Tensor, ...]:
        (outputs, inputs), scheme = weight.shape, codec.scheme
        packed, scale = f"{weight.name}.weight_packed", f"{weight.name}.weight_scale"
        if scheme in (FP8, FP8_BLOCK, INT8):
            tiles = (-(-outputs // _TILE), inputs // _TILE) if scheme == FP8_BLOCK else (outputs, 1)
            codes = Tensor(f"{weight.name}.weight", "I8" if scheme == INT8 else "F8_E4M3", weight.shape)
            return codes, Tensor(scale, codec.dtype, tiles)
        groups = (outputs, inputs // scheme.group_size)
        if not scheme.mode:
            words = Tensor(packed, "I32", (outputs, inputs * scheme.bits // 32))
            return words, Tensor(scale, codec.dtype, groups), Tensor(f"{weight.name}.weight_shape", "I64", (2,))
        pairs = Tensor(packed, "U8", (outputs, inputs // 2))
        if scheme == MXFP4:
            return pairs, Tensor(scale, "U8", groups)
        scaled = ("weight", "input") if codec.needs_input_peak else ("weight",)
        global_scales = (Tensor(f"{weight.name}.{what}_global_scale", "F32", (1,)) for what in scaled)
        return pairs, Tensor(scale, "F8_E4M3", groups), *global_scales

    def assembler(self) -> Assembler:
        return _assemble

    def read_rows(self, read: RowReader, placed: PlacedWeight, rows: Sequence[int]) -> Packed:
        assert placed.codec
        codes, scales, *per_module = placed.tensors
        tile, words = placed.codec.block_rows, read(codes, rows).view(np.uint32)
        if tile > 1:
            return Packed(words, read(scales, range(scales.rows))[np.asarray(rows) // tile])
        global_scales = [read(each, range(1)).repeat(len(rows), 0) for each in per_module if placed.codec.needs_peak]
        return Packed(words, read(scales, rows), None, *global_scales)

    def config(self, inventory: Inventory, weights: Sequence[Weight], schemes: Schemes) -> dict[str, Any]:
        config, binding = super().config(inventory, weights, schemes), inventory.binding
        obstacles = {
            runtime.name: self.obstacles(runtime, binding, weights, schemes) for runtime in self.runtimes_for(binding)
        }
        if all(obstacles.values()):
            reasons = " ".join(f"{runtime} cannot, because {why[0]}." for runtime, why in obstacles.items())
            raise NoRuntimeError(f"No runtime would load this plan. {reasons} Change the preset, --set or the recipe.")
        return with_dtype(config, "BF16") if _needs_bfloat16(weights, schemes) else config

    def matrix_shape(self, codes: Tensor, scheme: Scheme) -> tuple[int, int]:
        return codes.rows, codes.nbytes // codes.rows * 8 // scheme.bits


def _needs_bfloat16(weights: Sequence[Weight], schemes: Schemes) -> bool:
    return any(schemes.get(weight.id) in (NVFP4, NVFP4_W4A4, MXFP4) and weight.dtype != "BF16" for weight in weights)


def _assemble(placed: PlacedWeight, start: int, packed: Packed) -> list[Write]:
    assert placed.codec
    codes, scales, *per_module = placed.tensors
    tile = placed.codec.block_rows
    writes = [(codes, start, packed.words), (scales, start // tile, np.ascontiguousarray(packed.scales[::tile]))]
    if per_module and not start:  # The module's shape or global scale is written with its first rows.
        values = np.array(placed.weight.shape, np.int64) if packed.global_scales is None else packed.global_scales[0]
        writes.append((per_module[0], 0, values))
        if packed.input_scales is not None:
            writes.append((per_module[1], 0, packed.input_scales[0]))
    return writes


@hookimpl
def hubquant_formats() -> list[Format]:
    return [CompressedTensors()]
