"""Round-to-nearest in the array operations that torch and mlx share, by the rules of native/grids.h."""

from abc import abstractmethod
from typing import Any, Protocol

import numpy as np

from .cpu import all_finite, overflow_error, require_finite
from .interface import FLOATS, Backend, GridKind, Packed, check_arguments

Array = Any
"""A torch.Tensor or an mlx.core.array."""

# For E2M1 (4 bits) and E4M3 (8 bits): the mantissa bits, the exponent bias and the largest number.
_ELEMENT_FORMATS = {4: (1, 1, 6.0), 8: (3, 7, 448.0)}


class ArrayBackend(Backend):
    """The part of a `Backend` that torch and mlx share: checking the arguments and shaping the results."""

    @abstractmethod
    def compute(self, groups: np.ndarray, grid: GridKind, bits: int, scale_dtype: np.dtype) -> list[np.ndarray]:
        """Move `groups` to the device, quantize them as `round_and_pack` does, and return numpy arrays."""

    def quantize(
        self, weights: np.ndarray, grid: GridKind, bits: int, group_size: int, scale_dtype: np.dtype
    ) -> Packed:
        check_arguments(weights, grid, bits, group_size)
        require_finite(weights)
        rows, columns = weights.shape
        stream, *parameters = self.compute(weights.reshape(-1, group_size), grid, bits, scale_dtype)
        with np.errstate(over="ignore"):
            parameters = [array.astype(scale_dtype).reshape(rows, columns // group_size) for array in parameters]
        if scale_dtype in FLOATS and not all(map(all_finite, parameters)):
            raise overflow_error(scale_dtype)
        return Packed(stream.ravel().view(np.uint32).reshape(rows, columns * bits // 32), *parameters)


class ArrayLibrary(Protocol):
    """An array module `xp`, and the operations that torch and mlx spell differently."""

    @property
    def xp(self) -> Any: ...

    def cast(self, array: Array, dtype: Any) -> Array: ...

    def extremes(self, groups: Array) -> tuple[Array, Array]:
        """Return the minimum and the maximum of each group, as two columns."""


def _affine(library: ArrayLibrary, weights: Array, bits: int) -> tuple[Array, ...]:
    """Apply MLX's rule: the end of the range that is farther from zero is the bias, and zero lies on the grid."""
    xp, max_code = library.xp, (1 << bits) - 1
    groups = library.cast(weights, xp.float32)
    low, high = library.extremes(groups)
    from_low = abs(low) > abs(high)
    anchor = xp.where(from_low, low, high)
    step = xp.clip(_divide(xp, high - low, max_code), 1e-7, None)
    steps_to_zero = xp.round(abs(anchor) / step)
    step = xp.where(steps_to_zero > 0, abs(anchor) / steps_to_zero, step)
    scales = xp.where(from_low, step, -step)
    biases = xp.where(steps_to_zero > 0, anchor, 0.0)
    # A huge constant group has a scale of 0, and 0 / 0 has no code.
    codes = xp.clip(xp.round((groups - biases) / xp.where(step > 0, scales, 1.0)), 0, max_code)
    return codes, scales, biases


def _symmetric(library: ArrayLibrary, weights: Array, bits: int, scale_dtype: str) -> tuple[Array, ...]:
    """Apply AutoRound's rule: the weight of the largest magnitude takes the most negative code."""
    xp, zero = library.xp, 1 << (bits - 1)
    groups = library.cast(weights, xp.float32)
    low, high = library.extremes(groups)
    peak = xp.where(abs(low) > abs(high), low, high)
    step = xp.clip(abs(peak) / zero, 1e-5, None)
    scales = library.cast(library.cast(xp.where(peak > 0, -step, step), getattr(xp, scale_dtype)), xp.float32)
    codes = xp.clip(xp.round(groups / scales), -zero, zero - 1) + zero
    return codes, scales


def _microscaled(library: ArrayLibrary, weights: Array, bits: int) -> tuple[Array, ...]:
    """Apply the MX rule: the scale is the smallest power of two that clips nothing."""
    xp = library.xp
    mantissa_bits, bias, largest = _ELEMENT_FORMATS[bits]
    groups = library.cast(weights, xp.float32)
    low, high = library.extremes(groups)
    needed = _divide(xp, xp.maximum(abs(low), abs(high)), largest)
    needed = library.cast(library.cast(needed, weights.dtype), xp.float32)
    scales = xp.where(needed > 2.0**-127, (needed.view(xp.int32) + 0x7FFFFF) >> 23, 0)
    values = xp.clip(groups * xp.where(needed > 0, ((254 - scales) << 23).view(xp.float32), 1.0), -largest, largest)

    # Subnormal elements have the spacing of the lowest exponent. A code counts steps, so a mantissa that rounds up
    # carries into the exponent by itself.
    lowest = 128 - bias
    exponents = xp.clip(abs(values).view(xp.int32) >> 23, lowest, None)
    steps = xp.round(abs(values) * ((254 + mantissa_bits - exponents) << 23).view(xp.float32))
    codes = ((exponents - lowest) << mantissa_bits) + library.cast(steps, xp.int32)
    # MLX keeps the sign of -0 in FP8 but not in FP4.
    negative = values < 0 if bits == 4 else values.view(xp.int32) < 0
    return xp.where(negative, codes + (1 << (bits - 1)), codes), scales


def _divide(xp: Any, array: Array, divisor: float) -> Array:
    """Divide exactly. On a GPU, torch multiplies by a Python number's reciprocal, which rounds differently."""
    return array / (xp.ones_like(array) * divisor)


def pack_eights(library: ArrayLibrary, codes: Array, bits: int) -> Array:
    """Pack every eight codes into `bits` bytes. Each byte is the sum of the shifted codes that overlap that byte."""
    eights = library.cast(codes, library.xp.uint8).reshape(-1, 8)

    def byte(index: int) -> Array:
        shifts = ((i, i * bits - index * 8) for i in range(8))
        return sum(
            eights[:, i] << shift if shift >= 0 else eights[:, i] >> -shift for i, shift in shifts if -bits < shift < 8
        )

    return eights if bits == 8 else library.xp.stack([byte(index) for index in range(bits)], 1)


def round_and_pack(
    library: ArrayLibrary, weights: Array, grid: GridKind, bits: int, scale_dtype: str
) -> tuple[Array, ...]:
    """Quantize weights [groups, group_size], computing in float32.

    Return the packed bytes, a column of scales and, for the affine grid, a column of biases.
    """
    codes, *parameters = round_to_grid(library, weights, grid, bits, scale_dtype)
    return pack_eights(library, codes, bits), *parameters


def round_to_grid(
    library: ArrayLibrary, weights: Array, grid: GridKind, bits: int, scale_dtype: str
) -> tuple[Array, ...]:
    """Quantize weights [groups, group_size]. Return the unpacked codes, the scales and any biases."""
    if grid is GridKind.SYMMETRIC:  # Only this grid chooses its codes against the scale as it is stored.
        return _symmetric(library, weights, bits, scale_dtype)
    return _affine(library, weights, bits) if grid is GridKind.AFFINE else _microscaled(library, weights, bits)
