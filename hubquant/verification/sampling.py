"""Checks an artifact against its source: every weight is there, and sampled rows are within rounding of it."""

import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from hubquant.sources.source import Source
from hubquant.sources.store import read_rows
from hubquant.values.dtypes import DTYPES
from hubquant.values.plan import Job, Scheme, Tensor, Weight
from hubquant.verification.integrity import Output, fail_on

_REMOTE_WEIGHTS = 24  # Each sample from the Hub is a request, and requests are rationed.


def compare_with_source(
    output: Output, tensors: Mapping[str, Tensor], source: Source, weights: Iterable[Weight]
) -> int:
    """Returns how many weights were sampled."""
    format, schemes = output.format, output.manifest.schemes
    jobs = [
        format.job(weight, schemes.get(weight.name))
        for weight in weights
        if (format.folder(weight.part) == "") != output.manifest.is_drafter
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
    for row in sorted({0, chance.randrange(count), count - 1}):
        original = source.weight_rows(weight, row, row + 1)
        if job.repacked:
            sound = np.array_equal(original, output.format.unpack(read, job, row, row + 1))
        elif job.scheme:
            sound = _within_rounding(original, output.format.unpack(read, job, row, row + 1), job.scheme)
        else:
            sound = read(job.tensors[0], row, row + 1).tobytes() == original.astype(DTYPES[weight.dtype]).tobytes()
        if not sound:
            yield f"{weight.label} differs from the source's {weight.locate(row)[0].tensor}"
            return


def _within_rounding(original: np.ndarray, restored: np.ndarray, scheme: Scheme) -> bool:
    """The bound comes from the source alone, so that a wrong scale cannot excuse itself."""
    groups = original.astype(np.float32).reshape(-1, scheme.group_size)
    low, high = groups.min(axis=1), groups.max(axis=1)
    largest = np.maximum(-low, high)
    if scheme.mode == "affine":
        # Putting zero on the grid can cost the far end a whole step. The rest is for scales stored in 16 bits.
        bound = 1.05 * (high - low) / (2**scheme.bits - 1) + largest / 64 + 2e-5
    else:
        bound = largest / {4: 3.9, 8: 15}[scheme.bits] + 2e-5  # Half of the widest gap between two of its values.
    return bool((np.abs(restored.reshape(groups.shape) - groups).max(axis=1) <= bound).all())
