"""Wraps the C kernels in native/ for numpy arrays. The kernels release the GIL and start no threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite

import numpy as np

from . import _native
from .interface import (
    E8M0,
    FLOAT16,
    FLOAT32,
    FLOATS,
    Backend,
    GridKind,
    NotFiniteError,
    Packed,
    check_arguments,
    check_float,
)

INSTRUCTION_SETS = _native.instruction_sets()
"""The instruction sets that this processor has, fastest first. Every set gives the same results, bit for bit."""
FASTEST = INSTRUCTION_SETS[0]

NO_BUFFER = np.empty(0, FLOAT32)  # Stands in for a buffer that a call does not use.

_DTYPES = (*FLOATS, E8M0)  # In the order of native/kernels.h.
_MAX_LANES = 16  # As in native/kernels.h.


@dataclass(frozen=True)
class CpuBackend(Backend):
    """The `Backend` that runs the C kernels."""

    instruction_set: str = FASTEST

    def quantize(
        self,
        weights: np.ndarray,
        grid: GridKind,
        bits: int,
        group_size: int,
        scale_dtype: np.dtype,
        importance: np.ndarray | None = None,
    ) -> Packed:
        """Round to nearest. With an `importance`, search each group's range instead, as `search_affine` describes."""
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
    """Quantize to the affine grid, searching each group's scale and bias for the least sum of importance * error^2.

    `importance` is float32 [columns] and not negative. If a group's importance is all 0, its columns count equally.
    No group gets a larger weighted error than `Backend.affine` would give. Zero need not be on the grid.
    """
    check_float(scale_dtype)
    backend = CpuBackend(instruction_set)
    return backend.quantize(weights, GridKind.AFFINE, bits, group_size, np.dtype(scale_dtype), importance)


def search_symmetric(
    weights: np.ndarray,
    importance: np.ndarray,
    bits: int,
    group_size: int,
    scale_dtype: np.dtype = FLOAT16,
    *,
    instruction_set: str = FASTEST,
) -> Packed:
    """Quantize to the symmetric grid, searching each group's scale as `search_affine` does.

    A scale may have either sign, and its magnitude is at least 1e-5.
    """
    check_float(scale_dtype)
    backend = CpuBackend(instruction_set)
    return backend.quantize(weights, GridKind.SYMMETRIC, bits, group_size, np.dtype(scale_dtype), importance)


def sweep_group(
    bits: int,
    weights: np.ndarray,
    lazy_update: np.ndarray,
    feedback: np.ndarray,
    scales: np.ndarray,
    biases: np.ndarray,
    levels: Sequence[int] = (),
    *,
    instruction_set: str = FASTEST,
) -> tuple[np.ndarray, np.ndarray]:
    """Run GPTQ's inner loop over one block of columns, and return the uint8 codes and the errors W - Q.

    This is the loop over j in Algorithm 1 of Frantar et al., 2022 (arXiv:2210.17323). The paper updates W in place by
    the Cholesky factor of H⁻¹. Here W stays as it is. With H = R Rᵀ and R upper triangular, the same update is

        Q[:, j] = quant(W[:, j] + sum over k < j of (W - Q)[:, k] * R[k, j] / R[j, j])

    `weights` is the block's part of W, transposed: [columns, rows], with a multiple of 16 columns and at most 128.
    `feedback[j, k]` is R[k, j] / R[j, j] within the block. `lazy_update` is the part of the sum that comes from earlier
    blocks (the paper's lazy batch update), in the shape of `weights`. `scales` and `biases` are [rows] if the block is
    one group, and otherwise [groups, rows]. `levels` may list the only codes to use, in rising order.
    """
    feedback, scales, biases, weights, lazy_update = (
        np.ascontiguousarray(array, FLOAT32) for array in (feedback, scales, biases, weights, lazy_update)
    )
    codes, errors = np.empty(weights.shape, np.uint8), np.empty(weights.shape, FLOAT32)
    sizes = len(weights), len(scales) if scales.ndim == 2 else 1
    buffers = feedback, scales, biases, weights, lazy_update, errors, codes
    _native.sweep(instruction_set, bits, *sizes, *buffers, bytes(levels))
    return codes, errors


def updated_weights(
    weights: np.ndarray, lazy_update: np.ndarray, feedback: np.ndarray, *, instruction_set: str = FASTEST
) -> np.ndarray:
    """Return GPTQ's W as a block begins, as [rows, columns]. The arguments are those of `sweep_group`.

    This is the Q that `sweep_group` would give if rounding were exact, so a range should be fitted to it.
    """
    feedback, weights, lazy_update = (np.ascontiguousarray(each, FLOAT32) for each in (feedback, weights, lazy_update))
    updated = np.empty(weights.shape[::-1], FLOAT32)
    _native.update(instruction_set, len(weights), feedback, weights, lazy_update, updated)
    return updated


def decode(
    codes: np.ndarray, bits: int, scales: np.ndarray, tile_columns: int, *, instruction_set: str = FASTEST
) -> np.ndarray:
    """Multiply FP8 (e4m3fn) or FP4 (e2m1, low nibble first) codes by their scales, giving float32 [rows, columns].

    `codes` is uint8 [rows, columns * bits / 8], and `scales` is float32 [rows, ceil(columns / tile_columns)].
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
    """Divide each weight by its tile's scale, and round it to the nearest FP8 or FP4 code. No scale may be 0.

    Ties go to the even code, and large values are clamped. The layouts are those of `decode`.
    """
    check_float(weights.dtype)
    rows, columns = weights.shape
    codes = np.empty((rows, columns * bits // 8), np.uint8)
    buffers = as_bytes(weights), as_bytes(scales.astype(FLOAT32, copy=False)), codes
    if not _native.encode(instruction_set, bits, _DTYPES.index(weights.dtype), columns, tile_columns, *buffers):
        raise NotFiniteError("the weights hold NaN or infinity")
    return codes


def largest_magnitudes(weights: np.ndarray, tile_columns: int, *, instruction_set: str = FASTEST) -> np.ndarray:
    """Return the largest magnitude in each tile of each row, as float32 [rows, ceil(columns / tile_columns)]."""
    check_float(weights.dtype)
    rows, columns = weights.shape
    largest = np.empty((rows, -(-columns // tile_columns)), weights.dtype)
    dtype = _DTYPES.index(weights.dtype)
    if not _native.largest(instruction_set, dtype, columns, tile_columns, as_bytes(weights), as_bytes(largest)):
        raise NotFiniteError("the weights hold NaN or infinity")
    return largest.astype(FLOAT32, copy=False)


def magnitude_range(array: np.ndarray, *, instruction_set: str = FASTEST) -> tuple[float, float]:
    """Return the smallest and the largest magnitude in an array of bfloat16, float16 or float32."""
    check_float(array.dtype)
    smallest, largest = _native.magnitude_range(instruction_set, _DTYPES.index(array.dtype), as_bytes(array))
    if not isfinite(largest):
        raise NotFiniteError("the array holds NaN or infinity")
    return smallest, largest


def all_finite(array: np.ndarray, *, instruction_set: str = FASTEST) -> bool:
    """Return whether an array of bfloat16, float16 or float32 is free of NaN and infinity."""
    check_float(array.dtype)
    return _native.all_finite(instruction_set, _DTYPES.index(array.dtype), as_bytes(array))


def require_finite(weights: np.ndarray) -> None:
    """Raise `NotFiniteError` if the weights hold NaN or infinity."""
    if not all_finite(weights):
        raise NotFiniteError("the weights hold NaN or infinity")


def overflow_error(scale_dtype: np.dtype) -> NotFiniteError:
    """Return the error for a scale or bias that does not fit its dtype."""
    return NotFiniteError(f"the weights are too large for scales in {scale_dtype}")


def check_importance(importance: np.ndarray, columns: int) -> None:
    """Raise unless `importance` has one finite float32 for each column, and none is negative."""
    if importance.dtype != FLOAT32 or importance.shape != (columns,):
        raise ValueError(
            f"expected a float32 importance for each of {columns} columns, not {importance.dtype} {importance.shape}"
        )
    if not all_finite(importance):
        raise NotFiniteError("the importance holds NaN or infinity")
    if (importance < 0).any():
        raise ValueError(f"the importance must not be negative, but holds {importance.min()}")


def importance_table(importance: np.ndarray, group_size: int) -> np.ndarray:
    """Divide each importance by the largest in its group, and lay the result out as native/kernels.h describes."""
    groups = importance.reshape(-1, group_size)
    peaks = groups.max(axis=1, keepdims=True)
    relative = np.divide(groups, peaks, out=np.ones_like(groups), where=peaks > 0)
    relative[relative < 2.0**-60] = 0  # Smaller values would lead to subnormal products, which are slow.
    return as_bytes(relative[np.arange(len(groups) + _MAX_LANES) % len(groups)].T)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """View an array as flat bytes, because the buffer protocol has no bfloat16. A contiguous array is not copied."""
    return array.ravel().view(np.uint8)
