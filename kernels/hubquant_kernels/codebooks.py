"""Rounds groups of 16 or 32 weights to a codebook, as GGUF's IQ1, IQ2 and IQ3 types need.

A codeword stands for 4 or 8 neighbouring weights, and is multiplied by its group's scale. The codewords are a subset of
a small lattice. So the search rounds the weights to the nearest lattice point, and compares only that point's shortlist
of the codewords nearest to it. The comparison is exact, and weighted by the importances.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from . import _native
from .cpu import FASTEST, as_bytes, check_importance, importance_table, require_finite
from .interface import FLOAT32, FLOATS

_EMPTY = np.empty(0, FLOAT32)
_POINTS_AT_ONCE = 256


class Signs(IntEnum):
    """Which signs are stored beside the codewords, numbered as in native/kernels.h."""

    NONE = 0  # The codewords have their own.
    ANY = 1
    EVEN = 2  # Every eight weights have an even number of minus signs.


@dataclass(frozen=True, eq=False)
class Codebook:
    """Codewords, with the shortlist of each lattice point. Make one with `of`.

    `codewords` is int8 [count, length]. If there are two books, each has half of them, and a group keeps to one book.
    `numbers` is uint16 [books, points, shortlist], and `values` has the codewords that those numbers stand for.
    """

    codewords: np.ndarray
    levels: tuple[int, ...]
    signs: Signs
    numbers: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, codewords: np.ndarray, levels: Sequence[int], signs: Signs, shortlist: int, books: int = 1) -> Self:
        """List the nearest 16 or 32 codewords for each point of the lattice with these, about evenly spaced, levels."""
        count, length = codewords.shape
        points = np.array(levels, FLOAT32)[np.indices((len(levels),) * length).reshape(length, -1).T]
        lists = []
        for numbers in np.split(np.arange(count, dtype=np.int32), books):
            book = codewords[numbers].astype(FLOAT32)
            for some in np.array_split(points, len(points) // _POINTS_AT_ONCE + 1):
                # These are small integers, and a number breaks each tie. So every machine makes the same lists.
                distances = ((book * book).sum(axis=1) - 2 * some @ book.T).astype(np.int32)
                nearest = np.partition(distances * count + numbers, shortlist)[:, :shortlist]
                lists.append(np.sort(nearest) % count)
        table = np.concatenate(lists).astype(np.uint16).reshape(books, -1, shortlist)
        return cls(codewords, tuple(levels), signs, table, codewords[table])


class Rounded(NamedTuple):
    """Rows as codewords. A weight is ± its group's unit x (2 x multiple + 1) x a value of its codeword.

    `sums` is float32 [3, rows, groups], with each group's Σwx², Σwxq and Σwq² in squared units. There x is a weight, q
    its rounded value, and w its importance relative to the greatest in the group.
    """

    multiples: np.ndarray  # uint8 [rows, groups]
    indices: np.ndarray  # uint16 [rows, vectors]
    signs: np.ndarray  # uint8 [rows, columns / 8]. The first weight has the lowest bit, which is set for minus.
    sums: np.ndarray


@dataclass(frozen=True)
class CodewordSearch:
    """A search for the scales and codewords that give `weights` the least weighted squared error.

    `importance` weights the columns. Trials come in threes, which share the shortlists of the middle one.
    """

    codebook: Codebook
    group_size: int
    weights: np.ndarray
    importance: np.ndarray
    instruction_set: str = FASTEST

    def fit(self, factors: Sequence[float]) -> np.ndarray:
        """Try a guess of each group's scale times each factor. Return the best scales, as float32 [rows, groups]."""
        require_finite(self.weights)
        rows, columns = self.weights.shape
        scales = np.empty((rows, columns // self.group_size), FLOAT32)
        self._run(factors, 0, _EMPTY, scales, _EMPTY, _EMPTY, _EMPTY)
        return scales

    def on_multiples(self, scales: np.ndarray, units: np.ndarray, most: int, moves: Sequence[int]) -> Rounded:
        """Round the rows, with scales that are a positive unit x (2 x multiple + 1), for a multiple from 0 to `most`.

        The multiples that are tried differ by `moves` from the one that is nearest to the fitted scale.
        """
        rows, columns = self.weights.shape
        indices = np.empty((rows, columns // self.codebook.codewords.shape[1]), np.uint16)
        signs, sums = np.empty((rows, columns // 8), np.uint8), np.empty((3, *scales.shape), FLOAT32)
        odd_multiples = np.array(scales, FLOAT32, order="C")
        self._run(moves, most, np.ascontiguousarray(units, FLOAT32), odd_multiples, indices, signs, sums)
        return Rounded((odd_multiples / 2).astype(np.uint8), indices, signs, sums)

    def _run(self, moves: Sequence[float], most: int, *buffers: np.ndarray) -> None:
        """Call the C kernel. `buffers` are the units, scales, indices, signs and sums. An unused one is `_EMPTY`."""
        book, size, columns = self.codebook, self.group_size, self.weights.shape[1]
        if columns % size:
            raise ValueError(f"rows of {columns} do not divide into groups of {size}")
        check_importance(self.importance, columns)
        levels, length, shortlist = book.levels, book.codewords.shape[1], book.numbers.shape[2]
        settings = FLOATS.index(self.weights.dtype), book.signs, size, length, len(levels), shortlist
        # The guess is halfway between the scales that match the root mean square and the largest weight.
        rms = float(np.sqrt(np.square(book.codewords, dtype=np.int64).mean()))
        numbers = levels[0], (levels[-1] - levels[0]) / (len(levels) - 1), 0.5 / rms, 0.5 / levels[-1], most
        inputs = as_bytes(self.weights), importance_table(self.importance, size), np.array(moves, FLOAT32)
        _native.codewords(self.instruction_set, *settings, *numbers, *inputs, book.values, book.numbers, *buffers)
