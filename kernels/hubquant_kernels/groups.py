"""Fits and rounds groups of 16 or 32 weights, for block types such as GGUF's. A value is level * scale + bias."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from . import _native
from .cpu import FASTEST, as_bytes, check_importance, importance_table, require_finite
from .interface import FLOAT32, FLOATS

_NONE = np.empty(0, FLOAT32)


class Bias(IntEnum):
    """Numbered as in native/kernels.h."""

    NONE = 0
    ANY = 1
    NEGATIVE = 2


@dataclass(frozen=True)
class GroupGrid:
    """The levels are the integers from `least` to `most`, or only the 16 of `levels`. With a bias, they start at 0.

    If a scale is stored as a multiple of a unit that several groups share, `multiples` has the least and the most.
    """

    size: int
    least: int
    most: int
    bias: Bias = Bias.NONE
    levels: tuple[int, ...] = ()
    multiples: tuple[int, int] | None = None


@dataclass(frozen=True)
class GroupSearch:
    """Lowers the sum of squared errors in `weights`, each counted by its column's `importance` and by its own size.

    A weight of its group's mean square counts 1 + `emphasis` times as much as a zero. Arrays of one number for each
    group are float32 [rows, groups].
    """

    grid: GroupGrid
    weights: np.ndarray
    importance: np.ndarray | None = None
    emphasis: float = 0.0
    instruction_set: str = FASTEST

    def fit(self, trials: int) -> tuple[np.ndarray, np.ndarray]:
        """The best scales and biases of up to 17 `trials`. With none, the grid spans each group's range."""
        require_finite(self.weights)
        rows, columns = self.weights.shape
        scales, biases = np.empty((2, rows, columns // self.grid.size), FLOAT32)
        self._run(trials, _NONE, _NONE, scales, biases, _NONE)
        return scales, biases

    def codes(self, scales: np.ndarray, biases: np.ndarray) -> np.ndarray:
        """Each weight's nearest level, less the least one, as uint8. No scale may be 0."""
        codes = np.empty(self.weights.shape, np.uint8)
        self._run(0, _NONE, _NONE, np.array(scales, FLOAT32), np.array(biases, FLOAT32), codes)
        return codes

    def on_multiples(
        self, scales: np.ndarray, biases: np.ndarray, scale_units: np.ndarray, bias_units: np.ndarray, trials: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Codes, scales and biases, from the best of the `trials` nearest multiples of each fitted scale and bias."""
        codes = np.empty(self.weights.shape, np.uint8)
        scales, biases = np.array(scales, FLOAT32), np.array(biases, FLOAT32)
        units = np.ascontiguousarray(scale_units, FLOAT32), np.ascontiguousarray(bias_units, FLOAT32)
        self._run(trials, *units, scales, biases, codes)
        return codes, scales, biases

    def _run(self, trials: int, *buffers: np.ndarray) -> None:
        grid, table = self.grid, _NONE
        if self.weights.shape[1] % grid.size:
            raise ValueError(f"rows of {self.weights.shape[1]} do not divide into groups of {grid.size}")
        if self.importance is not None:
            check_importance(self.importance, self.weights.shape[1])
            table = importance_table(self.importance, grid.size)
        kind = FLOATS.index(self.weights.dtype), grid.bias, grid.size, trials
        limits = grid.least, grid.most, *(grid.multiples or (0, 0)), self.emphasis
        inputs = as_bytes(self.weights), np.array(grid.levels, FLOAT32), table
        _native.groups(self.instruction_set, *kind, *limits, *inputs, *buffers)


def pack_field(numbers: np.ndarray, bits: int, low: int, run: int, blocks: np.ndarray, offset: int) -> None:
    """Puts `bits` bits, from bit `low` up, of uint8 [blocks, count] into each block's bytes from `offset` on.

    Each `run` of the numbers takes the next bits of `run` bytes.
    """
    _native.pack_field(bits, low, numbers.shape[1], run, offset, np.ascontiguousarray(numbers), blocks)
