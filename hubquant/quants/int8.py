"""The codec of INT8 weights for INT8 activations. Servers' kernels for these take only one scale for each row."""

import numpy as np

from hubquant.model.dtypes import DTYPES
from hubquant.quants.codec import SearchingCodec, largest_finite, smallest_scale
from hubquant_kernels import Backend, Packed, largest_magnitudes

_LARGEST_CODE = 127
# The search tries these multiples of the scale that fits a row's peak. A ratio under 1 clips the peak.
_SCALE_RATIOS = (1.0, 1.02, 0.97, 0.9)


class Int8(SearchingCodec):
    """Signed bytes from -127 to 127, with a positive scale for each row."""

    is_smoothed = True

    def encode(self, rows: np.ndarray, backend: Backend) -> Packed:
        return _pack(rows, self._scales(largest_magnitudes(rows, rows.shape[1])))

    def search(self, rows: np.ndarray, importance: np.ndarray) -> Packed:
        peaks, rows = largest_magnitudes(rows, rows.shape[1]), rows.astype(np.float32, copy=False)

        def squared_error(scales: np.ndarray) -> np.ndarray:
            steps = rows / scales.astype(np.float32)
            steps -= _codes(steps.copy())
            return np.asarray(np.einsum("rc,rc,c->r", steps, steps, importance) * scales[:, 0].astype(np.float64) ** 2)

        candidates = np.stack([self._scales(ratio * peaks) for ratio in _SCALE_RATIOS])
        best = np.argmin([squared_error(scales) for scales in candidates], axis=0)
        return _pack(rows, candidates[best, np.arange(len(rows))])

    def decode(self, packed: Packed) -> np.ndarray:
        return np.asarray(packed.words.view(np.int8) * packed.scales.astype(np.float32))

    def error_bound(self, rows: np.ndarray, packed: Packed) -> np.ndarray:
        # One step also covers a peak that is clipped because its scale was rounded down.
        return np.broadcast_to(np.abs(rows).max(1, keepdims=True) / _LARGEST_CODE, rows.shape)

    def overflows(self, packed: Packed) -> bool:
        return float(packed.scales.max()) * _LARGEST_CODE > largest_finite(packed.scales.dtype)

    def _scales(self, peaks: np.ndarray) -> np.ndarray:
        """Return the scales that put these peaks on the largest code."""
        dtype = DTYPES[self.dtype]
        with np.errstate(over="ignore"):
            return np.asarray(np.maximum(peaks / _LARGEST_CODE, smallest_scale(dtype)), dtype)


def _codes(steps: np.ndarray) -> np.ndarray:
    """Round weights that have been divided by their scale, in place."""
    return np.asarray(np.clip(np.rint(steps, out=steps), -_LARGEST_CODE, _LARGEST_CODE, out=steps))


def _pack(rows: np.ndarray, scales: np.ndarray) -> Packed:
    codes = _codes(rows.astype(np.float32, copy=False) / scales.astype(np.float32))
    return Packed(codes.astype(np.int8).view(np.uint32), scales)
