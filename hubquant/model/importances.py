"""Importances: how large each input of a matrix was on the calibration text, and so what an error in a column costs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hubquant.model.weights import Piece


@dataclass(frozen=True)
class Importance:
    """The inputs of one weight's matrices. A stack of experts has one matrix, or piece, for each expert.

    `sums` is float32 [pieces, columns], and has each input's sum of squares, in the source's order of columns.
    `tokens` is [pieces], and has the number of tokens that reached each matrix.
    """

    pieces: tuple[Piece, ...]
    sums: np.ndarray
    tokens: np.ndarray

    def column_weights(self, piece: Piece) -> np.ndarray | None:
        """Return a finite, positive weight for each column of a matrix. Return None if the data are of no use."""
        sums = self.sums[self.pieces.index(piece)]
        if not (np.isfinite(sums).all() and sums.min() >= 0 and sums.any()):
            return None
        return np.asarray(np.maximum(sums / sums.max(), 1e-12), np.float32)


Importances = Mapping[str, Importance]  # By weight id. A tied embedding has the importance of the head's inputs.


def usable_rows(sums: np.ndarray) -> np.ndarray:
    """Tell for each matrix whether its sums are finite, never negative, and not all zero."""
    return np.asarray((np.isfinite(sums) & (sums >= 0)).all(axis=1) & sums.any(axis=1))
