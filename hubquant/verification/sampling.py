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
_LEAST_LIKENESS = 0.3  # A cosine. Calibrated 2-bit rows reach about 0.8, and unrelated ones 0.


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
            # Calibration moves weights on purpose, and may give up a row that carries nothing.
            sound |= np.vdot(stored, groups) > _LEAST_LIKENESS * np.linalg.norm(stored) * np.linalg.norm(groups)
    if not sound.all():
        yield f"{weight.label} differs from the source's {weight.locate(rows[sound.argmin()])[0].tensor}"
