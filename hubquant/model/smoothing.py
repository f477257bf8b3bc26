"""Smoothing, after Xiao et al., "SmoothQuant" (2023).

INT8 activations have one scale for each token, so a few large channels leave few levels for all others. Smoothing
divides such a channel in the weight that produces it, and multiplies that column of the matrices that read it. The
model's output stays the same.
"""

import base64
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hubquant.errors import InputError
from hubquant.model.weights import Weight

# The factors are powers of √2 up to 64, so that a manifest needs only about a bit for each channel.
_FACTORS = np.sqrt(2.0 ** np.arange(13)).astype(np.float32)


@dataclass(frozen=True)
class Smoothing:
    """The factors of one activation's channels, and the ids of the weights that get them.

    The `producer` is a norm whose gain is its weight plus `offset`, or a matrix whose last rows give the channels.
    `steps` has each channel's power of √2 as a byte, compressed and in Base64.
    """

    producer: str
    consumers: tuple[str, ...]
    offset: int
    steps: str

    @property
    def members(self) -> tuple[str, ...]:
        return self.producer, *self.consumers

    def factors(self, channels: int) -> np.ndarray:
        """Decode the factor of each channel."""
        try:
            steps = zlib.decompressobj().decompress(base64.b64decode(self.steps), channels + 1)
            return _FACTORS[np.frombuffer(steps, np.uint8).reshape(channels)]
        except (ValueError, IndexError, zlib.error) as error:
            raise InputError(f"The record of how {self.producer} was smoothed is damaged. Convert again.") from error


def choose_steps(squares: np.ndarray, limits: np.ndarray | float = np.inf) -> str:
    """Return `Smoothing.steps` for channels with these sums of squares. No factor exceeds its limit.

    A channel above the median is divided by the square root of its excess, so that activations and weights share the
    difficulty. Root mean squares lose less than the paper's maxima, and a short text is enough to estimate them.
    """
    typical = np.median(squares[squares > 0])
    steps = np.rint(np.log2(np.maximum(squares / typical, 1)) / 2)
    max_steps = np.floor(2 * np.log2(np.clip(limits, 1, _FACTORS[-1])))
    return base64.b64encode(zlib.compress(np.minimum(steps, max_steps).astype(np.uint8).tobytes(), 9)).decode()


class Smoother:
    """Applies smoothings to the source's rows. `weights` must include the first consumer of each."""

    def __init__(self, weights: Iterable[Weight] = (), smoothings: Iterable[Smoothing] = ()) -> None:
        self._columns = {weight.id: weight.columns for weight in weights}
        self._multipliers: dict[str, np.ndarray] = {}
        self._divisors: dict[str, tuple[np.ndarray, int]] = {}
        for smoothing in smoothings:
            self.add(smoothing)

    def add(self, smoothing: Smoothing) -> None:
        """Apply this smoothing too from now on."""
        factors = smoothing.factors(next((self._columns[id] for id in smoothing.consumers if id in self._columns), 0))
        self._multipliers |= dict.fromkeys(smoothing.consumers, factors)
        self._divisors[smoothing.producer] = factors, smoothing.offset

    def apply(self, weight: Weight, start: int, rows: np.ndarray) -> np.ndarray:
        """Smooth a weight's rows from `start` on. Rows that change become float32."""
        if weight.id in self._multipliers:
            rows = rows.astype(np.float32) * self._multipliers[weight.id]
        if weight.id not in self._divisors:
            return rows
        factors, offset = self._divisors[weight.id]
        if len(weight.shape) == 1:
            gains = rows.astype(np.float32)
            return np.where(factors > 1, (gains + offset) / factors - offset, gains)
        by_row = np.pad(factors, (weight.piece_rows - len(factors), 0), constant_values=1)
        return np.asarray(rows.astype(np.float32, copy=False) / by_row[start : start + len(rows), None])

    def column_weights(self, weight: Weight, source_weights: np.ndarray) -> np.ndarray:
        """Turn the importances of the source's columns into those of the smoothed columns."""
        factors = self._multipliers.get(weight.id)
        return source_weights if factors is None else np.asarray(source_weights / np.square(factors))
