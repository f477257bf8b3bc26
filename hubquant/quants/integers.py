"""The codecs of integer codes with a float scale for each group.

`Affine` is the grid of MLX's `quantize`. `Symmetric` is the grid of the GPTQ, AutoRound and compressed-tensors formats.
"""

import ml_dtypes
import numpy as np

from hubquant.model.dtypes import DTYPES
from hubquant.model.tensors import SourceQuantization
from hubquant.quants.codec import GridArrays, GridCodec, group_peak, group_range, largest_finite
from hubquant.quants.decoding import apply_scales, unpack_signed, unpack_unsigned
from hubquant_kernels import (
    Backend,
    NotFiniteError,
    Packed,
    all_finite,
    magnitude_range,
    pack_codes,
    search_affine,
    search_symmetric,
)

# For each dtype of output scales, the dtypes of source scales that it holds exactly.
# float16 holds every bfloat16 from 2^-17 up to float16's largest number.
_EXACT_SOURCE_DTYPES = {"BF16": ("BF16",), "F16": ("F16", "BF16"), "F32": ("F32", "F16", "BF16")}


class IntegerGrid(GridCodec):
    """A grid of evenly spaced values. Both subclasses can keep the codes of a source that has symmetric integers."""

    def holds(self, quantization: SourceQuantization) -> bool:
        has_grid = quantization.bits == self.scheme.bits and quantization.tile[1] % self.scheme.group_size == 0
        return has_grid and quantization.integer_scales in _EXACT_SOURCE_DTYPES[self.dtype]

    def repack(self, codes: np.ndarray, scales: np.ndarray, quantization: SourceQuantization) -> Packed:
        with np.errstate(over="ignore"):
            scales = scales.repeat(quantization.tile[1] // self.scheme.group_size, axis=1).astype(DTYPES[self.dtype])
            biases = None if self.is_symmetric else scales * scales.dtype.type(-self.zero)
        packed = Packed(codes.view(np.uint32), scales, biases)
        if not all_finite(scales) or self.overflows(packed):
            raise NotFiniteError
        return packed


class Affine(IntegerGrid):
    """MLX's grid: a value is code x scale + bias."""

    smallest_step = 1e-7  # The kernels never choose a smaller scale.

    def encode(self, rows: np.ndarray, backend: Backend) -> Packed:
        return backend.affine(rows, self.scheme.bits, self.scheme.group_size, DTYPES[self.dtype])

    def search(self, rows: np.ndarray, importance: np.ndarray) -> Packed:
        return search_affine(rows, importance, self.scheme.bits, self.scheme.group_size, DTYPES[self.dtype])

    def decode(self, packed: Packed) -> np.ndarray:
        codes, scales, biases = self.to_grid(packed)
        return apply_scales(codes, scales, self.scheme.group_size, biases=biases)

    def error_bound(self, rows: np.ndarray, packed: Packed) -> np.ndarray:
        # Shifting the grid to include zero can leave one end a whole step short. The second term is for bf16 scales.
        low, high = group_range(rows, self.scheme.group_size)
        return np.asarray(1.05 * (high - low) / self.top + np.maximum(-low, high) / 64)

    def overflows(self, packed: Packed) -> bool:
        # A loader multiplies in the dtype of the scales, so neither code x scale nor the sum may overflow that dtype.
        assert packed.biases is not None
        limit = largest_finite(packed.scales.dtype)
        span = _peak(packed.scales) * self.top
        if span + _peak(packed.biases) <= limit:
            return False
        ends = packed.scales.astype(np.float64) * self.top + packed.biases.astype(np.float64)
        return bool(max(span, np.abs(ends).max()) > limit)

    def to_grid(self, packed: Packed) -> GridArrays:
        assert packed.biases is not None
        codes = unpack_unsigned(packed.words, self.scheme.bits)
        return codes, packed.scales.astype(np.float32), packed.biases.astype(np.float32)

    def from_grid(self, codes: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> Packed:
        dtype = DTYPES[self.dtype]
        return Packed(pack_codes(codes, self.scheme.bits), scales.astype(dtype), biases.astype(dtype))


class Symmetric(IntegerGrid):
    """AutoRound's full-range grid: a value is (code - 2^(bits - 1)) x scale, and a scale may be negative."""

    smallest_step = 1e-5  # The kernels never choose a smaller scale.
    is_symmetric = True

    def encode(self, rows: np.ndarray, backend: Backend) -> Packed:
        return backend.symmetric(rows, self.scheme.bits, self.scheme.group_size, DTYPES[self.dtype])

    def search(self, rows: np.ndarray, importance: np.ndarray) -> Packed:
        return search_symmetric(rows, importance, self.scheme.bits, self.scheme.group_size, DTYPES[self.dtype])

    def decode(self, packed: Packed) -> np.ndarray:
        return apply_scales(unpack_signed(packed.words, self.scheme.bits), packed.scales, self.scheme.group_size)

    def error_bound(self, rows: np.ndarray, packed: Packed) -> np.ndarray:
        # The grid is a step short on the side opposite to the largest weight. The scale is rounded too.
        rounding = 2 * float(ml_dtypes.finfo(DTYPES[self.dtype]).eps)
        return np.asarray(group_peak(rows, self.scheme.group_size) * (1.01 / self.zero + rounding))

    def overflows(self, packed: Packed) -> bool:
        return _peak(packed.scales) * self.zero > largest_finite(packed.scales.dtype)

    def to_grid(self, packed: Packed) -> GridArrays:
        scales = packed.scales.astype(np.float32)
        return unpack_unsigned(packed.words, self.scheme.bits), scales, -self.zero * scales

    def from_grid(self, codes: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> Packed:
        return Packed(pack_codes(codes, self.scheme.bits), scales.astype(DTYPES[self.dtype]))


def _peak(values: np.ndarray) -> float:
    return magnitude_range(values)[1]
