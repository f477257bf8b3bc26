"""The compiled kernels in native/. They release the GIL and start no threads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import _native
from .interface import (
    FLOAT16,
    FLOAT32,
    FLOATS,
    MICROSCALED_GROUP_SIZE,
    GridKind,
    NotFiniteError,
    Packed,
    check_arguments,
    check_float,
)

INSTRUCTION_SETS = _native.instruction_sets()
"""Those that this processor has. All give the same bytes."""
FASTEST = INSTRUCTION_SETS[0]

_E8M0 = np.dtype(np.uint8)
_DTYPES = (*FLOATS, _E8M0)  # numbered as in native/kernels.h
_MAX_LANES = 16  # as in native/kernels.h


@dataclass(frozen=True)
class CpuBackend:
    instruction_set: str = FASTEST

    def affine(self, weights: np.ndarray, bits: int, group_size: int, scale_dtype: np.dtype) -> Packed:
        check_float(scale_dtype)
        return self._quantize(weights, GridKind.AFFINE, bits, group_size, np.dtype(scale_dtype))

    def microscaled(self, weights: np.ndarray, bits: int) -> Packed:
        return self._quantize(weights, GridKind.MICROSCALED, bits, MICROSCALED_GROUP_SIZE, _E8M0)

    def symmetric(self, weights: np.ndarray, bits: int, group_size: int, scale_dtype: np.dtype = FLOAT16) -> Packed:
        check_float(scale_dtype)
        return self._quantize(weights, GridKind.SYMMETRIC, bits, group_size, np.dtype(scale_dtype))

    def _quantize(
        self,
        weights: np.ndarray,
        grid: GridKind,
        bits: int,
        group_size: int,
        scale_dtype: np.dtype,
        importance: np.ndarray | None = None,
    ) -> Packed:
        check_arguments(weights, grid, bits, group_size)
        rows, columns = weights.shape
        words = np.empty((rows, columns * bits // 32), np.uint32)
        scales = np.empty((rows, columns // group_size), scale_dtype)
        biases = np.empty(scales.shape if grid is GridKind.AFFINE else 0, scale_dtype)
        dtypes = _DTYPES.index(weights.dtype), _DTYPES.index(scale_dtype)
        buffers = [as_bytes(weights), words, as_bytes(scales), as_bytes(biases)]
        if importance is not None:
            check_importance(importance, columns)
            if weights.size:
                buffers.append(importance_table(importance, group_size))
        if not _native.quantize(self.instruction_set, grid, bits, group_size, *dtypes, *buffers):
            require_finite(weights)
            raise overflow_error(scale_dtype)
        return Packed(words, scales, biases if grid is GridKind.AFFINE else None)


def search_affine(
    weights: np.ndarray,
    importance: np.ndarray,
    bits: int,
    group_size: int,
    scale_dtype: np.dtype,
    *,
    instruction_set: str = FASTEST,
) -> Packed:
    """The affine grid, with each group's scale and bias searched for the least sum of importance * error^2.

    `importance` is float32 [cols] and not negative. Where it is 0 for a whole group, the columns count equally.
    By that sum, no group comes out worse than from `Backend.affine`. Zero need not be on the grid.
    """
    check_float(scale_dtype)
    backend = CpuBackend(instruction_set)
    return backend._quantize(weights, GridKind.AFFINE, bits, group_size, np.dtype(scale_dtype), importance)


def search_symmetric(
    weights: np.ndarray,
    importance: np.ndarray,
    bits: int,
    group_size: int,
    scale_dtype: np.dtype = FLOAT16,
    *,
    instruction_set: str = FASTEST,
) -> Packed:
    """As `search_affine`, for the grid of `Backend.symmetric`. Scales have either sign, and a size of 1e-5 or more."""
    check_float(scale_dtype)
    backend = CpuBackend(instruction_set)
    return backend._quantize(weights, GridKind.SYMMETRIC, bits, group_size, np.dtype(scale_dtype), importance)


def sweep_group(
    bits: int,
    weights: np.ndarray,
    carried: np.ndarray,
    feedback: np.ndarray,
    scales: np.ndarray,
    biases: np.ndarray,
    levels: Sequence[int] = (),
    *,
    instruction_set: str = FASTEST,
) -> tuple[np.ndarray, np.ndarray]:
    """GPTQ within one group: the uint8 codes, and the errors, which are the weights less what the codes stand for.

    All are float32. `weights` and `carried` are [group size, rows], and `scales` and `biases` are [rows].
    Column k is rounded from weights[k] + carried[k] + feedback[k, :k] @ errors[:k]. With `levels`, which rise, only
    those codes are used.
    """
    feedback, scales, biases, carried = (np.ascontiguousarray(a, FLOAT32) for a in (feedback, scales, biases, carried))
    codes, errors = np.empty(weights.shape, np.uint8), np.array(weights, FLOAT32, order="C")
    _native.sweep(instruction_set, bits, feedback, scales, biases, carried, errors, codes, bytes(levels))
    return codes, errors


def decode(
    codes: np.ndarray, bits: int, scales: np.ndarray, tile_columns: int, *, instruction_set: str = FASTEST
) -> np.ndarray:
    """FP8 (e4m3fn) or FP4 (e2m1, low nibble first) codes times their scales, as float32 [rows, cols].

    `codes` is uint8 [rows, cols * bits / 8], and `scales` is float32 [rows, ceil(cols / tile_columns)].
    """
    if bits not in (4, 8) or codes.dtype != np.uint8 or codes.ndim != 2:
        raise ValueError(f"expected 4- or 8-bit codes in a uint8 matrix, not {bits} bits, {codes.dtype} {codes.shape}")
    rows, columns = len(codes), codes.shape[1] * 8 // bits
    if tile_columns < 1 or scales.dtype != FLOAT32 or scales.shape != (rows, -(-columns // tile_columns)):
        raise ValueError(
            f"expected a float32 scale for each {tile_columns} columns of {(rows, columns)}, "
            f"not {scales.dtype} {scales.shape}"
        )
    values = np.empty((rows, columns), FLOAT32)
    if not _native.decode(instruction_set, bits, columns, tile_columns, as_bytes(codes), as_bytes(scales), values):
        raise NotFiniteError(f"the FP{bits} weights decode to NaN or infinity")
    return values


def encode(
    weights: np.ndarray, bits: int, scales: np.ndarray, tile_columns: int, *, instruction_set: str = FASTEST
) -> np.ndarray:
    """The inverse of `decode`: each weight over its tile's scale, rounded to even and clamped. No scale is 0."""
    check_float(weights.dtype)
    rows, columns = weights.shape
    codes = np.empty((rows, columns * bits // 8), np.uint8)
    buffers = as_bytes(weights), as_bytes(scales.astype(FLOAT32, copy=False)), codes
    if not _native.encode(instruction_set, bits, _DTYPES.index(weights.dtype), columns, tile_columns, *buffers):
        raise NotFiniteError("the weights hold NaN or infinity")
    return codes


def largest_magnitudes(weights: np.ndarray, tile_columns: int, *, instruction_set: str = FASTEST) -> np.ndarray:
    """That of each tile of each row, as float32 [rows, ceil(cols / tile_columns)]."""
    check_float(weights.dtype)
    rows, columns = weights.shape
    largest = np.empty((rows, -(-columns // tile_columns)), weights.dtype)
    dtype = _DTYPES.index(weights.dtype)
    if not _native.largest(instruction_set, dtype, columns, tile_columns, as_bytes(weights), as_bytes(largest)):
        raise NotFiniteError("the weights hold NaN or infinity")
    return largest.astype(FLOAT32, copy=False)


def all_finite(array: np.ndarray, *, instruction_set: str = FASTEST) -> bool:
    """Whether an array of bfloat16, float16 or float32 is free of NaN and infinity."""
    check_float(array.dtype)
    return _native.all_finite(instruction_set, _DTYPES.index(array.dtype), as_bytes(array))


def require_finite(weights: np.ndarray) -> None:
    if not all_finite(weights):
        raise NotFiniteError("the weights hold NaN or infinity")


def overflow_error(scale_dtype: np.dtype) -> NotFiniteError:
    return NotFiniteError(f"the weights are too large for scales in {scale_dtype}")


def check_importance(importance: np.ndarray, columns: int) -> None:
    if importance.dtype != FLOAT32 or importance.shape != (columns,):
        raise ValueError(
            f"expected a float32 importance for each of {columns} columns, not {importance.dtype} {importance.shape}"
        )
    if not all_finite(importance):
        raise NotFiniteError("the importance holds NaN or infinity")
    if (importance < 0).any():
        raise ValueError(f"the importance must not be negative, but holds {importance.min()}")


def importance_table(importance: np.ndarray, group_size: int) -> np.ndarray:
    """Relative to the largest in each group, and laid out as native/kernels.h describes."""
    groups = importance.reshape(-1, group_size)
    peaks = groups.max(axis=1, keepdims=True)
    relative = np.divide(groups, peaks, out=np.ones_like(groups), where=peaks > 0)
    relative[relative < 2.0**-60] = 0  # these would lead to subnormal products, which are slow
    return as_bytes(relative[np.arange(len(groups) + _MAX_LANES) % len(groups)].T)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The buffer protocol has no bfloat16. A contiguous array is not copied."""
    return array.ravel().view(np.uint8)
