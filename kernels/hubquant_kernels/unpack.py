"""Reads packed weights back as float32 [rows, cols]. Shares no code with the backends, so that it can check them."""

import ml_dtypes
import numpy as np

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
    elements = _ELEMENTS[bits].take(_grouped_codes(packed, bits, MICROSCALED_GROUP_SIZE))
    return _rows(elements * _POWERS_OF_TWO.take(packed.scales)[..., None])


def unpack_symmetric(packed: Packed, bits: int, group_size: int) -> np.ndarray:
    signed = _grouped_codes(packed, bits, group_size).astype(np.float32) - (1 << (bits - 1))
    return _rows(signed * packed.scales.astype(np.float32)[..., None])


def _grouped_codes(packed: Packed, bits: int, group_size: int) -> np.ndarray:
    """uint8 [rows, groups, group_size]"""
    rows, groups = packed.scales.shape
    if packed.words.shape != (rows, groups * group_size * bits // 32):
        raise ValueError(f"{packed.words.shape} words are not {rows, groups} groups of {group_size} at {bits} bits")
    # Eight codes fill `bits` whole bytes, and so fit one 64-bit integer.
    stream = packed.words.ravel().view(np.uint8).reshape(-1, bits)
    eights = np.zeros((len(stream), 8), np.uint8)
    eights[:, :bits] = stream
    codes: np.ndarray = (eights.view("<u8") >> np.arange(0, 8 * bits, bits, dtype=np.uint64)).astype(np.uint8)
    codes &= (1 << bits) - 1
    return codes.reshape(rows, groups, group_size)


def _rows(groups: np.ndarray) -> np.ndarray:
    rows, count, size = groups.shape
    return groups.reshape(rows, count * size)
