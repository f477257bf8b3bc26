"""Checks an artifact against its source: every weight is there, and sampled rows are within rounding of it."""

import random
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from hubquant.sources.source import Source
from hubquant.values.dtypes import DTYPES
from hubquant.values.plan import Job, Tensor, Weight
from hubquant.verification.integrity import Output, fail_on
from hubquant.verification.reading import placed_jobs, stored_rows

_SMALLEST_STEP = 2e-5  # Grids have a floor, and float16 scales lose precision near it.
_LEAST_LIKENESS = 0.3  # A cosine. Calibrated 2-bit rows reach about 0.8, and unrelated ones 0.
_REMOTE_WEIGHTS = 24  # Each sample from the Hub is a request, and requests are rationed.


def compare_with_source(
    output: Output, tensors: Mapping[str, Tensor], source: Source, weights: Iterable[Weight]
) -> int:
    """Returns how many weights were sampled."""
    jobs, chance = placed_jobs(output, tensors, weights), random.Random(0)
    if not all(source.store.is_local(source.tensors[job.weight.pieces[0].tensor].file) for job in jobs):
        jobs = chance.sample(jobs, min(len(jobs), _REMOTE_WEIGHTS))
    fail_on(output, (fault for job in jobs for fault in _row_faults(output, source, job, chance)))
    return len(jobs)


def _row_faults(output: Output, source: Source, job: Job, chance: random.Random) -> Iterator[str]:
    weight = job.weight
    count = weight.piece_rows * len(weight.pieces)
    rows = sorted({0, chance.randrange(count), count - 1})
    original = np.concatenate([source.weight_rows(weight, row, row + 1) for row in rows])
    stored = stored_rows(output, job, rows)
    if not job.scheme:
        sound = (stored.view(np.uint8) == original.astype(DTYPES[weight.dtype]).view(np.uint8)).all(axis=1)
    else:
        groups = original.astype(np.float32).reshape(len(rows), -1, job.scheme.group_size)
        errors = np.abs(stored.reshape(groups.shape) - groups).max(axis=2)
        # The bound comes from the source alone, so that a wrong scale cannot excuse itself.
        bound = output.format.rounding_bound(groups.min(axis=2), groups.max(axis=2), job.scheme) + _SMALLEST_STEP
        sound = (errors <= (0 if job.repacked else bound)).all(axis=1)
        if output.manifest.settings["method"] != "rtn" and not job.repacked:
            # Calibration moves weights on purpose, and may give up a row that carries nothing.
            sound |= np.vdot(stored, groups) > _LEAST_LIKENESS * np.linalg.norm(stored) * np.linalg.norm(groups)
    if not sound.all():
        yield f"{weight.label} differs from the source's {weight.locate(rows[sound.argmin()])[0].tensor}"
