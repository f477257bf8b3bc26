"""The changes of value that a format makes to a float tensor."""

import numpy as np

from hubquant.model.weights import Arrangement, Weight


def is_recoded(weight: Weight) -> bool:
    arrangement = weight.arrangement or Arrangement()
    return bool(weight.shift) or arrangement.gain != 1 or arrangement.is_decay


def recoded(rows: np.ndarray, weight: Weight) -> np.ndarray:
    """The source's rows as the format has them, in float32."""
    arrangement = weight.arrangement or Arrangement()
    if arrangement.is_decay:  # In float32, the last bit of a power would depend on the processor.
        with np.errstate(over="ignore"):
            return np.asarray(-np.exp(rows.astype(np.float64)), np.float32)
    return np.asarray((rows.astype(np.float32) + weight.shift) * arrangement.gain)


def restored(rows: np.ndarray, weight: Weight) -> np.ndarray:
    """The inverse of `recoded`, but for rounding."""
    arrangement, rows = weight.arrangement or Arrangement(), rows.astype(np.float32)
    return np.asarray(np.log(-rows) if arrangement.is_decay else rows / arrangement.gain - weight.shift)
