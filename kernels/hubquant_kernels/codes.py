"""Codes, one to a byte, to and from the words of `Packed`."""

import numpy as np

from . import _native


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """uint8 [rows, cols] to uint32 [rows, cols * bits / 32]."""
    _check(codes, np.uint8, bits)
    rows, columns = codes.shape
    if columns * bits % 32:
        raise ValueError(f"a row of {columns} codes at {bits} bits does not fill whole words")
    words = np.empty((rows, columns * bits // 32), np.uint32)
    if not _native.pack_codes(bits, codes.ravel(), words):
        raise ValueError(f"code {codes.max()} does not fit {bits} bits")
    return words


def unpack_codes(words: np.ndarray, bits: int) -> np.ndarray:
    """uint32 [rows, cols * bits / 32] to uint8 [rows, cols]."""
    _check(words, np.uint32, bits)
    rows, count = words.shape
    if count * 32 % bits:
        raise ValueError(f"a row of {count} words does not hold whole codes at {bits} bits")
    codes = np.empty((rows, count * 32 // bits), np.uint8)
    _native.unpack_codes(bits, words.ravel(), codes)
    return codes


def _check(array: np.ndarray, dtype: type, bits: int) -> None:
    if not 1 <= bits <= 8:
        raise ValueError(f"codes have 1 to 8 bits, not {bits}")
    if array.dtype != dtype or array.ndim != 2:
        raise ValueError(f"expected a {dtype.__name__} matrix, not {array.dtype} {array.shape}")
