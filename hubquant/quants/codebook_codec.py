"""The codec of GGUF's codebook types, whose layouts are in `codebook_types.py`.

As in `block_codecs.py`, the `words` of a `Packed` are the blocks' bytes, and its `scales` repeat each block's `d`.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from hubquant.model.dtypes import BLOCKS
from hubquant.quants.block_codecs import HEADROOM, BlockCodec, to_nonzero_float16
from hubquant.quants.codebook_types import BLOCK_SIZE, CODEBOOK_TYPES, INDICES, MULTIPLES, SIGNS, CodebookType, D
from hubquant.quants.codec import GridArrays
from hubquant_kernels import Backend, CodewordGrid, CodewordSearch, Packed, Signs

# A group's scale is found in two rounds. First, a guess is multiplied by each of the `_FACTORS`. Then the multiple that
# is nearest to the best result is changed by each of the `_MOVES`. Three times the trials would gain less than 1%.
_FACTORS, _MOVES = (0.6, 0.67, 0.75, 0.85, 0.95, 1.06, 1.19, 1.34, 1.5), (-1, 0, 1)
_ROUGH_FACTORS = _FACTORS[3:6]  # These suffice to fix a block's `d`.
# Least squares shrinks a matrix, by about 8% at 2 bits. Most layers do best if only half of that is undone. But a model
# forms its attention sink in its first layers, and often fails to if those layers shrink at all.
_SINK_LAYERS = 8
_MOST_RESTORED = 0.35  # A sparse block shrinks far more, and restoring that would only amplify its errors.
# By bits, the largest error of a row, relative to its length. The worst rows are sparse, because no level is zero.
_LARGEST_ERROR = {3: 0.55, 2: 0.85, 1: 0.85}
_ZERO = 64  # For methods, a weight's code is this number plus the weight's signed value in its codeword.


@dataclass(frozen=True)
class CodebookBlocks(BlockCodec):
    """The codec of any type in `CODEBOOK_TYPES`.

    `layer` is the number of the matrix's layer, which affects only the encoding. A group's super-scale is its block's
    `d` divided by the type's divisor. No codebook has a `dmin`, so both arrays of `super_scales` are the same.
    """

    layer: int | None = None

    is_codebook = is_symmetric = has_super_scales = True
    top, zero = 2 * _ZERO - 1, _ZERO

    @property
    def type(self) -> CodebookType:
        return CODEBOOK_TYPES[self.scheme.mode]

    @property
    def bpw(self) -> float:
        return self.type.bpw

    @property
    def needs_importances(self) -> bool:  # type: ignore[override]
        return self.type.needs_importances

    @property
    def levels(self) -> tuple[int, ...]:  # type: ignore[override]
        return _levels(self.type)

    @property
    def may_form_sink(self) -> bool:
        """Whether the matrix is in one of the layers that form the attention sink, and so must not shrink."""
        return self.layer in range(_SINK_LAYERS)

    @property
    def grid(self) -> CodewordGrid:
        """The codebook and the trials of its search, in the form that the methods' kernels take."""
        return CodewordGrid(self.type.codebook, self.type.group_size, _ZERO, self.type.most_multiple, _FACTORS, _MOVES)

    def encode(self, rows: np.ndarray, backend: Backend) -> Packed:
        return self.search(rows, np.ones(rows.shape[1], np.float32))

    def search(self, rows: np.ndarray, importance: np.ndarray) -> Packed:
        # The power 3/4 flattens the importances, so that one input cannot decide a whole codeword. It is computed from
        # square roots, which are rounded alike on every machine.
        root = np.sqrt(importance)
        return self._round(rows, root * np.sqrt(root), restored=1 if self.may_form_sink else 0.5)

    def search_grid(self, rows: np.ndarray, importance: np.ndarray) -> GridArrays:
        return self.to_grid(self._round(rows, importance, restored=0))

    def fit_super_scales(self, rows: np.ndarray, importance: np.ndarray | None) -> Self:
        importance = np.ones(rows.shape[1], np.float32) if importance is None else importance
        scales = CodewordSearch(self.type.codebook, self.type.group_size, rows, importance).fit(_ROUGH_FACTORS)
        return self.fix_super_scales(scales, scales)

    def fix_super_scales(self, scales: np.ndarray, biases: np.ndarray) -> Self:
        d = self._block_scales(HEADROOM * self._in_file_order(scales))
        by_group = (d / self.type.divisor).repeat(self.type.counts[MULTIPLES]).reshape(scales.shape)
        super_scales = self._from_file_order(by_group)
        return replace(self, super_scales=(super_scales, super_scales))

    def to_grid(self, packed: Packed) -> GridArrays:
        values, scales = self._unpack(packed)
        return (values + _ZERO).view(np.uint8), scales, -_ZERO * scales

    def from_grid(self, codes: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> Packed:
        if not self.super_scales or self.super_scales[0].shape != scales.shape:
            raise ValueError(f"the scales of {self.type.name} must come from the grid that was fitted to these rows")
        codes, scales, super_scales = map(self._in_file_order, (codes, scales, self.super_scales[0]))
        odd_multiples = np.divide(scales, super_scales, out=np.ones_like(scales), where=super_scales > 0)
        d = super_scales[:, :: self.type.counts[MULTIPLES]] * self.type.divisor
        signs = np.packbits(codes < _ZERO, axis=1, bitorder="little")
        return self._pack(d, (odd_multiples / 2).astype(np.uint8), _indices(self.type, codes), signs)

    def decode(self, packed: Packed) -> np.ndarray:
        values, scales = self._unpack(packed)
        return np.reshape(values.reshape(-1, self.type.group_size) * scales.reshape(-1, 1), values.shape)

    def error_bound(self, rows: np.ndarray, packed: Packed) -> np.ndarray:
        return np.asarray(_LARGEST_ERROR[self.type.bits] * np.abs(rows))

    def _round(self, rows: np.ndarray, importance: np.ndarray, restored: float) -> Packed:
        """Search the rows' codewords. Unless `d` is fixed, refit it, and undo the `restored` share of the shrinking."""
        type, importance = self.type, self._in_file_order(importance)
        groups = type.counts[MULTIPLES]
        search = CodewordSearch(type.codebook, type.group_size, self._in_file_order(rows), importance)
        scales = search.fit(_FACTORS)
        if self.super_scales:
            d = self._in_file_order(self.super_scales[0])[:, ::groups].ravel() * type.divisor
        else:
            d = self._block_scales(scales)
        super_scales = np.maximum(d, self.smallest_step) / type.divisor
        rounded = search.on_multiples(scales, super_scales.repeat(groups), type.most_multiple, _MOVES)
        if not self.super_scales:
            d = np.where(d > 0, to_nonzero_float16(d * self._gains(rounded.sums, importance, restored)), 0)
        return self._pack(d, rounded.multiples, rounded.indices, rounded.signs)

    def _block_scales(self, scales: np.ndarray) -> np.ndarray:
        """Return each block's `d`, which makes its largest scale the largest multiple.

        No codeword has the value 0, so a block of zeros gets a `d` of 0.
        """
        type = self.type
        largest = scales.reshape(-1, type.counts[MULTIPLES]).T.copy().max(axis=0)  # [groups, blocks] reduces faster.
        with np.errstate(over="ignore"):  # A huge weight raises NotFiniteError.
            return np.where(largest > 0, to_nonzero_float16(largest * (type.divisor / (2 * type.most_multiple + 1))), 0)

    def _gains(self, sums: np.ndarray, importance: np.ndarray, restored: float) -> np.ndarray:
        """Return the factor that fits each block's `d` to the chosen codewords, given `CodewordRows.sums`."""
        group_importance = importance.reshape(-1, self.type.group_size).max(axis=1).astype(np.float64)
        by_group = (sums * group_importance).reshape(3, -1, self.type.counts[MULTIPLES]).transpose(2, 0, 1)
        # These are each block's Σwx², Σwxq and Σwq².
        energy, cross, square = np.ascontiguousarray(by_group).sum(axis=0)
        with np.errstate(divide="ignore", invalid="ignore"):
            least_squares = cross / square
            shrinking = np.minimum(energy / (cross * least_squares) - 1, _MOST_RESTORED)
            gains = least_squares * (1 + shrinking * restored)
        return np.where(cross > 0, gains, 1)

    def _pack(self, d: np.ndarray, multiples: np.ndarray, indices: np.ndarray, signs: np.ndarray) -> Packed:
        rows, d = len(indices), d.astype(np.float16, order="C").ravel()
        numbers = {D: d.view(np.uint16), MULTIPLES: multiples, INDICES: indices, SIGNS: signs}
        blocks = self.type.pack({kind: array.reshape(len(d), -1) for kind, array in numbers.items()})
        return Packed(blocks.reshape(rows, -1), d.reshape(rows, -1))

    def _unpack(self, packed: Packed) -> tuple[np.ndarray, np.ndarray]:
        """Return the signed values of the codewords, and each group's scale."""
        type, rows = self.type, len(packed.words)
        numbers = type.unpack(packed.words.reshape(-1, BLOCKS[type.name].nbytes))
        values = type.codebook.codewords.take(numbers[INDICES], axis=0).reshape(-1, BLOCK_SIZE)
        values *= 1 - 2 * np.unpackbits(numbers[SIGNS].astype(np.uint8), axis=1, bitorder="little").view(np.int8)
        scales = numbers[D].view(np.float16).astype(np.float32) * (2 * numbers[MULTIPLES] + 1) / type.divisor
        return self._from_file_order(values.reshape(rows, -1)), self._from_file_order(scales.reshape(rows, -1))


@cache
def _levels(type: CodebookType) -> tuple[int, ...]:
    """Return the codes of all values that occur in a codeword, with either sign."""
    values = np.unique(type.codebook.codewords).tolist()
    return tuple(sorted({_ZERO + sign * value for value in values for sign in (1, -1)}))


def _indices(type: CodebookType, codes: np.ndarray) -> np.ndarray:
    """Return the index of the codeword that each vector of codes stands for."""
    digits, powers, index_of = _lookup(type)
    vectors = np.frombuffer(codes.tobytes().translate(digits), np.uint8).reshape(-1, type.length)
    indices = index_of.take((vectors.astype(np.float32) @ powers).astype(np.intp), mode="clip")
    if indices.min() < 0:
        raise ValueError(f"a method gave codes that form no codeword of {type.name}")
    return np.reshape(indices, (len(codes), -1))


@cache
def _lookup(type: CodebookType) -> tuple[bytes, np.ndarray, np.ndarray]:
    """Return the tables that find a codeword's index from its codes.

    The first table gives each code a digit. The second has the powers that turn a codeword's digits into one number.
    The third has the index of the codeword with each number, or -1.
    """
    codewords, values = type.codebook.codewords, np.arange(256) - _ZERO
    distinct = np.unique(codewords)
    digits = distinct.searchsorted(values if type.signs is Signs.NONE else np.abs(values)).astype(np.uint8)
    powers = len(distinct) ** np.arange(type.length)
    index_of = np.full(len(distinct) ** type.length, -1, np.int16)
    index_of[distinct.searchsorted(codewords) @ powers] = np.arange(len(codewords))
    return digits.tobytes(), powers.astype(np.float32), index_of
