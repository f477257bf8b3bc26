"""The codecs whose codes are small floats: FP8, MXFP4, MXFP8 and NVFP4.

- FP8 is E4M3 from Micikevicius et al., "FP8 Formats for Deep Learning" (2022).
- MXFP4 and MXFP8 follow the OCP Microscaling Formats (MX) Specification, version 1.0.
- NVFP4 is NVIDIA's type for Blackwell GPUs, with its scales as compressed-tensors stores them.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hubquant.model.dtypes import DTYPES, MX_GROUP
from hubquant.model.tensors import SourceQuantization
from hubquant.quants.codec import Codec, GridArrays, GridCodec, group_peak, largest_finite, smallest_scale
from hubquant.quants.decoding import apply_scales, decode_finite_floats, decode_scales, unpack_floats, unpack_unsigned
from hubquant_kernels import Backend, Packed, encode, largest_magnitudes, pack_codes

LARGEST_FP8 = 448.0
_LARGEST_FP8_CODE = 0x7E
LARGEST_FP4 = 6.0
_NVFP4_GROUP = 16
# FP4's numbers are multiples of a half. So methods see them as some of the integers from 0 to 24, with 12 for zero.
_FP4_IN_HALVES = np.array([0, 1, 2, 3, 4, 6, 8, 12])
_ZERO_LEVEL = 12
_CODE_TO_LEVEL = np.concatenate([_ZERO_LEVEL + _FP4_IN_HALVES, _ZERO_LEVEL - _FP4_IN_HALVES]).astype(np.uint8)
_LEVEL_TO_CODE = np.array([np.argmin(np.abs(_CODE_TO_LEVEL.astype(int) - level)) for level in range(25)], np.uint8)
# The search tries the FP8 scales that lie this many codes from the scale of round-to-nearest.
# The largest of these scales put a group's peak on FP4's 4 instead of its 6.
_SCALE_OFFSETS = (-2, -1, 1, 2, 3, 4, 5)


class Fp8(Codec):
    """FP8 codes with a float scale for each row, or for each square tile.

    A `Packed` repeats a tile's scale for each of its rows. The format stores only the first.
    """

    @property
    def block_rows(self) -> int:  # type: ignore[override]
        return max(self.scheme.group_size, 1)

    def encode(self, rows: np.ndarray, backend: Backend) -> Packed:
        tile_columns, dtype = self._tile_columns(rows.shape[1]), DTYPES[self.dtype]
        peaks = np.maximum.reduceat(largest_magnitudes(rows, tile_columns), range(0, len(rows), self.block_rows))
        tile_scales = np.maximum(peaks / LARGEST_FP8, smallest_scale(dtype)).astype(dtype)
        scales = tile_scales.repeat(self.block_rows, axis=0)[: len(rows)]
        return Packed(encode(rows, 8, scales, tile_columns).view(np.uint32), scales)

    def decode(self, packed: Packed) -> np.ndarray:
        codes = packed.words.view(np.uint8)
        return decode_finite_floats(codes, 8, packed.scales.astype(np.float32), self._tile_columns(codes.shape[1]))

    def error_bound(self, rows: np.ndarray, packed: Packed) -> np.ndarray:
        # Another row may set a tile's scale. This row's codes may then be subnormal, with a step of 2^-9 x scale.
        subnormal_error = packed.scales.astype(np.float32).max(1, keepdims=True) / 1000
        return np.asarray(group_peak(rows, self._tile_columns(rows.shape[1])) / 15 + subnormal_error)

    def overflows(self, packed: Packed) -> bool:
        return float(packed.scales.max()) * LARGEST_FP8 > largest_finite(packed.scales.dtype)

    def holds(self, quantization: SourceQuantization) -> bool:
        if quantization.bits != 8 or quantization.integer_scales:
            return False
        if self.block_rows == 1:
            return quantization.spans_rows
        return quantization.tile == (self.block_rows, self.block_rows) and quantization.is_aligned

    def repack(self, codes: np.ndarray, scales: np.ndarray, quantization: SourceQuantization) -> Packed:
        numbers = decode_scales(scales, "F8_E8M0") if quantization.is_exact else scales.astype(np.float32)
        return Packed(codes.view(np.uint32), numbers)

    def _tile_columns(self, columns: int) -> int:
        return columns if self.block_rows == 1 else self.scheme.group_size


class Microscaled(Codec):
    """MXFP4 or MXFP8: FP4 or FP8 codes, with a power of two as the scale of each 32 weights."""

    def encode(self, rows: np.ndarray, backend: Backend) -> Packed:
        return backend.microscaled(rows, self.scheme.bits)

    def decode(self, packed: Packed) -> np.ndarray:
        numbers = unpack_floats(packed.words, self.scheme.bits)
        return apply_scales(numbers, decode_scales(packed.scales, "F8_E8M0"), MX_GROUP)

    def error_bound(self, rows: np.ndarray, packed: Packed) -> np.ndarray:
        # The bound is half of the widest gap between two neighbouring values.
        return np.asarray(group_peak(rows, MX_GROUP) / {4: 3.9, 8: 15}[self.scheme.bits])

    def holds(self, quantization: SourceQuantization) -> bool:
        return quantization.bits == self.scheme.bits and quantization.is_exact and quantization.tile[1] % MX_GROUP == 0

    def repack(self, codes: np.ndarray, scales: np.ndarray, quantization: SourceQuantization) -> Packed:
        groups = codes.shape[1] * 8 // quantization.bits // MX_GROUP
        repeated = np.repeat(scales, quantization.tile[1] // MX_GROUP, axis=1)[:, :groups]
        return Packed(codes.view(np.uint32), np.ascontiguousarray(repeated))


@dataclass(frozen=True)
class Nvfp4(GridCodec):
    """NVFP4: FP4 codes, an FP8 scale for each 16 weights, and one global scale by which all scales are divided."""

    global_scale: float = 1.0

    needs_peak = True
    is_symmetric = True
    levels = tuple(sorted(set(_CODE_TO_LEVEL.tolist())))
    # FP8 has eight numbers in each power of two, so each offset changes the scale by about 2^(1/8).
    peak_places = tuple(_ZERO_LEVEL + _ZERO_LEVEL * 2 ** (-offset / 8) for offset in (0, *_SCALE_OFFSETS))

    @property
    def top(self) -> int:
        return self.levels[-1]

    @property
    def scale_storage(self) -> tuple[str, float]:
        return "F8_E4M3", 0.5 / self.global_scale

    def with_peak(self, peak: float) -> Self:
        return replace(self, global_scale=nvfp4_global_scale(peak))

    def encode(self, rows: np.ndarray, backend: Backend) -> Packed:
        return self._encode_with_scales(rows, self._rtn_scale_codes(rows))

    def search(self, rows: np.ndarray, importance: np.ndarray) -> Packed:
        importance = importance.reshape(-1, _NVFP4_GROUP)
        # In a group whose inputs are always zero, all columns count equally.
        importance = np.where(importance.any(axis=1, keepdims=True), importance, 1)

        def squared_error(scale_codes: np.ndarray) -> np.ndarray:
            decoded = self.decode(self._encode_with_scales(rows, scale_codes))
            errors = (decoded - rows).reshape(len(rows), -1, _NVFP4_GROUP)
            return np.asarray(np.einsum("rgc,rgc,gc->rg", errors, errors, importance))

        rtn = self._rtn_scale_codes(rows)
        neighbours = (np.clip(rtn.astype(np.int16) + offset, 1, _LARGEST_FP8_CODE) for offset in _SCALE_OFFSETS)
        candidates = np.stack([rtn, *neighbours]).astype(np.uint8)
        best = np.argmin([squared_error(scale_codes) for scale_codes in candidates], axis=0)
        return self._encode_with_scales(rows, np.take_along_axis(candidates, best[None], axis=0)[0])

    def decode(self, packed: Packed) -> np.ndarray:
        assert packed.global_scales is not None
        scales = _nvfp4_scales(packed.scales) / packed.global_scales
        return decode_finite_floats(packed.words, 4, scales, _NVFP4_GROUP)

    def error_bound(self, rows: np.ndarray, packed: Packed) -> np.ndarray:
        # The first term is half of the widest gap. The second is the error of a scale that is subnormal, because
        # other rows are far larger.
        assert packed.global_scales is not None
        return np.asarray(group_peak(rows, _NVFP4_GROUP) / 5 + LARGEST_FP4 / 1000 / packed.global_scales)

    def to_grid(self, packed: Packed) -> GridArrays:
        assert packed.global_scales is not None
        scales = _nvfp4_scales(packed.scales) * (np.float32(0.5) / packed.global_scales)
        return _CODE_TO_LEVEL[unpack_unsigned(packed.words, 4)], scales, -_ZERO_LEVEL * scales

    def from_grid(self, codes: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> Packed:
        return self._with_global_scale(pack_codes(_LEVEL_TO_CODE[codes], 4), self._scale_codes(2 * scales))

    def _rtn_scale_codes(self, rows: np.ndarray) -> np.ndarray:
        """Return the FP8 scales that put each group's peak on the largest FP4 number."""
        return self._scale_codes(largest_magnitudes(rows, _NVFP4_GROUP) / LARGEST_FP4)

    def _scale_codes(self, scales: np.ndarray) -> np.ndarray:
        """Round scales to FP8 codes, but never to zero, since weights are divided by them."""
        divisors = np.full((len(scales), 1), 1 / self.global_scale, np.float32)
        return encode(scales, 8, divisors, scales.shape[1]).clip(min=1)

    def _encode_with_scales(self, rows: np.ndarray, scale_codes: np.ndarray) -> Packed:
        codes = encode(rows, 4, _nvfp4_scales(scale_codes) / np.float32(self.global_scale), _NVFP4_GROUP)
        return self._with_global_scale(codes.view(np.uint32), scale_codes)

    def _with_global_scale(self, words: np.ndarray, scale_codes: np.ndarray) -> Packed:
        return Packed(words, scale_codes, global_scales=np.full((len(words), 1), self.global_scale, np.float32))


class Nvfp4W4a4(Nvfp4):
    """NVFP4 weights for NVFP4 activations."""

    needs_input_peak = True


def nvfp4_global_scale(peak: float) -> float:
    """Return the global scale with which weights or inputs of this magnitude get the largest FP8 scale."""
    return float(np.float32(LARGEST_FP8 * LARGEST_FP4 / max(peak, 1e-30) if peak else 1.0))


def _nvfp4_scales(scale_codes: np.ndarray) -> np.ndarray:
    """Convert FP8 scales to float32. The search does this often, and the C kernel is faster than `decode_scales`."""
    return decode_finite_floats(scale_codes, 8, np.ones((len(scale_codes), 1), np.float32), scale_codes.shape[1])
