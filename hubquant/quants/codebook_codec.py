"""The codec of GGUF's codebook types, whose layouts are in `codebook_types.py`.

As in `block_codecs.py`, the `words` of a `Packed` are the blocks' bytes, and its `scales` repeat each block's `d`.
"""

from dataclasses import dataclass, field

import numpy as np

from hubquant.model.dtypes import BLOCKS
from hubquant.quants.block_codecs import Blocks, to_nonzero_float16
from hubquant.quants.codebook_types import BLOCK_SIZE, CODEBOOK_TYPES, INDICES, MULTIPLES, SIGNS, CodebookType, D
from hubquant.quants.codec import SearchingCodec
from hubquant_kernels import Backend, CodewordSearch, Packed

# The trials for a group's scale: factors of a first guess, and then moves from the multiple nearest to the best one.
# Three times as many trials would lower the error by less than 1%.
_FACTORS, _MOVES = (0.6, 0.67, 0.75, 0.85, 0.95, 1.06, 1.19, 1.34, 1.5), (-1, 0, 1)
# Least squares shrinks a matrix, by about 8% at 2 bits. Most layers do best if only half of that is undone. But a model
# forms its attention sink in its first layers, and often fails to if those are shrunk at all.
_SINK_LAYERS = 8
_MOST_RESTORED = 0.35  # A sparse block shrinks far more, and restoring that would only amplify its errors.
# By bits, the largest error of a row, relative to its length. The worst rows are sparse, because no level is zero.
_LARGEST_ERROR = {3: 0.55, 2: 0.85, 1: 0.85}


@dataclass(frozen=True)
class CodebookBlocks(SearchingCodec):
    """The codec of any type in `CODEBOOK_TYPES`.

    If llama.cpp reorders the matrix's columns, `columns` has the source's column for each column in the file.
    `layer` is the number of the matrix's layer, which affects only the encoding.
    """

    columns: tuple[int, ...] = field(default=(), repr=False)
    layer: int | None = None

    smallest_step = Blocks.smallest_step
    bounds_mean_error = True

    @property
    def type(self) -> CodebookType:
        return CODEBOOK_TYPES[self.scheme.mode]

    @property
    def needs_importances(self) -> bool:  # type: ignore[override]
        return self.type.needs_importances

    def encode(self, rows: np.ndarray, backend: Backend) -> Packed:
        return self.search(rows, np.ones(rows.shape[1], np.float32))

    def search(self, rows: np.ndarray, importance: np.ndarray) -> Packed:
        type, groups = self.type, self.type.counts[MULTIPLES]
        # Under flatter importances, one input cannot decide a whole codeword. Unlike a power, a root is rounded alike
        # on every machine.
        root = np.sqrt(self._in_file_order(importance))
        importance = root * np.sqrt(root)
        search = CodewordSearch(type.codebook, type.group_size, self._in_file_order(rows), importance)
        scales = search.fit(_FACTORS)

        largest = scales.reshape(-1, groups).T.copy().max(axis=0)  # [groups, blocks] reduces faster.
        with np.errstate(over="ignore"):  # A huge weight raises NotFiniteError.
            d = to_nonzero_float16(largest * (type.divisor / (2 * type.most_multiple + 1)))
        rounded = search.on_multiples(scales, (d / type.divisor).repeat(groups), type.most_multiple, _MOVES)
        d = np.where(largest > 0, to_nonzero_float16(d * self._gains(rounded.sums, importance)), 0).astype(np.float16)

        numbers = {D: d.view(np.uint16), MULTIPLES: rounded.multiples, INDICES: rounded.indices, SIGNS: rounded.signs}
        blocks = type.pack({kind: array.reshape(len(d), -1) for kind, array in numbers.items()})
        return Packed(blocks.reshape(len(rows), -1), d.reshape(len(rows), -1))

    def decode(self, packed: Packed) -> np.ndarray:
        type = self.type
        numbers = type.unpack(packed.words.reshape(-1, BLOCKS[type.name].nbytes))
        values = type.codebook.codewords.take(numbers[INDICES], axis=0).reshape(-1, BLOCK_SIZE)
        values *= 1 - 2 * np.unpackbits(numbers[SIGNS].astype(np.uint8), axis=1, bitorder="little").view(np.int8)
        scales = numbers[D].view(np.float16).astype(np.float32) * (2 * numbers[MULTIPLES] + 1) / type.divisor
        rows = values.reshape(-1, type.group_size) * scales.reshape(-1, 1)
        return self._from_file_order(rows.reshape(len(packed.words), -1))

    def error_bound(self, rows: np.ndarray, packed: Packed) -> np.ndarray:
        return np.asarray(_LARGEST_ERROR[self.type.bits] * np.abs(rows))

    def _gains(self, sums: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """Return the factor that fits each block's `d` to the chosen codewords, given the `sums` of `Rounded`."""
        of_groups = importance.reshape(-1, self.type.group_size).max(axis=1).astype(np.float64)
        by_group = (sums * of_groups).reshape(3, -1, self.type.counts[MULTIPLES]).transpose(2, 0, 1)
        energy, cross, square = np.ascontiguousarray(by_group).sum(axis=0)
        with np.errstate(divide="ignore", invalid="ignore"):
            least_squares = cross / square
            shrinking = np.minimum(energy / (cross * least_squares) - 1, _MOST_RESTORED)
            gains = least_squares * (1 + shrinking * (1 if self.layer in range(_SINK_LAYERS) else 0.5))
        return np.where(cross > 0, gains, 1)

    def _in_file_order(self, array: np.ndarray) -> np.ndarray:
        return array.take(self.columns, axis=-1) if self.columns else array

    def _from_file_order(self, array: np.ndarray) -> np.ndarray:
        return array.take(np.argsort(self.columns), axis=-1) if self.columns else array
