"""The format of mlx-lm and mlx-vlm, and the recipes that name MLX's modules.

A packed module has its codes in uint32 words in `weight`, beside `scales` and, on the affine grid, `biases`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.safetensors_container import Safetensors
from hubquant.formats import arranging
from hubquant.formats.format import Assembler, Format, RowReader, Write
from hubquant.formats.recipes.dialect import Dialect, EntryReader, PlanOrigin, defaults_in, object_at
from hubquant.formats.recipes.recipe import Content, Recipe, commonest
from hubquant.formats.runtimes import Runtime
from hubquant.hooks import hookimpl
from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding, MlxBinding
from hubquant.model.configs import cleaned_config
from hubquant.model.entries import Module, Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.tensors import SourceQuantization, Tensor
from hubquant.model.weights import DRAFTER, Weight, group_fused_modules
from hubquant.quants.codec import Codec
from hubquant.quants.integers import Affine
from hubquant.quants.scheme import FLOAT, LOSSLESS, MXFP4, MXFP8, Scheme, Schemes
from hubquant.quants.small_floats import Microscaled
from hubquant.records.files import GENERATION_CONFIG
from hubquant_cards import FormatWording
from hubquant_kernels import Packed

_MLX_LM = Runtime("mlx-lm", package="mlx_lm", check="mlx-lm")
_MLX_VLM = Runtime("mlx-vlm", package="mlx_vlm", check="mlx-vlm")
_AFFINE = "affine"  # MLX's name for its integer grid.


class OptiqDialect(Dialect):
    """OptiQ's recipe, which lists every module under `per_layer`."""

    name = "optiq"
    format = "mlx"
    key = '"per_layer" (OptiQ)'
    lists_every_module = True

    def recognises(self, content: Content) -> bool:
        return "per_layer" in content

    def read(self, content: Content, entries: EntryReader) -> Recipe:
        rules = entries.exact_rules(object_at(content, "per_layer"), {"group_size": 64})
        return Recipe(self, self.format, rules, _embedding_scheme(rule.scheme for rule in rules))

    def write(self, inventory: Inventory, schemes: Schemes, about: PlanOrigin) -> dict[str, Any]:
        mlx_name = partial(MlxBinding(inventory.architecture, self.format, {}).name, inventory.checkpoint)
        modules = self.exported_modules(inventory)
        counted = [weight for weight in reversed(modules) if weight.module and weight.module.counted]
        per_layer = {
            mlx_name(weight.id): _recipe_entry(schemes.get(weight.id)) for weight in counted if weight.columns % 32 == 0
        }
        packed = [(schemes[weight.id], weight.size) for weight in counted if weight.id in schemes]
        # OptiQ's readers give an embedding the most bits, so an embedding is listed only if its scheme differs.
        implied = _embedding_scheme(scheme for scheme, _ in packed)
        for weight in modules:
            if weight.module and not weight.module.counted and schemes.get(weight.id) != implied:
                per_layer[mlx_name(weight.id)] = _recipe_entry(schemes.get(weight.id))
        if about.recipe and about.recipe.content.get("per_layer") == per_layer:
            return dict(about.recipe.content)  # The given recipe's order and description still hold.

        achieved = sum(scheme.bits * size for scheme, size in packed) / max(1, sum(size for _, size in packed))
        count_by_bits = Counter(scheme.bits for scheme, _ in packed)
        low_count = count_by_bits[min(count_by_bits)] if len(count_by_bits) > 1 else 0
        return {
            "method": "static_mixed_precision",
            "base_model": about.source,
            "reference": "structural_rules" if about.is_by_rule else "given_widths",
            "target_bpw": about.bpw if about.is_by_rule and about.bpw else achieved,
            "achieved_bpw": achieved,
            "n_high_bits": len(packed) - low_count,
            "n_low_bits": low_count,
            "threshold": 0.0,
            "per_layer": per_layer,
        }


class ModulesDialect(Dialect):
    """A recipe that lists packed modules under `modules`, as drafters' recipes do."""

    name = "modules"
    format = "mlx"
    key = '"modules"'
    is_loose = is_strict = True

    def recognises(self, content: Content) -> bool:
        return "modules" in content

    def read(self, content: Content, entries: EntryReader) -> Recipe:
        return Recipe(self, self.format, entries.exact_rules(object_at(content, "modules"), defaults_in(content, 64)))

    def exported_modules(self, inventory: Inventory) -> list[Weight]:
        """Return the drafter's modules if the model has a drafter, and otherwise the text model's."""
        drafter = [weight for weight in inventory.weights if weight.module and weight.part is Part.MTP]
        return drafter or super().exported_modules(inventory)

    def write(self, inventory: Inventory, schemes: Schemes, about: PlanOrigin) -> dict[str, Any]:
        packed = [weight for weight in self.exported_modules(inventory) if weight.id in schemes]
        routed = [weight for weight in packed if weight.role is Role.ROUTED_EXPERT]
        others = [weight for weight in packed if weight.role is not Role.ROUTED_EXPERT]
        base = commonest(schemes[weight.id] for weight in others or packed)
        return {
            "group_size": base.group_size,
            "bits": base.bits,
            "expert_bits": commonest(schemes[weight.id] for weight in routed or packed).bits,
            "modules": {weight.id: _recipe_entry(schemes[weight.id]) for weight in packed},
        }


class MlxConfigDialect(Dialect):
    """The `quantization` entry of an MLX model's config, read as a recipe."""

    name = format = "mlx"
    key = '"quantization" (MLX)'
    is_loose = True
    is_exported = False

    def recognises(self, content: Content) -> bool:
        return "bits" in content and "group_size" in content

    def read(self, content: Content, entries: EntryReader) -> Recipe:
        base = entries.scheme("the top level", content, {})
        # An entry without a mode is affine, whatever the top level says.
        listed = {
            name: content if entry is True else entry
            for name, entry in content.items()
            if isinstance(entry, dict | bool)
        }
        return Recipe(self, self.format, entries.exact_rules(listed, defaults_in(content, 64)), base)

    def base(self, recipe: Recipe, ruled: int, modules: int) -> Scheme | None:
        """Return the scheme of unlisted modules. A config that lists most modules leaves the others float."""
        return None if 2 * ruled > modules else recipe.base


def _embedding_scheme(schemes: Iterable[Scheme | None]) -> Scheme | None:
    """Return the scheme that OptiQ gives the unlisted embedding: the one with the most bits."""
    return max(filter(None, schemes), key=lambda scheme: (scheme.bits, scheme.group_size), default=None)


def _recipe_entry(scheme: Scheme | None) -> dict[str, Any]:
    return dict(scheme.packing) if scheme else {"bits": FLOAT}


class Mlx(Format):
    """The MLX format."""

    name = "mlx"
    container = Safetensors("mlx")
    supported_bits = (2, 3, 4, 5, 6, 8)
    group_size = 64
    runtimes = (_MLX_LM, _MLX_VLM)
    wording = FormatWording("for MLX", stored_beside_codes="scales, biases", library="mlx")
    presets = {"mxfp4": MXFP4, "mxfp8": MXFP8, LOSSLESS: None}
    dialects = (OptiqDialect(), ModulesDialect(), MlxConfigDialect())

    def runtimes_for(self, binding: Binding, folder: str = "") -> list[Runtime]:
        """Return the runtimes of an artifact. Only mlx-vlm runs the drafter, which is the artifact in a subfolder."""
        return [runtime for runtime in super().runtimes_for(binding) if not folder or runtime is _MLX_VLM]

    def lossless_scheme(self, weight: Weight) -> Scheme | None:
        """Keep FP4 and FP8 codes as MXFP4 and MXFP8, which are both smaller and better than affine codes."""
        kept = (scheme for scheme in (MXFP4, MXFP8) if weight.storage and self.place(weight, scheme).repacked)
        return next(kept, None) or super().lossless_scheme(weight)

    def obstacles(self, runtime: Runtime, binding: Binding, weights: Sequence[Weight], schemes: Schemes) -> list[str]:
        obstacles = super().obstacles(runtime, binding, weights, schemes)
        has_head_copy = len({weight.id for weight in weights}) < len(weights)
        if runtime is _MLX_VLM and isinstance(binding, MlxBinding) and binding.head_copy and not has_head_copy:
            obstacles.append("it runs this family only with its vision tower and a tied head")
        for name, members in _joined(binding, weights).items():
            if len({schemes.get(member.id) for member in members}) > 1:
                return [*obstacles, f"it fuses {name}, whose parts must share one scheme"]
        return obstacles

    def fused_groups(self, inventory: Inventory, packable: Sequence[Weight]) -> dict[Module, list[Weight]]:
        group_of = {weight.id: group for group in _joined(inventory.binding, packable).values() for weight in group}
        groups = (group_of.get(weight.id, [weight]) for weight in packable)
        return {
            replace(group[0].module, size=sum(weight.size for weight in group)): group
            for group in groups
            if group[0].module
        }

    def folder(self, part: Part) -> str:
        # The drafter stays out of the main shards, because older loaders shift the norms again if they see `mtp.` keys.
        return DRAFTER if part is Part.MTP else ""

    def codec(self, scheme: Scheme, dtype: str, storage: SourceQuantization | None = None) -> Codec:
        return Microscaled(scheme, dtype) if scheme.mode else Affine(scheme, dtype)

    def tensors(self, weight: Weight, codec: Codec) -> tuple[Tensor, ...]:
        scheme = codec.scheme
        groups = (*weight.shape[:-1], weight.columns // scheme.group_size)
        words = Tensor(f"{weight.name}.weight", "U32", (*weight.shape[:-1], weight.columns * scheme.bits // 32))
        if scheme.mode:
            return words, Tensor(f"{weight.name}.scales", "U8", groups)
        return words, *(Tensor(f"{weight.name}.{kind}", weight.dtype, groups) for kind in ("scales", "biases"))

    def assembler(self) -> Assembler:
        return _assemble

    def read_rows(self, read: RowReader, placed: PlacedWeight, rows: Sequence[int]) -> Packed:
        return Packed(*(read(tensor, rows) for tensor in placed.tensors))

    def float_writes(self, placed: PlacedWeight, start: int, rows: np.ndarray) -> list[Write]:
        return arranging.row_writes(placed, start, rows)

    def read_floats(self, read: RowReader, placed: PlacedWeight, rows: Sequence[int]) -> np.ndarray:
        return arranging.read_stored(read, placed, rows)

    def config(self, inventory: Inventory, weights: Sequence[Weight], schemes: Schemes) -> dict[str, Any]:
        checkpoint, part = inventory.checkpoint, weights[0].part
        config = cleaned_config(inventory.binding.config(checkpoint, part), weights)
        # Where generation_config.json exists, every loader takes the stop tokens from it.
        if part is not Part.MTP and GENERATION_CONFIG not in checkpoint.files:
            config = _with_stop_tokens(config)
        # Every module gets an entry: only the newest mlx-lm infers a missing one from its shapes.
        if scheme_by_name := {weight.name: schemes[weight.id] for weight in weights if weight.id in schemes}:
            entries = {name: _config_entry(scheme) for name, scheme in scheme_by_name.items()}
            joined = _joined(inventory.binding, weights).items()  # MLX looks these up after it has joined their parts.
            entries |= {name: entries[members[0].name] for name, members in joined if members[0].name in entries}
            config["quantization"] = config["quantization_config"] = (
                _config_entry(commonest(scheme_by_name.values())) | entries
            )
        return config

    def declared(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Mapping[str, Scheme | None]:
        def if_tensors_fit(name: str, scheme: Scheme) -> Scheme | None:
            words, scales = tensors.get(f"{name}.weight"), tensors.get(f"{name}.scales")
            fits = words and scales and words.columns * 32 == scales.columns * scheme.group_size * scheme.bits
            return replace(scheme, mode=scheme.mode.replace(_AFFINE, "")) if fits else None

        packed = dict.fromkeys(name.removesuffix(".scales") for name in tensors if name.endswith(".scales"))
        entries = {name: entry for name, entry in config.get("quantization", {}).items() if isinstance(entry, dict)}
        # A module that MLX joins from others has no tensors. Its entry must be that of a packed module beside it.
        beside = {(name.rpartition(".")[0], str(entries.get(name))) for name in packed}
        return packed | {
            name: if_tensors_fit(name, Scheme(**entry))
            for name, entry in entries.items()
            if f"{name}.weight" in tensors or (name.rpartition(".")[0], str(entry)) not in beside
        }


def _joined(binding: Binding, weights: Sequence[Weight]) -> dict[str, list[Weight]]:
    """Return the modules that MLX joins as it loads them, by the name of the joined module."""
    if not (fused := binding.architecture.mlx_fused):
        return {}
    groups = group_fused_modules((weight for weight in weights if weight.role is not Role.ROUTED_EXPERT), fused)
    return {name: members for name, members in groups.items() if len(members) > 1}


def _assemble(placed: PlacedWeight, start: int, packed: Packed) -> list[Write]:
    arrays = (array for array in (packed.words, packed.scales, packed.biases) if array is not None)
    return [(tensor, start, array) for tensor, array in zip(placed.tensors, arrays, strict=True)]


def _config_entry(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size, "mode": scheme.mode or _AFFINE}


def _with_stop_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    """Copy `eos_token_id` from `text_config` to the top of the config, which is where mlx-lm looks."""
    nested = (config.get("text_config") or {}).get("eos_token_id")
    if nested is None or config.get("eos_token_id") is not None:
        return dict(config)
    return {**config, "eos_token_id": nested}


@hookimpl
def hubquant_formats() -> list[Format]:
    return [Mlx()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    has_runtime = any(runtime.name in architecture.runtimes for runtime in Mlx.runtimes)
    return [MlxBinding(architecture, Mlx.name, architecture.runtimes)] if has_runtime else []
