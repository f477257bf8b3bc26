"""What the torch and mlx backends share: the checks, and the way from numpy to a grid and back."""

from abc import ABC, abstractmethod

import numpy as np

from .cpu import all_finite, overflow_error, require_finite
from .interface import FLOAT16, FLOATS, MICROSCALED_GROUP_SIZE, GridKind, Packed, check_arguments, check_float


class ArrayBackend(ABC):
    @abstractmethod
    def compute(self, groups: np.ndarray, grid: GridKind, bits: int, scale_dtype: np.dtype) -> list[np.ndarray]:
        """Runs a grid of grids.py on the device."""

    def affine(self, weights: np.ndarray, bits: int, group_size: int, scale_dtype: np.dtype) -> Packed:
        check_float(scale_dtype)
        return self._quantize(weights, GridKind.AFFINE, bits, group_size, np.dtype(scale_dtype))

    def microscaled(self, weights: np.ndarray, bits: int) -> Packed:
        return self._quantize(weights, GridKind.MICROSCALED, bits, MICROSCALED_GROUP_SIZE, np.dtype(np.uint8))

    def symmetric(self, weights: np.ndarray, bits: int, group_size: int, scale_dtype: np.dtype = FLOAT16) -> Packed:
        check_float(scale_dtype)
        return self._quantize(weights, GridKind.SYMMETRIC, bits, group_size, np.dtype(scale_dtype))

    def _quantize(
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
