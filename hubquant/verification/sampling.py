"""Checks shards against their source: sampled rows must be within rounding of it."""

import random
from collections.abc import Iterator, Sequence

import numpy as np

from hubquant.formats import Format
from hubquant.sources.source import Source
from hubquant.sources.store import Store
from hubquant.values.dtypes import DTYPES
from hubquant.values.plan import Job
from hubquant.verification.integrity import fail_on
from hubquant.verification.reading import stored_rows

_SMALLEST_STEP = 2e-5  # Grids have a floor, and float16 scales lose precision near it.
# Of a calibrated row against the source's. At 2 bits, SmolLM2's worst rows have a cosine of 0.6, and lengths of 0.7
# and 1.4 times the source's. The range search may also clip an outlier that no input reaches.
_LEAST_COSINE, _SHORTEST, _LONGEST = 0.3, 0.2, 3.0


def compare_with_source(
    folder: Store, format: Format, jobs: Sequence[Job], source: Source, calibrated: bool, remote_limit: int
) -> int:
    """Returns how many weights were sampled. Of those on the Hub, where requests are rationed, only a few are."""
    chance = random.Random(0)
    if not all(source.store.is_local(source.tensors[job.weight.pieces[0].tensor].file) for job in jobs):
        jobs = chance.sample(jobs, min(len(jobs), remote_limit))
    fail_on(folder, (fault for job in jobs for fault in _row_faults(folder, format, job, source, calibrated, chance)))
    return len(jobs)


def _row_faults(
    folder: Store, format: Format, job: Job, source: Source, calibrated: bool, chance: random.Random
) -> Iterator[str]:
    weight = job.weight
    count = weight.piece_rows * len(weight.pieces)
    rows = sorted({0, chance.randrange(count), count - 1})
    original = np.concatenate([source.weight_rows(weight, row, row + 1) for row in rows])
    stored = stored_rows(folder, format, job, rows)
    if not job.scheme:
        sound = (stored.view(np.uint8) == original.astype(DTYPES[weight.dtype]).view(np.uint8)).all(axis=1)
    else:
        groups = original.astype(np.float32).reshape(len(rows), -1, job.scheme.group_size)
        errors = np.abs(stored.reshape(groups.shape) - groups).max(axis=2)
        # The bound comes from the source alone, so that a wrong scale cannot excuse itself.
        bound = format.rounding_bound(groups.min(axis=2), groups.max(axis=2), job.scheme) + _SMALLEST_STEP
        sound = (errors <= (0 if job.repacked else bound)).all(axis=1)
        if calibrated and not job.repacked:
            sound |= _are_alike(stored.astype(np.float64), original.astype(np.float64))
    if not sound.all():
        yield f"{weight.label} differs from the source's {weight.locate(rows[sound.argmin()])[0].tensor}"


def _are_alike(stored: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Calibration moves weights on purpose, so each row need only keep its direction and about its length."""
    length, expected = np.linalg.norm(stored, axis=1), np.linalg.norm(original, axis=1)
    has_direction = (stored * original).sum(axis=1) > _LEAST_COSINE * length * expected
    has_length = (_SHORTEST * expected < length) & (length < _LONGEST * expected)
    is_negligible = np.maximum(np.abs(stored), np.abs(original)).max(axis=1) < 4 * _SMALLEST_STEP
    return np.asarray((has_direction & has_length) | is_negligible)
