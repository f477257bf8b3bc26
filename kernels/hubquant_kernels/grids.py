"""The rules of native/grids.h, in the array operations that torch and mlx share.

Each grid takes weights [groups, group_size] and computes in float32. It returns their packed bytes, a column of scales
and, if it has them, a column of biases.
"""

from typing import Any, Protocol

from .interface import GridKind

Array = Any
"""A torch.Tensor or an mlx.core.array."""

# bits: (mantissa bits, exponent bias, largest number) of E2M1 and E4M3
_ELEMENT_FORMATS = {4: (1, 1, 6.0), 8: (3, 7, 448.0)}


class Library(Protocol):
    """An array module, and the operations that torch and mlx spell differently."""

    @property
    def xp(self) -> Any: ...

    def cast(self, array: Array, dtype: Any) -> Array: ...

    def extremes(self, groups: Array) -> tuple[Array, Array]:
        """Columns of the least and the greatest value in each group."""


def affine(library: Library, weights: Array, bits: int) -> tuple[Array, ...]:
    xp, top = library.xp, (1 << bits) - 1
    groups = library.cast(weights, xp.float32)
    low, high = library.extremes(groups)
    from_low = abs(low) > abs(high)
    anchor = xp.where(from_low, low, high)
    step = xp.clip(_divide(xp, high - low, top), 1e-7, None)
    steps_to_zero = xp.round(abs(anchor) / step)
    step = xp.where(steps_to_zero > 0, abs(anchor) / steps_to_zero, step)
    scales = xp.where(from_low, step, -step)
    biases = xp.where(steps_to_zero > 0, anchor, 0.0)
    # A huge constant group has a scale of 0, and 0 / 0 has no code.
    codes = xp.clip(xp.round((groups - biases) / xp.where(step > 0, scales, 1.0)), 0, top)
    return _pack(library, codes, bits), scales, biases


def symmetric(library: Library, weights: Array, bits: int, scale_dtype: str) -> tuple[Array, ...]:
    xp, zero = library.xp, 1 << (bits - 1)
    groups = library.cast(weights, xp.float32)
    low, high = library.extremes(groups)
    peak = xp.where(abs(low) > abs(high), low, high)
    step = xp.clip(abs(peak) / zero, 1e-5, None)
    scales = library.cast(library.cast(xp.where(peak > 0, -step, step), getattr(xp, scale_dtype)), xp.float32)
    codes = xp.clip(xp.round(groups / scales), -zero, zero - 1) + zero
    return _pack(library, codes, bits), scales


def microscaled(library: Library, weights: Array, bits: int) -> tuple[Array, ...]:
    xp = library.xp
    mantissa_bits, bias, largest = _ELEMENT_FORMATS[bits]
    groups = library.cast(weights, xp.float32)
    low, high = library.extremes(groups)
    needed = _divide(xp, xp.maximum(abs(low), abs(high)), largest)
    needed = library.cast(library.cast(needed, weights.dtype), xp.float32)
    scales = xp.where(needed > 2.0**-127, (needed.view(xp.int32) + 0x7FFFFF) >> 23, 0)
    values = xp.clip(groups * xp.where(needed > 0, ((254 - scales) << 23).view(xp.float32), 1.0), -largest, largest)

    # Subnormal elements are spaced like those of the lowest exponent. Codes count steps, so a carry needs no care.
    lowest = 128 - bias
    exponents = xp.clip(abs(values).view(xp.int32) >> 23, lowest, None)
    steps = xp.round(abs(values) * ((254 + mantissa_bits - exponents) << 23).view(xp.float32))
    codes = ((exponents - lowest) << mantissa_bits) + library.cast(steps, xp.int32)
    # MLX keeps the sign of -0 in FP8 but not in FP4.
    negative = values < 0 if bits == 4 else values.view(xp.int32) < 0
    return _pack(library, xp.where(negative, codes + (1 << (bits - 1)), codes), bits), scales


def _divide(xp: Any, array: Array, divisor: float) -> Array:
    """On a GPU, torch divides by a Python number by multiplying with its reciprocal, which rounds differently."""
    return array / (xp.ones_like(array) * divisor)


def _pack(library: Library, codes: Array, bits: int) -> Array:
    """Eight codes fill `bits` whole bytes. Each byte is the sum of the codes that reach into it, shifted into place."""
    eights = library.cast(codes, library.xp.uint8).reshape(-1, 8)

    def byte(index: int) -> Array:
        shifts = ((i, i * bits - index * 8) for i in range(8))
        return sum(eights[:, i] << by if by >= 0 else eights[:, i] >> -by for i, by in shifts if -bits < by < 8)

    return eights if bits == 8 else library.xp.stack([byte(index) for index in range(bits)], 1)


def run_grid(library: Library, weights: Array, grid: GridKind, bits: int, scale_dtype: str) -> tuple[Array, ...]:
    if grid is GridKind.SYMMETRIC:  # Its codes are chosen against the scale as it is stored.
        return symmetric(library, weights, bits, scale_dtype)
    return affine(library, weights, bits) if grid is GridKind.AFFINE else microscaled(library, weights, bits)
