"""Finds the peak (the largest magnitude) of a source's matrices, for codecs that scale by it."""

from collections.abc import Iterable, Iterator

from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.read_ahead import byte_spans, read_ahead
from hubquant.checkpoints.source import Source
from hubquant.errors import not_finite
from hubquant.model.weights import Piece
from hubquant.quants.codec import Codec
from hubquant_kernels import NotFiniteError, magnitude_range

_BLOCK_WEIGHTS = 1 << 20


class Peaks:
    """Finds and caches the peaks of a source's matrices. Finding a peak takes an extra read of the matrix."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._known: dict[Piece, float] = {}

    def scan(self, pieces: Iterable[Piece]) -> None:
        """Find the peaks of the pieces. They are read in file order, which takes fewer requests than one at a time."""
        new = sorted(set(pieces) - self._known.keys(), key=lambda piece: byte_spans(self._source, piece)[0])
        blocks = ((piece, rows) for piece in new for rows in _row_blocks(self._source, piece))
        for (piece, rows), prefetched in read_ahead(self._source, blocks, lambda block: [block[1]]):
            values = prefetched.rows(*rows)
            try:
                self._known[piece] = max(self._known.get(piece, 0.0), magnitude_range(values)[1])
            except NotFiniteError as error:
                raise not_finite(piece.tensor) from error

    def codec_for(self, placed: PlacedWeight) -> Codec | None:
        """Return the weight's codec, with its peak set if the codec needs one."""
        if not (placed.codec and placed.peak_of):
            return placed.codec
        if not all(piece in self._known for piece in placed.peak_of):
            self.scan(placed.peak_of)
        return placed.codec.with_peak(max(self._known[piece] for piece in placed.peak_of))


def _row_blocks(source: Source, piece: Piece) -> Iterator[Piece]:
    """Split a piece into ranges of rows that have about `_BLOCK_WEIGHTS` weights each."""
    step = max(1, _BLOCK_WEIGHTS // max(1, source.tensors[piece.tensor].columns))
    return (Piece(piece.tensor, row, min(row + step, piece.stop)) for row in range(piece.start, piece.stop, step))
