"""The format of mlx-lm and mlx-vlm. `mlx_recipes.py` has its recipe dialects.

A packed module has its codes in uint32 words in `weight`, beside `scales` and, on the affine grid, `biases`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.safetensors_container import Safetensors
from hubquant.formats.arranging import RowReader, Write
from hubquant.formats.format import Assembler, Format
from hubquant.formats.mlx_recipes import MlxConfigDialect, ModulesDialect, OptiqDialect
from hubquant.formats.recipes.recipe import commonest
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
from hubquant.quants.scheme import LOSSLESS, MXFP4, MXFP8, Scheme, Schemes
from hubquant.quants.small_floats import Microscaled
from hubquant.records.files import GENERATION_CONFIG
from hubquant_cards import FormatWording
from hubquant_kernels import Packed

_MLX_LM = Runtime("mlx-lm", package="mlx_lm", check="mlx-lm")
_MLX_VLM = Runtime("mlx-vlm", package="mlx_vlm", check="mlx-vlm")
_AFFINE = "affine"  # MLX's name for its integer grid.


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
        kept = (
            scheme for scheme in (MXFP4, MXFP8) if weight.source_quantization and self.place(weight, scheme).repacked
        )
        return next(kept, None) or super().lossless_scheme(weight)

    def obstacles(self, runtime: Runtime, binding: Binding, weights: Sequence[Weight], schemes: Schemes) -> list[str]:
        obstacles = super().obstacles(runtime, binding, weights, schemes)
        has_head_copy = len({weight.id for weight in weights}) < len(weights)
        if runtime is _MLX_VLM and isinstance(binding, MlxBinding) and binding.head_copy and not has_head_copy:
            obstacles.append("it runs this family only with its vision tower and a tied head")
        for name, members in _fused_by_mlx(binding, weights).items():
            if len({schemes.get(member.id) for member in members}) > 1:
                return [*obstacles, f"it fuses {name}, whose parts must share one scheme"]
        return obstacles

    def fused_groups(self, inventory: Inventory, packable: Sequence[Weight]) -> dict[Module, list[Weight]]:
        fused = _fused_by_mlx(inventory.binding, packable)
        group_of = {weight.id: group for group in fused.values() for weight in group}
        groups = (group_of.get(weight.id, [weight]) for weight in packable)
        return {
            replace(group[0].module, size=sum(weight.size for weight in group)): group
            for group in groups
            if group[0].module
        }

    def folder(self, part: Part) -> str:
        # The drafter stays out of the main shards, because older loaders shift the norms again if they see `mtp.` keys.
        return DRAFTER if part is Part.MTP else ""

    def codec(self, scheme: Scheme, dtype: str, quantization: SourceQuantization | None = None) -> Codec:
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

    def config(self, inventory: Inventory, weights: Sequence[Weight], schemes: Schemes) -> dict[str, Any]:
        checkpoint, part = inventory.checkpoint, weights[0].part
        config = cleaned_config(inventory.binding.config(checkpoint, part), weights)
        # Where generation_config.json exists, every loader takes the stop tokens from it.
        if part is not Part.MTP and GENERATION_CONFIG not in checkpoint.files:
            config = _with_stop_tokens(config)
        # Every module gets an entry: only the newest mlx-lm infers a missing one from its shapes.
        if scheme_by_name := {weight.name: schemes[weight.id] for weight in weights if weight.id in schemes}:
            entries = {name: _config_entry(scheme) for name, scheme in scheme_by_name.items()}
            # MLX looks a fused module up under its own name, after joining its parts.
            joined = _fused_by_mlx(inventory.binding, weights).items()
            entries |= {name: entries[members[0].name] for name, members in joined if members[0].name in entries}
            base = _config_entry(commonest(scheme_by_name.values()))
            config["quantization"] = config["quantization_config"] = base | entries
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


def _fused_by_mlx(binding: Binding, weights: Sequence[Weight]) -> dict[str, list[Weight]]:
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
