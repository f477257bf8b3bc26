"""Refuses weights that are too large or too small for the floats in which a format stores its scales."""

import ml_dtypes
import numpy as np

from hubquant.errors import InputError
from hubquant.sources.source import Source
from hubquant.values.entries import Role
from hubquant.values.plan import Job, Weight
from hubquant.values.text import quoted_glob
from hubquant_kernels import NotFiniteError, Packed

_FEWEST_STEPS = 4  # A module whose largest weight is fewer of the smallest steps from zero has lost its values.
_SMALLEST_SYMMETRIC_STEP, _SMALLEST_AFFINE_STEP = 1e-5, 1e-7  # As in the kernels.
_SCANNED_WEIGHTS = 1 << 20


def check_range(packed: Packed, job: Job, start: int, source: Source) -> str | None:
    """`packed` holds the job's rows from `start` on. Returns a warning for an expert that is rounded to nothing."""
    assert job.scheme
    if job.scheme.mode != "affine":
        return None
    bits, scale = job.scheme.bits, _largest(packed.scales)
    # A loader multiplies in the scales' own dtype, so each end of each group's grid must fit that.
    limit = float(ml_dtypes.finfo(packed.scales.dtype).max)
    reach = 2 ** (bits - 1) if packed.biases is None else 2**bits - 1
    if scale * reach > limit:
        raise NotFiniteError
    if packed.biases is not None and scale * reach + _largest(packed.biases) > limit:
        ends = packed.scales.astype(np.float64) * reach + packed.biases.astype(np.float64)
        if np.abs(ends).max() > limit:
            raise NotFiniteError

    step = _SMALLEST_SYMMETRIC_STEP if packed.biases is None else _SMALLEST_AFFINE_STEP
    if start or scale > 2 * step or not _is_under(job.weight, source, step * min(_FEWEST_STEPS, 2 ** (bits - 1))):
        return None
    weight = job.weight
    fault = f"{weight.pieces[0].tensor} has only values that are too small for this output's scales"
    if weight.module and weight.module.role is Role.ROUTED_EXPERT:  # Releases do have experts that are dead.
        return f"{fault}, so {weight.label} is rounded to about zero. That is harmless only if the expert is unused."
    raise InputError(
        f"{fault}, and would be rounded to about zero. Leave it unquantized with "
        f"--set {quoted_glob(weight.label, '=float')}."
    )


def _largest(values: np.ndarray) -> float:
    """The largest magnitude. Comparing the bits as integers is far quicker in numpy than comparing 16-bit floats."""
    bits = values.view(f"u{values.itemsize}")
    return float((bits & (np.iinfo(bits.dtype).max >> 1)).max(keepdims=True).view(values.dtype).item())


def _is_under(weight: Weight, source: Source, limit: float) -> bool:
    """Whether the first matrix of the weight is not all zero, and yet has no magnitude that reaches `limit`."""
    largest, step = 0.0, max(1, _SCANNED_WEIGHTS // weight.columns)
    for start in range(0, weight.piece_rows, step):
        largest = max(largest, _largest(source.weight_rows(weight, start, min(start + step, weight.piece_rows))))
        if largest >= limit:
            return False
    return largest > 0
