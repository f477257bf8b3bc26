"""Importances: how large each input of a matrix was on the calibration text, and so what an error in a column costs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hubquant.model.smoothing import Smoothing
from hubquant.model.weights import Piece

_LAYER_TOKENS = 16  # An expert's importances are mixed with its layer's, which count as this many tokens.
# In units of the median column. A short text leaves channels unused that other texts need, so no weight is 0.
_FLOOR = 0.2
_CEILING = 2.0**20  # Beyond this, a search could no longer see a group's other columns in its float32 sums.


@dataclass(frozen=True)
class Importance:
    """The inputs of one weight's matrices. A stack of experts has one matrix, or piece, for each expert.

    `sums` is float32 [pieces, columns], and has each input's sum of squares, in the source's order of columns.
    `tokens` is [pieces], and has the number of tokens that reached each matrix.
    `peak` is the largest magnitude among the inputs of all matrices. llama.cpp's files lack it, and give 0.
    """

    pieces: tuple[Piece, ...]
    sums: np.ndarray
    tokens: np.ndarray
    peak: float = 0.0
    smoothing: Smoothing | None = None  # Set in a smoothing's first consumer, if the pass searched for smoothings.

    def column_weights(self, piece: Piece) -> np.ndarray | None:
        """Return a finite, positive weight for each column of a matrix. Return None if the sums are unusable.

        An expert that saw few tokens, or whose own sums are unusable, borrows from the other experts of its layer.
        """
        number = self._numbers[piece]
        profile = _profile(self.sums[number])
        if (layer_profile := self._layer_profile) is not None:
            tokens = self.tokens[number]
            own_share = 1 - _LAYER_TOKENS / (tokens + _LAYER_TOKENS) if tokens > 0 else 0
            profile = layer_profile if profile is None else own_share * profile + (1 - own_share) * layer_profile
        if profile is None:
            return None
        typical = _median(profile[profile > 0])
        return np.asarray(np.minimum(profile, _CEILING * typical) / typical + _FLOOR, np.float32)

    @cached_property
    def _numbers(self) -> dict[Piece, int]:
        return {piece: number for number, piece in enumerate(self.pieces)}

    @cached_property
    def _layer_profile(self) -> np.ndarray | None:
        """What the experts have in common, or None for a single matrix.

        The median keeps the large channels of the hidden state, which all experts read. It drops those of the down
        projections, where each expert has neurons of its own.
        """
        profiles = [profile for profile in map(_profile, self.sums) if profile is not None]
        if len(self.pieces) == 1 or not profiles:
            return None
        common = _profile(_median(np.array(profiles)))
        return np.ones(self.sums.shape[1]) if common is None else common


def _profile(sums: np.ndarray) -> np.ndarray | None:
    """Scale one matrix's sums to a mean of 1, in float64. Return None if any is invalid, or if all are 0."""
    if not usable_rows(sums[None])[0]:
        return None
    return np.asarray(sums.astype(np.float64) / sums.mean(dtype=np.float64))


def _median(values: np.ndarray) -> np.ndarray:
    """Return the upper median along the first axis. `np.median` takes several times as long."""
    return np.asarray(np.sort(values, axis=0)[len(values) // 2])


Importances = Mapping[str, Importance]  # By weight id. A tied embedding has the importance of the head's inputs.


def usable_rows(sums: np.ndarray) -> np.ndarray:
    """Return for each matrix whether its sums are finite, never negative, and not all zero."""
    return np.asarray((np.isfinite(sums) & (sums >= 0)).all(axis=1) & sums.any(axis=1))
