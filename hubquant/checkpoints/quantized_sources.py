"""Reads sources that are already quantized: pairs each tensor of codes with its scales, and reads its rows.

FP8 and FP4 tensors are recognised by their names, dtypes and shapes alone. Symmetric integers in the compressed-tensors
format, such as Kimi K2.5's experts, also need the config. The arithmetic of decoding is in `quants/decoding.py`.
GPTQ, AWQ and MLX checkpoints are refused as sources. Only `compare` and recipes read them, in `pipeline/foreign/`.
"""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from hubquant.checkpoints.config_sections import quantization_section, text_section
from hubquant.checkpoints.file_store import FileStore, read_rows
from hubquant.errors import InputError, UnsupportedError, not_finite
from hubquant.model.dtypes import FLOATS, MX_GROUP
from hubquant.model.tensors import Scaled, SourceTensor, Tensor
from hubquant.quants.decoding import apply_scales, decode_finite_floats, decode_scales, unpack_signed
from hubquant_kernels import NotFiniteError, all_finite

_BLOCKS_SUFFIX = "_blocks"  # The suffix of gpt-oss's MXFP4 codes.
_SHARD_OF_TABLE = re.compile(r"(.*)\.shard_\d+\.weight")  # The shards of a large table may share one scale.
_EXPONENT_DTYPES = ("F8_E8M0", "U8")
_USUAL_TILES = ((128, 128), (32, 32), (1, MX_GROUP), (1, 128))

_INTEGER_BITS = (4, 8)  # compressed-tensors has packed other numbers of bits in more than one way.
_PACKED_SUFFIX = ".weight_packed"
# Zero points, and groups that follow the order of the activations, change what the codes stand for.
_UNSUPPORTED_SUFFIXES = (".weight_zero_point", ".weight_g_idx")
_WHOLE_ROW = 0  # The group size that stands for one scale per row.


# Finding FP8 and FP4 tensors.


def pair_scales(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any], absent: Iterable[str] = ()
) -> tuple[dict[str, SourceTensor], dict[str, InputError]]:
    """Join each tensor of FP8 or FP4 codes with its scales.

    Return all tensors, and an error for each pair that cannot be joined. Codes without scales are left for the planner
    to refuse. `absent` names the tensors whose shards are missing. The scales of those tensors are left out.
    """
    tiles = (*_declared_tile(config), *_USUAL_TILES)
    paired: dict[str, SourceTensor] = dict(tensors)
    errors: dict[str, InputError] = {}
    for name, codes in tensors.items():
        has_block_axis = name.endswith(_BLOCKS_SUFFIX)  # The last axis then holds the bytes that share a scale.
        is_codes = codes.dtype in ("F8_E4M3", "I8", "U8") and len(codes.shape) >= (3 if has_block_axis else 2)
        if is_codes and (scale_name := _find_scale_name(name, tensors)):
            if has_block_axis:
                codes = replace(codes, shape=(*codes.shape[:-2], prod(codes.shape[-2:])))
            try:
                paired[name] = _pair_floats(codes, tensors[scale_name], tiles)
            except InputError as error:
                errors[name] = error
            paired.pop(scale_name, None)
    for name in absent:
        if scale_name := _find_scale_name(name, paired):
            del paired[scale_name]
    return paired, errors


def _find_scale_name(codes_name: str, names: Container[str]) -> str | None:
    spellings = [f"{codes_name.removesuffix('.weight')}.scale", f"{codes_name}_scale_inv", f"{codes_name}_scale"]
    spellings.append(f"{codes_name.removesuffix('.weight')}.qscale_weight")  # In Mistral's own layout.
    if table := _SHARD_OF_TABLE.fullmatch(codes_name):
        spellings.append(f"{table[1]}.weight_scale")
    if codes_name.endswith(_BLOCKS_SUFFIX):
        spellings = [f"{codes_name.removesuffix(_BLOCKS_SUFFIX)}_scales"]
    return next((name for name in spellings if name in names), None)


def _declared_tile(config: Mapping[str, Any]) -> list[tuple[int, int]]:
    """Return the tile that the config declares, in a list that is empty if it declares none."""
    match quantization_section(config).get("weight_block_size"):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return [(rows, columns)]
    return []


def _pair_floats(codes: Tensor, scale: Tensor, tiles: tuple[tuple[int, int], ...]) -> Scaled:
    """Join FP8 or FP4 codes with their scales, whose shape gives the tile. Earlier `tiles` are preferred."""
    bits = 8 if codes.dtype == "F8_E4M3" else 4
    # MXFP4 codes have E8M0 scales. Bytes with any other scales are int8 or NVFP4, which cannot be read.
    if scale.dtype not in (*_EXPONENT_DTYPES, *(FLOATS if bits == 8 else ())):
        raise UnsupportedError(
            f"{codes.name} in {codes.file} is already quantized in a storage that hubquant does not know "
            f"({codes.dtype} with {scale.dtype} scales). Use the model's bf16, FP8 or MXFP4 release."
        )
    *stack, rows, columns = codes.shape
    columns = columns * 8 // bits
    if bits == 4:
        tiles = ((1, MX_GROUP),)
    tile_by_scale_shape = {(*stack, -(-rows // tile[0]), -(-columns // tile[1])): tile for tile in reversed(tiles)}
    if bits == 8:
        per_row = dict.fromkeys([(*stack, rows), (*stack, rows, 1)], (1, columns))
        per_matrix = dict.fromkeys([(), (1,), (*stack,), (*stack, 1), (*stack, 1, 1)], (rows, columns))
        if len(tiles) > len(_USUAL_TILES):  # If the config declares tiles, scales of shape 1 x 1 were cut short.
            del per_matrix[*stack, 1, 1]
        tile_by_scale_shape = per_matrix | per_row | tile_by_scale_shape
    if scale.shape not in tile_by_scale_shape or not rows * columns:
        raise InputError(
            f"{scale.name} in {scale.file} has the shape {list(scale.shape)}, which fits no tile, row or whole of "
            f"{codes.name} {[*stack, rows, columns]}. Download the model again."
        )
    return Scaled(codes, scale, bits, tile_by_scale_shape[scale.shape])


# Finding integer tensors.


def join_integers(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any]
) -> tuple[dict[str, Scaled], dict[str, Tensor]]:
    """Join the tensors of each module of packed integers into one `<module>.weight`.

    Return the joined tensors and the remaining tensors. A module that hubquant cannot read is not joined.
    """
    grids = integer_grids(config)
    if not grids or any(name.endswith(_UNSUPPORTED_SUFFIXES) for name in tensors):
        return {}, dict(tensors)
    joined, others = {}, dict(tensors)
    for module in (name.removesuffix(_PACKED_SUFFIX) for name in tensors if name.endswith(_PACKED_SUFFIX)):
        words, scale = tensors[module + _PACKED_SUFFIX], tensors.get(f"{module}.weight_scale")
        if scale and f"{module}.weight" not in tensors and (scaled := _pair_integers(module, words, scale, grids)):
            joined[scaled.name] = scaled
            for name in (words.name, scale.name, f"{module}.weight_shape"):
                others.pop(name, None)
    return joined, others


def integer_grids(config: Mapping[str, Any]) -> set[tuple[int, int]]:
    """Return the bits and group size of each integer scheme in the config, or nothing if any is unsupported."""
    match quantization_section(config) or quantization_section(text_section(config)):
        case {"transform_config": dict(rotations)} if rotations:
            return set()
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            grids = {grid for group in groups.values() for grid in _config_group_grids(group)}
            return grids if all(bits in _INTEGER_BITS for bits, _ in grids) else set()
    return set()


def _config_group_grids(config_group: Any) -> Iterator[tuple[int, int]]:
    match config_group:
        case {"weights": {"type": "int", "num_bits": int(bits), "strategy": "channel"}}:
            yield bits, _WHOLE_ROW
        case {"weights": {"type": "int", "num_bits": int(bits), "group_size": int(group_size)}}:
            yield bits, group_size


def _pair_integers(module: str, words: Tensor, scale: Tensor, grids: set[tuple[int, int]]) -> Scaled | None:
    """Join packed integers with their scales. Return None unless exactly one of the grids fits their shapes."""
    if words.dtype != "I32" or len(words.shape) != 2 or not words.nbytes or scale.dtype not in FLOATS:
        return None
    codes = replace(words, name=f"{module}.weight", dtype="U8", shape=(words.rows, 4 * words.columns))
    fitting = set()
    for bits, declared_size in grids:
        columns = codes.columns * 8 // bits
        group_size = columns if declared_size <= _WHOLE_ROW else declared_size
        if scale.shape == (codes.rows, columns / group_size):
            fitting.add(Scaled(codes, scale, bits, (1, group_size), is_integer=True))
    return fitting.pop() if len(fitting) == 1 else None


# Reading rows.


def decode_rows(store: FileStore, tensor: Scaled, start: int, stop: int) -> np.ndarray:
    """Read a range of rows as float32. Raise InputError for NaN or infinity."""
    codes = read_rows(store, tensor.codes, start, stop)
    scales = decode_scales(_read_scales(store, tensor, start, stop), tensor.scale.dtype)
    if not np.isfinite(scales).all():
        raise not_finite(tensor.scale.name)
    if tensor.is_integer:
        return apply_scales(unpack_signed(codes, tensor.bits), scales, tensor.tile[1])
    try:
        return decode_finite_floats(codes, tensor.bits, scales, tensor.tile[1])
    except NotFiniteError as error:
        raise not_finite(tensor.name) from error


def stored_codes(store: FileStore, tensor: Scaled, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """Read a range of rows without decoding: the codes as bytes, and a row of scales for each row of codes."""
    codes, scales = read_rows(store, tensor.codes, start, stop), _read_scales(store, tensor, start, stop)
    has_bad_scale = scales.max() == 255 if tensor.exact else not all_finite(scales)  # 255 is E8M0's NaN.
    if has_bad_scale:
        raise not_finite(tensor.scale.name)
    if tensor.dtype == "FP8" and (codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F):  # E4M3's two NaNs.
        raise not_finite(tensor.codes.name)
    return codes.view(np.uint8), scales


def scale_range(tensor: Scaled, start: int, stop: int) -> tuple[Tensor, int, int]:
    """Return the scales as a matrix, with the start and stop of the scale rows for the code rows `start:stop`."""
    tiles_per_row = -(-tensor.columns // tensor.tile[1])
    matrix = replace(tensor.scale, shape=(prod(tensor.scale.shape) // tiles_per_row, tiles_per_row))
    return matrix, _scale_row(tensor, matrix, start), _scale_row(tensor, matrix, stop - 1) + 1


def _scale_row(tensor: Scaled, scale_matrix: Tensor, row: Any) -> Any:
    """Return the row of `scale_matrix` that a row of codes uses. `row` may be an array of row numbers."""
    matrix_rows, tile_rows = tensor.shape[-2], tensor.tile[0]
    scale_rows_per_matrix = -(-matrix_rows // tile_rows)
    scale_row = row // matrix_rows * scale_rows_per_matrix + row % matrix_rows // tile_rows
    return scale_row % scale_matrix.rows  # One scale may serve a whole stack of matrices.


def _read_scales(store: FileStore, tensor: Scaled, start: int, stop: int) -> np.ndarray:
    """Read a row of stored scales for each row of codes in the range."""
    matrix, first, last = scale_range(tensor, start, stop)
    scales = read_rows(store, matrix, first, last)
    if len(scales) == stop - start:
        return scales
    return np.asarray(scales[_scale_row(tensor, matrix, np.arange(start, stop)) - first])
