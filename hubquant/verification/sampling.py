"""Checks an artifact against its source: every weight is there, and sampled rows are within rounding of it."""

import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from hubquant.sources.source import Source
from hubquant.sources.store import read_rows
from hubquant.values.dtypes import DTYPES
from hubquant.values.plan import Job, Tensor, Weight
from hubquant.verification.integrity import Output, fail_on

_SMALLEST_STEP = 2e-5  # Grids have a floor, and float16 scales lose precision near it.
_REMOTE_WEIGHTS = 24  # Each sample from the Hub is a request, and requests are rationed.


def compare_with_source(
    output: Output, tensors: Mapping[str, Tensor], source: Source, weights: Iterable[Weight]
) -> int:
    """Returns how many weights were sampled."""
    format, schemes = output.format, output.manifest.schemes
    jobs = [
        format.job(module, schemes.get(module.name))
        for weight in weights
        if (format.folder(weight.part) == "") != output.manifest.is_drafter
        for module in format.split(weight)
    ]
    expected = {(tensor.name, tensor.dtype, tensor.shape) for job in jobs for tensor in job.tensors}
    differing = expected ^ {(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors.values()}
    fail_on(output, (f"{name} is not as the source implies" for name in sorted({name for name, _, _ in differing})))

    chance = random.Random(0)
    if not all(source.store.is_local(source.tensors[job.weight.pieces[0].tensor].file) for job in jobs):
        jobs = chance.sample(jobs, min(len(jobs), _REMOTE_WEIGHTS))
    placed = [replace(job, tensors=tuple(tensors[tensor.name] for tensor in job.tensors)) for job in jobs]
    fail_on(output, (fault for job in placed for fault in _row_faults(output, source, job, chance)))
    return len(jobs)


def _row_faults(output: Output, source: Source, job: Job, chance: random.Random) -> Iterator[str]:
    read, weight = partial(read_rows, output.folder), job.weight
    count = weight.piece_rows * len(weight.pieces)
    rows = sorted({0, chance.randrange(count), count - 1})
    original = np.concatenate([source.weight_rows(weight, row, row + 1) for row in rows])
    if not job.scheme:
        stored = np.concatenate([read(job.tensors[0], row, row + 1) for row in rows])
        sound = (stored.view(np.uint8) == original.astype(DTYPES[weight.dtype]).view(np.uint8)).all(axis=1)
    else:
        groups = original.astype(np.float32).reshape(len(rows), -1, job.scheme.group_size)
        errors = np.abs(output.format.unpack(read, job, rows).reshape(groups.shape) - groups).max(axis=2)
        # The bound comes from the source alone, so that a wrong scale cannot excuse itself.
        bound = output.format.rounding_bound(groups.min(axis=2), groups.max(axis=2), job.scheme) + _SMALLEST_STEP
        sound = (errors <= (0 if job.repacked else bound)).all(axis=1)
    if not sound.all():
        yield f"{weight.label} differs from the source's {weight.locate(rows[sound.argmin()])[0].tensor}"
