"""compressed-tensors, the format of vLLM and SGLang: its tensors, and what its runtimes load.

`compressed_tensors_config.py` has its config. A family has this format only if its plugin gives a binding for it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hubquant.checkpoints.container import PlacedWeight
from hubquant.errors import NoRuntimeError
from hubquant.formats.arranging import RowReader, Write
from hubquant.formats.compressed_tensors_config import CompressedTensorsDialect
from hubquant.formats.format import Assembler, Format
from hubquant.formats.recipes.dialect import NOT_LINEAR
from hubquant.formats.runtimes import Runtime
from hubquant.formats.served import VLLM, ServedFormat
from hubquant.hooks import hookimpl
from hubquant.model.binding import Binding
from hubquant.model.configs import with_dtype
from hubquant.model.entries import Part
from hubquant.model.inventory import Inventory
from hubquant.model.tensors import SourceQuantization, Tensor
from hubquant.model.weights import Weight, group_fused_modules
from hubquant.quants.codec import Codec
from hubquant.quants.int8 import Int8
from hubquant.quants.integers import Symmetric
from hubquant.quants.scheme import FP8, FP8_BLOCK, INT8, MXFP4, NVFP4, NVFP4_W4A4, Scheme, Schemes
from hubquant.quants.small_floats import Fp8, Microscaled, Nvfp4, Nvfp4W4a4
from hubquant_cards import FormatWording
from hubquant_kernels import Packed

_TRANSFORMERS = Runtime(
    "transformers", package="compressed_tensors", check="compressed-tensors", float_roles=NOT_LINEAR
)
_VLLM = replace(VLLM, nvidia_bits=(2, 3, 5, 6, 7))
_TILE = FP8_BLOCK.group_size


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

    def codec(self, scheme: Scheme, dtype: str, quantization: SourceQuantization | None = None) -> Codec:
        # The loaders cast scales to the model's dtype, so codes are chosen against scales in that dtype.
        if scheme in (FP8, FP8_BLOCK):
            exact = Fp8(scheme, "F32")  # float32 holds the scales of an FP8 source exactly.
            return exact if quantization and exact.holds(quantization) else Fp8(scheme, dtype)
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
