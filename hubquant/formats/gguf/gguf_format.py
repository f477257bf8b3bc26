"""The GGUF format: which type each module gets, and how its blocks are written and read back.

The steps to add a type are in the docstring of `quants/block_types.py`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from hubquant.checkpoints.container import Container, PlacedWeight
from hubquant.checkpoints.gguf_container import GgufFiles
from hubquant.checkpoints.source import Source
from hubquant.errors import CannotRunError
from hubquant.formats import arranging
from hubquant.formats.arranging import RowReader, Write
from hubquant.formats.format import Additions, Assembler, Companion, Format, OutputNaming, SchemeChange
from hubquant.formats.gguf.mixes import MIXES, mixed_types
from hubquant.formats.runtimes import Runtime
from hubquant.model.binding import Binding, GgufBinding
from hubquant.model.dtypes import BLOCKS
from hubquant.model.entries import Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.tensors import SourceQuantization, Tensor
from hubquant.model.weights import Weight
from hubquant.quants.block_types import BLOCK_TYPES
from hubquant.quants.codebook_types import CODEBOOK_TYPES
from hubquant.quants.codec import Codec
from hubquant.quants.scheme import MXFP4, RequestedSchemes, Scheme, Schemes
from hubquant_cards import FormatWording
from hubquant_kernels import Packed

_LLAMA_CPP = Runtime("llama.cpp", program="llama-debug", check="llama.cpp", float_roles=(Role.ROUTER, Role.GATE))
_NEEDS_RECENT_BUILD = (
    "This family needs a recent llama.cpp. A build of 23 November 2026 runs it, and b9222, which hubquant's tests "
    "install, does not."
)
_MXFP4 = replace(MXFP4, mode="MXFP4")
_SCHEMES_BY_TYPE = {name: type.scheme for name, type in BLOCK_TYPES.items()} | {_MXFP4.mode: _MXFP4}
_SCHEMES_BY_TYPE |= {name: type.scheme for name, type in CODEBOOK_TYPES.items()}
_FLOAT_PRESETS = {"BF16": "BF16", "F16": "F16"}
_SMALL_BLOCK = 32
_NO_TOWER = "The vision tower is left out, so this model reads only text."
# For each number of bits: its type, and the fallback type for rows whose length is not a multiple of 256.
_TYPES_BY_BITS = {
    2: ("Q2_K", "IQ4_NL"),
    3: ("Q3_K", "IQ4_NL"),
    4: ("Q4_K", "IQ4_NL"),
    5: ("Q5_K", "Q5_0"),
    6: ("Q6_K", "Q8_0"),
    8: ("Q8_0", "Q8_0"),
}
# The type that llama.cpp uses instead if a row's length is not a multiple of 256.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
_FALLBACKS |= dict.fromkeys(CODEBOOK_TYPES, "IQ4_NL")
# The types among which --measure chooses, by the largest block size that divides a row.
_MEASURED_TYPES = {
    256: (*CODEBOOK_TYPES, "Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0"),
    32: ("IQ4_NL", "Q5_0", "Q5_1", "Q8_0"),
}
# llama.cpp's `general.file_type` for a file that follows none of `MIXES`, by the file's commonest type.
_FILE_TYPES = {mix.base: mix.file_type for mix in reversed(MIXES.values())} | {
    **{label: MIXES[label].file_type for label in ("IQ3_S", "IQ2_XS")},
    "F32": 0,
    "F16": 1,
    "BF16": 32,
    "MXFP4": 38,
}


class Gguf(Format):
    """The GGUF format."""

    name = "gguf"
    container = GgufFiles()
    supported_bits = tuple(_TYPES_BY_BITS)
    group_size = _SMALL_BLOCK
    group_sizes = ()
    runtimes = (_LLAMA_CPP,)
    wording = FormatWording("to GGUF", stored_beside_codes="scales", library="gguf")
    presets = {label: _SCHEMES_BY_TYPE[mix.base] for label, mix in MIXES.items()} | dict.fromkeys(_FLOAT_PRESETS)
    preset_dtypes = _FLOAT_PRESETS
    types = _SCHEMES_BY_TYPE
    small_types = {type.bpw: type.scheme for type in CODEBOOK_TYPES.values() if type.bpw < min(_TYPES_BY_BITS)}
    default_preset = "Q4_K_M"
    # Shards are large, because Ollama cannot pull split files. The Hub serves files above this size only through Xet.
    shard_size = 50 * 10**9
    shared_name = "{model}-GGUF"
    ships_imatrix = True

    def runtimes_for(self, binding: Binding, folder: str = "") -> list[Runtime]:
        is_too_old = cast(GgufBinding, binding).needs_recent_build
        return [replace(runtime, is_too_old=is_too_old) for runtime in super().runtimes_for(binding, folder)]

    def must_stay_float(self, binding: Binding, weight: Weight) -> str | None:
        order = arranging.column_order(weight)
        if any(column % _SMALL_BLOCK != place % _SMALL_BLOCK for place, column in enumerate(order)):
            return f"llama.cpp reorders their heads, which {_SMALL_BLOCK} does not divide"
        return super().must_stay_float(binding, weight)

    def mix(self, preset: str, inventory: Inventory, packable: Sequence[Weight]) -> RequestedSchemes | None:
        if preset not in MIXES:
            return {weight.id: None for weight in packable} if preset else None
        types = mixed_types(preset, packable, inventory.binding.config(inventory.checkpoint, Part.TEXT))
        return {weight_id: _SCHEMES_BY_TYPE[name] for weight_id, name in types.items()}

    def nearest(self, weight: Weight, asked: Scheme) -> tuple[Scheme | None, SchemeChange | None]:
        if weight.columns % _SMALL_BLOCK:
            return None, SchemeChange(f"No type's blocks divide {weight.columns} columns, so these modules stay float")
        name = asked.mode.upper()
        if name == _MXFP4.mode and arranging.column_order(weight):
            return _SCHEMES_BY_TYPE["IQ4_NL"], SchemeChange(
                "llama.cpp reorders the columns of these modules, so they get IQ4_NL for MXFP4"
            )
        if name in _SCHEMES_BY_TYPE:
            wanted, fallback = name, _FALLBACKS.get(name, name)
        else:
            wanted, fallback = _TYPES_BY_BITS[min(bits for bits in self.supported_bits if bits >= asked.bits)]
        if weight.columns % BLOCKS[wanted].weights == 0:
            return _SCHEMES_BY_TYPE[wanted], None
        bits, fallback_bits = BLOCKS[wanted].bits_per_weight, BLOCKS[fallback].bits_per_weight
        need = f"{wanted} ({bits:g} bits) needs rows that 256 divides"
        reason = f"{need}, so these modules get {fallback} ({fallback_bits:g} bits)"
        return _SCHEMES_BY_TYPE[fallback], SchemeChange(reason, about_groups=True, added_bits=fallback_bits - bits)

    def candidates(self, weight: Weight) -> list[Scheme]:
        names = next(names for block_size, names in _MEASURED_TYPES.items() if weight.columns % block_size == 0)
        return [_SCHEMES_BY_TYPE[name] for name in names]

    def lossless_scheme(self, weight: Weight) -> Scheme | None:
        if not weight.source_quantization or arranging.column_order(weight):
            return None
        schemes = _MXFP4, _SCHEMES_BY_TYPE["Q4_0"]
        return next((scheme for scheme in schemes if self.place(weight, scheme).repacked), None)

    def notes(self, inventory: Inventory, schemes: Schemes) -> list[str]:
        notes = super().notes(inventory, schemes)
        if cast(GgufBinding, inventory.binding).needs_recent_build:
            notes.append(_NEEDS_RECENT_BUILD)
        if inventory.checkpoint.config.get("vision_config") and Part.VISION not in inventory.companions:
            is_known = Part.VISION in inventory.binding.companion_parts
            notes.append(_NO_TOWER if is_known else f"{_NO_TOWER} hubquant knows no projector of llama.cpp for it.")
        return notes

    def additions(self, inventory: Inventory, source: Source) -> Additions:
        from hubquant.formats.gguf.reranking import scoring_head

        return scoring_head(inventory, source)

    def container_for(self, inventory: Inventory, naming: OutputNaming) -> Container:
        # Imported here, so that registering the format does not load the tokenizer code.
        from hubquant.formats.gguf.model_file import model_container

        return model_container(inventory, naming, _FILE_TYPES)

    def companion(self, inventory: Inventory, part: Part, naming: OutputNaming) -> Companion:
        from hubquant.formats.gguf.drafter_file import lay_out_drafter
        from hubquant.formats.gguf.mmproj import lay_out_projector

        if part is Part.MTP:
            return lay_out_drafter(inventory, self, _FILE_TYPES)
        try:
            return lay_out_projector(inventory, _FILE_TYPES)
        except CannotRunError as error:
            raise CannotRunError(f"{_NO_TOWER} {error}") from None

    def place(self, weight: Weight, scheme: Scheme | None) -> PlacedWeight:
        if not scheme:
            return PlacedWeight(weight, None, arranging.stored_tensors(weight, weight.dtype))
        codec = _make_codec(scheme, weight.dtype, arranging.column_order(weight), weight.layer)
        return PlacedWeight(weight, codec, self.tensors(weight, codec))

    def codec(self, scheme: Scheme, dtype: str, quantization: SourceQuantization | None = None) -> Codec:
        return _make_codec(scheme, dtype)

    def tensors(self, weight: Weight, codec: Codec) -> tuple[Tensor, ...]:
        return arranging.stored_tensors(weight, codec.scheme.mode)

    def assembler(self) -> Assembler:
        return _assemble

    def read_rows(self, read: RowReader, placed: PlacedWeight, rows: Sequence[int]) -> Packed:
        blocks = arranging.read_stored(read, placed, rows)
        return Packed(blocks.view(np.uint8), np.empty((len(blocks), 0)))


def _make_codec(scheme: Scheme, dtype: str, column_order: tuple[int, ...] = (), layer: int | None = None) -> Codec:
    # Imported here, so that registering the format does not load the codecs.
    from hubquant.quants.block_codecs import Blocks, Mxfp4Blocks
    from hubquant.quants.codebook_codec import CodebookBlocks

    if scheme.mode in CODEBOOK_TYPES:
        return CodebookBlocks(scheme, "F16", columns=column_order, layer=layer)
    return Mxfp4Blocks(scheme, dtype) if scheme == _MXFP4 else Blocks(scheme, "F16", columns=column_order)


def _assemble(placed: PlacedWeight, start: int, packed: Packed) -> list[Write]:
    return arranging.row_writes(placed, start, packed.words)
