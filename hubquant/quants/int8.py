"""The codec of INT8 weights for INT8 activations, whose kernels take only one scale for each row."""

import ml_dtypes
import numpy as np

from hubquant.model.dtypes import DTYPES
from hubquant.quants.codec import SearchingCodec
from hubquant_kernels import Backend, Packed, largest_magnitudes

_TOP = 127
# The search tries these multiples of the scale that fits a row's peak. Those under 1 clip the peak.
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
        # A step is enough, although a scale that was rounded down clips the peak.
        return np.broadcast_to(np.abs(rows).max(1, keepdims=True) / _TOP, rows.shape)

    def overflows(self, packed: Packed) -> bool:
        return float(packed.scales.max()) * _TOP > float(ml_dtypes.finfo(packed.scales.dtype).max)

    def _scales(self, peaks: np.ndarray) -> np.ndarray:
        """Return scales that are never 0, because weights are divided by them."""
        dtype = DTYPES[self.dtype]
        smallest = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), 1e-30)
        with np.errstate(over="ignore"):
            return np.asarray(np.maximum(peaks / _TOP, smallest), dtype)


def _codes(steps: np.ndarray) -> np.ndarray:
    """Round weights that are given in units of their scale, in place."""
    return np.asarray(np.clip(np.rint(steps, out=steps), -_TOP, _TOP, out=steps))


def _pack(rows: np.ndarray, scales: np.ndarray) -> Packed:
    codes = _codes(rows.astype(np.float32, copy=False) / scales.astype(np.float32))
    return Packed(codes.astype(np.int8).view(np.uint32), scales)
