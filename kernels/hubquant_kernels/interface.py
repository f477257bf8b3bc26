"""What every backend takes, returns and refuses."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import ml_dtypes
import numpy as np

BFLOAT16, FLOAT16, FLOAT32 = FLOATS = (np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32))
GROUP_SIZES = (32, 64, 128)
MICROSCALED_GROUP_SIZE = 32


class GridKind(IntEnum):
    """Numbered as in native/kernels.h."""

    AFFINE = 0
    SYMMETRIC = 1
    MICROSCALED = 2


WIDTHS = {GridKind.AFFINE: (2, 3, 4, 5, 6, 8), GridKind.SYMMETRIC: (2, 3, 4, 5, 6, 7, 8), GridKind.MICROSCALED: (4, 8)}


class NotFiniteError(ValueError):
    """The input holds NaN or infinity, or a scale or bias would overflow its dtype."""


@dataclass(frozen=True)
class Packed:
    words: np.ndarray
    """uint32 [rows, cols * bits / 32]. A row is one little-endian bit stream, with code i at bit i * bits."""
    scales: np.ndarray
    """[rows, cols / group_size]"""
    biases: np.ndarray | None = None
    global_scales: np.ndarray | None = None
    """[rows, 1], where the scales are divided by one for the whole tensor."""


class Backend(Protocol):
    """Quantizes a matrix of bfloat16, float16 or float32 in groups along its rows. Safe to share between threads."""

    def affine(self, weights: np.ndarray, bits: int, group_size: int, scale_dtype: np.dtype) -> Packed:
        """MLX's affine grid: a weight is code * scale + bias."""

    def microscaled(self, weights: np.ndarray, bits: int) -> Packed:
        """mxfp4 or mxfp8: a weight is an E2M1 or E4M3 number * 2^(scale - 127), with a uint8 scale per 32 weights."""

    def symmetric(self, weights: np.ndarray, bits: int, group_size: int, scale_dtype: np.dtype = FLOAT16) -> Packed:
        """AutoRound's full-range grid: a weight is (code - 2^(bits - 1)) * scale."""


def check_float(dtype: np.dtype) -> None:
    if dtype not in FLOATS:
        raise ValueError(f"expected bfloat16, float16 or float32, not {dtype}")


def check_arguments(weights: np.ndarray, grid: GridKind, bits: int, group_size: int) -> None:
    check_float(weights.dtype)
    if bits not in WIDTHS[grid]:
        raise ValueError(f"the {grid.name.lower()} grid has widths {WIDTHS[grid]}, not {bits}")
    if group_size not in GROUP_SIZES:
        raise ValueError(f"the group size must be one of {GROUP_SIZES}, not {group_size}")
    if weights.ndim != 2 or weights.shape[1] % group_size:
        raise ValueError(f"shape {weights.shape} is not a matrix whose rows divide into groups of {group_size}")
