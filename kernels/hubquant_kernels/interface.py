"""The interface of a backend: its methods, its packed result, and the checks of its arguments."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum

import ml_dtypes
import numpy as np

BFLOAT16, FLOAT16, FLOAT32 = FLOATS = (np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32))
GROUP_SIZES = (32, 64, 128)
E8M0 = np.dtype(np.uint8)  # The dtype of microscaled scales, each of which is an exponent.
MICROSCALED_GROUP_SIZE = 32


class GridKind(IntEnum):
    """The kinds of round-to-nearest grid, numbered as in native/kernels.h."""

    AFFINE = 0
    SYMMETRIC = 1
    MICROSCALED = 2


SUPPORTED_BITS = {
    GridKind.AFFINE: (2, 3, 4, 5, 6, 8),
    GridKind.SYMMETRIC: (2, 3, 4, 5, 6, 7, 8),
    GridKind.MICROSCALED: (4, 8),
}


class NotFiniteError(ValueError):
    """The input holds NaN or infinity, or a scale or bias would overflow its dtype."""


@dataclass(frozen=True)
class Packed:
    """A quantized matrix: its bit-packed codes, and the scale and perhaps the bias of each group."""

    words: np.ndarray
    """uint32 [rows, columns * bits / 32]. A row is one little-endian bit stream, with code i at bit i * bits."""
    scales: np.ndarray
    """[rows, columns / group_size]"""
    biases: np.ndarray | None = None
    global_scales: np.ndarray | None = None
    """[rows, 1]. In NVFP4, every scale is divided by this one number for the whole tensor."""
    input_scales: np.ndarray | None = None
    """[rows, 1]. With NVFP4 activations, the global scale of the module's inputs."""


class Backend(ABC):
    """Rounds a float matrix to the nearest codes (RTN), in groups along its rows. Threads may share a backend."""

    def affine(self, weights: np.ndarray, bits: int, group_size: int, scale_dtype: np.dtype) -> Packed:
        """Quantize to MLX's affine grid, where a weight is code * scale + bias."""
        check_float(scale_dtype)
        return self.quantize(weights, GridKind.AFFINE, bits, group_size, np.dtype(scale_dtype))

    def microscaled(self, weights: np.ndarray, bits: int) -> Packed:
        """Quantize to mxfp4 or mxfp8, where a weight is an E2M1 or E4M3 number * 2^(scale - 127).

        Each group of 32 weights has one uint8 scale.
        """
        return self.quantize(weights, GridKind.MICROSCALED, bits, MICROSCALED_GROUP_SIZE, E8M0)

    def symmetric(self, weights: np.ndarray, bits: int, group_size: int, scale_dtype: np.dtype = FLOAT16) -> Packed:
        """Quantize to AutoRound's full-range grid, where a weight is (code - 2^(bits - 1)) * scale."""
        check_float(scale_dtype)
        return self.quantize(weights, GridKind.SYMMETRIC, bits, group_size, np.dtype(scale_dtype))

    @abstractmethod
    def quantize(
        self, weights: np.ndarray, grid: GridKind, bits: int, group_size: int, scale_dtype: np.dtype
    ) -> Packed:
        """Quantize to any kind of grid. Raise `NotFiniteError` if a weight is not finite, or if a scale overflows."""


def check_float(dtype: np.dtype) -> None:
    """Raise ValueError unless the dtype is bfloat16, float16 or float32."""
    if dtype not in FLOATS:
        raise ValueError(f"expected bfloat16, float16 or float32, not {dtype}")


def check_arguments(weights: np.ndarray, grid: GridKind, bits: int, group_size: int) -> None:
    """Raise ValueError unless the grid has these bits and this group size, and the rows divide into groups."""
    check_float(weights.dtype)
    if bits not in SUPPORTED_BITS[grid]:
        raise ValueError(f"the {grid.name.lower()} grid has the bit widths {SUPPORTED_BITS[grid]}, not {bits}")
    if group_size not in GROUP_SIZES:
        raise ValueError(f"the group size must be one of {GROUP_SIZES}, not {group_size}")
    if weights.ndim != 2 or weights.shape[1] % group_size:
        raise ValueError(f"shape {weights.shape} is not a matrix whose rows divide into groups of {group_size}")
