"""`Codec` is the interface of a number type.

A `SearchingCodec` can also round by importances. A `GridCodec` also lets methods such as GPTQ choose its codes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Self

import ml_dtypes
import numpy as np

from hubquant.model.tensors import SourceQuantization
from hubquant.quants.scheme import Scheme
from hubquant_kernels import Backend, Packed

# uint8 codes [rows, columns], and float32 scales and biases [rows, groups].
GridArrays = tuple[np.ndarray, np.ndarray, np.ndarray]
# The `d` and the `dmin` of each group's super-block, both as float32 [rows, groups].
SuperScales = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Codec(ABC):
    """A number type, which encodes and decodes rows of a matrix.

    `dtype` is the dtype of float scales: the model's, unless the format fixes one.
    """

    scheme: Scheme
    dtype: str

    block_rows = 1  # This many consecutive rows share scales, and must be encoded together.
    needs_peak = False  # True if `with_peak` must be called before `encode`.
    needs_input_peak = False  # True if a scale for the module's inputs is stored too, which takes a calibration.
    is_smoothed = False  # True if a calibration smooths the module's inputs. See `model/smoothing.py`.
    smallest_step = 0.0  # The smallest scale, if the type has one. Weights of about this size lose their values.
    bounds_mean_error = False  # True if `encode` may clip, so that `error_bound` limits only a row's root mean square.
    is_codebook = False  # True if neighbouring codes must form a codeword, so that they cannot be chosen one by one.
    needs_importances = False  # True if the type has too few bits for a model to be rounded without importances.

    @property
    def bpw(self) -> float:
        """What the type counts as in a plan's bpw, which leaves out scales and biases."""
        return self.scheme.bits

    @abstractmethod
    def encode(self, rows: np.ndarray, backend: Backend) -> Packed:
        """Round each weight to the nearest code. Raise NotFiniteError for NaN, or for a weight that is too large."""

    @abstractmethod
    def decode(self, packed: Packed) -> np.ndarray:
        """Return the weights that a loader gets from the packed rows, in float32."""

    @abstractmethod
    def error_bound(self, rows: np.ndarray, packed: Packed) -> np.ndarray:
        """Return how far `encode` may move each weight.

        The bound detects faulty output, whose packed scales may be wrong. So it is computed from `rows`.
        """

    def overflows(self, packed: Packed) -> bool:
        """Return whether a loader would decode some weight as infinity."""
        return False

    def with_peak(self, peak: float) -> Self:
        """Return the codec for a tensor, or a fused group of tensors, whose largest magnitude is `peak`."""
        return self

    def holds(self, quantization: SourceQuantization) -> bool:
        """Return whether `repack` can keep the codes of a source that is quantized in this way."""
        return False

    def repack(self, codes: np.ndarray, scales: np.ndarray, quantization: SourceQuantization) -> Packed:
        """Pack a quantized source's rows without rounding. `codes` are bytes, with a row of `scales` for each row."""
        raise NotImplementedError


class SearchingCodec(Codec):
    """A codec that can round rows by their columns' importances."""

    @abstractmethod
    def search(self, rows: np.ndarray, importance: np.ndarray) -> Packed:
        """Encode rows, searching for the least squared error. `importance` weights the columns."""


class GridCodec(SearchingCodec):
    """A codec that methods can calibrate: in each group, a weight is code x scale + bias.

    In GGUF's K-quants, several groups form a super-block. Their scales and biases are small integer multiples of the
    super-block's `d` and `dmin`, which are called its super-scales here.
    """

    levels: tuple[int, ...] = ()  # The valid codes. Empty if every code from 0 to `top` is valid.
    is_symmetric = False  # True if one code stands for zero, so that no bias is stored.
    has_super_scales = False  # If True, a method calls `fit_super_scales` before it rounds single groups.
    # The positions among the codes at which a search tries a group's largest weight. Empty means near the ends.
    peak_places: tuple[float, ...] = ()

    @property
    def top(self) -> int:
        """The highest code."""
        return (1 << self.scheme.bits) - 1

    @property
    def code_bits(self) -> int:
        """The bits that a code needs. If the codec has `levels`, these are the bits of a level's index."""
        return (len(self.levels) - 1 if self.levels else self.top).bit_length()

    @property
    def zero(self) -> int:
        """The code that stands for zero, if the codec `is_symmetric`."""
        return (self.top + 1) // 2

    @property
    def scale_storage(self) -> tuple[str, float]:
        """The dtype in which a scale is stored, and the factor that turns the stored number into the scale."""
        return self.dtype, 1.0

    @property
    def multiples(self) -> tuple[SuperScales, tuple[int, int]] | None:
        """The fixed super-scales, with the least and the greatest multiple of them. None if none are fixed."""
        return None

    def fit_super_scales(self, rows: np.ndarray, importance: np.ndarray | None) -> Self:
        """Return a codec whose super-scales are fixed for these rows, so that each group can be fitted alone."""
        return self

    def fix_super_scales(self, scales: np.ndarray, biases: np.ndarray) -> Self:
        """Return a codec with each super-block's `d` and `dmin` fixed from its groups' scales and biases."""
        return self

    def slice_super_scales(self, rows: slice | np.ndarray, groups: slice) -> Self:
        """Return the codec for some rows and groups of the matrix for which the super-scales were fixed."""
        return self

    def search_grid(self, rows: np.ndarray, importance: np.ndarray) -> GridArrays:
        """Search as `search` does, for a method that then corrects the errors. Return codes, scales and biases."""
        return self.to_grid(self.search(rows, importance))

    @abstractmethod
    def to_grid(self, packed: Packed) -> GridArrays:
        """Unpack rows into codes, scales and biases."""

    @abstractmethod
    def from_grid(self, codes: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> Packed:
        """Pack codes, scales and biases. This is the inverse of `to_grid`."""


def smallest_scale(dtype: np.dtype) -> float:
    """Return the smallest scale to store in this dtype. Weights are divided by scales, so no scale may be 0."""
    return max(float(ml_dtypes.finfo(dtype).smallest_subnormal), 1e-30)


@cache
def largest_finite(dtype: np.dtype) -> float:
    """Return the largest number of a float dtype."""
    return float(ml_dtypes.finfo(dtype).max)


def group_range(rows: np.ndarray, group_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and the greatest value of each weight's group, both in the shape of `rows`."""
    columns = rows.shape[1]
    starts = range(0, columns, group_size)
    low = np.minimum.reduceat(rows, starts, axis=1).repeat(group_size, axis=1)
    high = np.maximum.reduceat(rows, starts, axis=1).repeat(group_size, axis=1)
    return low[:, :columns], high[:, :columns]


def group_peak(rows: np.ndarray, group_size: int) -> np.ndarray:
    """Return the largest magnitude in each weight's group, in the shape of `rows`."""
    low, high = group_range(rows, group_size)
    return np.asarray(np.maximum(-low, high))
