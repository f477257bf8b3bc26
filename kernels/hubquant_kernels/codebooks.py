"""Rounds groups of 16 or 32 weights to a codebook, as GGUF's IQ1, IQ2 and IQ3 types need.

A codeword stands for 4 or 8 neighbouring weights, and is multiplied by its group's scale. The codewords are a subset of
a small lattice. So the search rounds the weights to the nearest lattice point, and compares only that point's shortlist
of the codewords nearest to it. The comparison is exact, and weighted by the importances.

A group's scale is an odd multiple of its block's super-scale: super-scale x (2 x multiple + 1).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from . import _native
from .cpu import FASTEST, NO_BUFFER, as_bytes, check_importance, importance_table, require_finite
from .interface import FLOAT32, FLOATS

_POINTS_AT_ONCE = 256
_Arguments = tuple[int, int, int, int, int, float, float, float, float, int, np.ndarray, np.ndarray]


class Signs(IntEnum):
    """Which signs are stored beside the codewords, numbered as in native/kernels.h."""

    NONE = 0  # The codewords include their signs.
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
        """List the nearest 16 or 32 codewords for each lattice point. The `levels` must be about evenly spaced."""
        count, length = codewords.shape
        points = np.array(levels, FLOAT32)[np.indices((len(levels),) * length).reshape(length, -1).T]
        lists = []
        for numbers in np.split(np.arange(count, dtype=np.int32), books):
            book = codewords[numbers].astype(FLOAT32)
            for chunk in np.array_split(points, len(points) // _POINTS_AT_ONCE + 1):
                # Distances are small integers, and a codeword's number breaks ties. So all machines make equal lists.
                distances = ((book * book).sum(axis=1) - 2 * chunk @ book.T).astype(np.int32)
                nearest = np.partition(distances * count + numbers, shortlist)[:, :shortlist]
                lists.append(np.sort(nearest) % count)
        table = np.concatenate(lists).astype(np.uint16).reshape(books, -1, shortlist)
        return cls(codewords, tuple(levels), signs, table, codewords[table])

    @property
    def step(self) -> float:
        """The distance between the lattice's levels."""
        return (self.levels[-1] - self.levels[0]) / (len(self.levels) - 1)

    @cached_property
    def guess(self) -> tuple[float, float]:
        """The factors of a group's root mean square and of its largest weight, whose sum is a guess of its scale.

        The guess is halfway between the scales that would match each of the two.
        """
        return 0.5 / float(np.sqrt(np.square(self.codewords, dtype=np.int64).mean())), 0.5 / self.levels[-1]

    def kernel_arguments(self, group_size: int, most: int, moves: Sequence[float]) -> _Arguments:
        """Return the arguments with which both C kernels begin, after the instruction set."""
        sizes = group_size, self.codewords.shape[1], len(self.levels), self.numbers.shape[2]
        return self.signs, *sizes, self.levels[0], self.step, *self.guess, most, self.values, np.array(moves, FLOAT32)


class CodewordRows(NamedTuple):
    """Rows as codewords. A weight is ± its group's scale x a value of its codeword.

    `sums` is float32 [3, rows, groups], with each group's Σwx², Σwxq and Σwq², divided by its super-scale squared.
    Here x is a weight, q is its rounded value, and w is its importance relative to the greatest in the group.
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
        self._run(factors, 0, NO_BUFFER, scales, NO_BUFFER, NO_BUFFER, NO_BUFFER)
        return scales

    def on_multiples(
        self, scales: np.ndarray, super_scales: np.ndarray, most: int, moves: Sequence[int]
    ) -> CodewordRows:
        """Round the rows, with multiples from 0 to `most`. The `super_scales` must be positive.

        The multiples that are tried differ by `moves` from the one that is nearest to the fitted scale.
        """
        rows, columns = self.weights.shape
        indices = np.empty((rows, columns // self.codebook.codewords.shape[1]), np.uint16)
        signs, sums = np.empty((rows, columns // 8), np.uint8), np.empty((3, *scales.shape), FLOAT32)
        odd_multiples = np.array(scales, FLOAT32, order="C")
        super_scales = np.ascontiguousarray(super_scales, FLOAT32)
        self._run(moves, most, super_scales, odd_multiples, indices, signs, sums)
        return CodewordRows((odd_multiples / 2).astype(np.uint8), indices, signs, sums)

    def _run(self, moves: Sequence[float], most: int, *buffers: np.ndarray) -> None:
        """Call the C kernel. `buffers` are the super-scales, scales, indices, signs and sums."""
        book, size, columns = self.codebook, self.group_size, self.weights.shape[1]
        if columns % size:
            raise ValueError(f"rows of {columns} do not divide into groups of {size}")
        check_importance(self.importance, columns)
        settings = book.kernel_arguments(size, most, moves)
        inputs = FLOATS.index(self.weights.dtype), as_bytes(self.weights), importance_table(self.importance, size)
        _native.codewords(self.instruction_set, *settings, *inputs, book.numbers, *buffers)


@dataclass(frozen=True)
class CodewordGrid:
    """A codebook as GPTQ sees it: a weight is (code - `zero`) x scale.

    A group's scale is fitted with `factors`, as in `CodewordSearch.fit`. Then `moves` are tried, as in `on_multiples`.
    """

    codebook: Codebook
    group_size: int
    zero: int
    most_multiple: int
    factors: tuple[float, ...]
    moves: tuple[int, ...]


class CodewordBlock(NamedTuple):
    """A block of GPTQ's sweep, of whole groups. `weights`, `lazy_update` and `feedback` are as in `sweep_group`."""

    weights: np.ndarray
    lazy_update: np.ndarray
    feedback: np.ndarray
    places: np.ndarray  # [columns]: each column's place in its group.
    importance: np.ndarray  # [columns], at most 1.
    super_scales: np.ndarray  # [groups, rows]


def sweep_codewords(
    grid: CodewordGrid, block: CodewordBlock, gain: float, *, instruction_set: str = FASTEST
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Round one group after another, and correct the later groups for each one's error.

    The corrected weights are multiplied by `gain` before they are rounded. Return the codes and the errors, both
    [columns, rows], and the scales [groups, rows].
    """
    arrays = block.importance, block.super_scales, block.feedback, block.weights, block.lazy_update
    importance, super_scales, feedback, weights, lazy_update = (np.ascontiguousarray(each, FLOAT32) for each in arrays)
    scales, errors, codes = np.empty_like(super_scales), np.empty_like(weights), np.empty(weights.shape, np.uint8)
    codebook = grid.codebook.kernel_arguments(grid.group_size, grid.most_multiple, grid.moves)
    settings = grid.zero, gain, np.array(grid.factors, FLOAT32), block.places.astype(np.uint8)
    buffers = importance, super_scales, feedback, weights, lazy_update, scales, errors, codes
    _native.sweep_codewords(instruction_set, *codebook, *settings, *buffers)
    return codes, errors, scales
