"""Fits and rounds groups of 16 or 32 weights, for block types such as GGUF's. A weight is level * scale + bias.

In a K-quant, several groups form a super-block. A group's scale is an integer multiple of the super-block's scale
(`d` in llama.cpp, `super_scales` here), and its bias is minus a multiple of `dmin` (`super_biases` here).
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from . import _native
from .cpu import FASTEST, NO_BUFFER, as_bytes, check_importance, importance_table, require_finite
from .interface import FLOAT32, FLOATS


class Bias(IntEnum):
    """Which biases a block type can store, numbered as in native/kernels.h."""

    NONE = 0
    ANY = 1
    NEGATIVE = 2


@dataclass(frozen=True)
class GroupGrid:
    """The values that a group of `size` weights can take.

    The levels are the integers from `least` to `most`, or only the 16 numbers in `levels`. With a bias, `least` is 0.
    In a type with super-blocks, `multiples` has the smallest and the largest multiple that a group's scale can be.
    """

    size: int
    least: int
    most: int
    bias: Bias = Bias.NONE
    levels: tuple[int, ...] = ()
    multiples: tuple[int, int] | None = None


@dataclass(frozen=True)
class GroupSearch:
    """A search for the scales and biases that give `weights` the least weighted squared error.

    An error is weighted by its column's `importance`, and by the size of the weight: a weight whose square is its
    group's mean square counts 1 + `emphasis` times as much as a zero. Scales and biases are float32 [rows, groups].
    """

    grid: GroupGrid
    weights: np.ndarray
    importance: np.ndarray | None = None
    emphasis: float = 0.0
    instruction_set: str = FASTEST

    def fit(self, trials: int) -> tuple[np.ndarray, np.ndarray]:
        """Try `trials` grids (at most 17) on each group, and return the best scales and biases.

        With 0 trials, each grid simply spans its group's range.
        """
        require_finite(self.weights)
        rows, columns = self.weights.shape
        scales, biases = np.empty((2, rows, columns // self.grid.size), FLOAT32)
        self._run(trials, NO_BUFFER, NO_BUFFER, scales, biases, NO_BUFFER)
        return scales, biases

    def codes(self, scales: np.ndarray, biases: np.ndarray) -> np.ndarray:
        """Return each weight's nearest level minus `grid.least`, as uint8. No scale may be 0."""
        codes = np.empty(self.weights.shape, np.uint8)
        self._run(0, NO_BUFFER, NO_BUFFER, np.array(scales, FLOAT32), np.array(biases, FLOAT32), codes)
        return codes

    def on_multiples(
        self, scales: np.ndarray, biases: np.ndarray, super_scales: np.ndarray, super_biases: np.ndarray, trials: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Round fitted scales and biases to multiples of the super-block's, and return the codes, scales and biases.

        The `trials` nearest multiples of each scale and bias are tried, and the best pair is kept. With an
        `importance`, only two biases are tried for each scale.
        """
        codes = np.empty(self.weights.shape, np.uint8)
        scales, biases = np.array(scales, FLOAT32), np.array(biases, FLOAT32)
        super_block = np.ascontiguousarray(super_scales, FLOAT32), np.ascontiguousarray(super_biases, FLOAT32)
        self._run(trials, *super_block, scales, biases, codes)
        return codes, scales, biases

    def _run(self, trials: int, *buffers: np.ndarray) -> None:
        """Call the C kernel.

        `buffers` are the super-scales, super-biases, scales, biases and codes. An unused buffer is `NO_BUFFER`.
        """
        grid, table = self.grid, NO_BUFFER
        if self.weights.shape[1] % grid.size:
            raise ValueError(f"rows of {self.weights.shape[1]} do not divide into groups of {grid.size}")
        if self.importance is not None:
            check_importance(self.importance, self.weights.shape[1])
            table = importance_table(self.importance, grid.size)
        settings = FLOATS.index(self.weights.dtype), grid.bias, grid.size, trials
        limits = grid.least, grid.most, *(grid.multiples or (0, 0)), self.emphasis
        inputs = as_bytes(self.weights), np.array(grid.levels, FLOAT32), table
        _native.groups(self.instruction_set, *settings, *limits, *inputs, *buffers)
