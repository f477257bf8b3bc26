"""Reads packed weights back as float32 [rows, cols]. Shares no code with the backends, so that it can check them."""

import ml_dtypes
import numpy as np

from .codes import unpack_codes
from .interface import MICROSCALED_GROUP_SIZE, Packed

_BYTES = np.arange(256, dtype=np.uint8)
_ELEMENTS = {
    4: _BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    8: _BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32),
}
_POWERS_OF_TWO = _BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


def unpack_affine(packed: Packed, bits: int, group_size: int) -> np.ndarray:
    if packed.biases is None:
        raise ValueError("affine weights need biases")
    values = _grouped_codes(packed, bits, group_size).astype(np.float32)
    values *= packed.scales.astype(np.float32)[..., None]
    values += packed.biases.astype(np.float32)[..., None]
    return _rows(values)


def unpack_microscaled(packed: Packed, bits: int) -> np.ndarray:
    # Not take(), which would first copy all the codes to 64-bit integers.
    values = _ELEMENTS[bits][_grouped_codes(packed, bits, MICROSCALED_GROUP_SIZE)]
    values *= _POWERS_OF_TWO.take(packed.scales)[..., None]
    return _rows(values)


def unpack_symmetric(packed: Packed, bits: int, group_size: int) -> np.ndarray:
    codes = _grouped_codes(packed, bits, group_size)
    codes -= 1 << (bits - 1)  # wraps around to the signed code
    values = codes.view(np.int8).astype(np.float32)
    values *= packed.scales.astype(np.float32)[..., None]
    return _rows(values)


def _grouped_codes(packed: Packed, bits: int, group_size: int) -> np.ndarray:
    """uint8 [rows, groups, group_size]"""
    rows, groups = packed.scales.shape
    if packed.words.shape != (rows, groups * group_size * bits // 32):
        raise ValueError(f"{packed.words.shape} words are not {rows, groups} groups of {group_size} at {bits} bits")
    return unpack_codes(packed.words.view(np.uint32), bits).reshape(rows, groups, group_size)


def _rows(groups: np.ndarray) -> np.ndarray:
    rows, count, size = groups.shape
    return groups.reshape(rows, count * size)
