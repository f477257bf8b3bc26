"""Reads an artifact's weights back, as a loader would get them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hubquant.formats import Format
from hubquant.sources.shards import read_tensors
from hubquant.sources.store import Store, read_rows
from hubquant.values.plan import Job, Tensor, Weight
from hubquant.verification.integrity import Output, fail_on


def placed_jobs(output: Output, tensors: Mapping[str, Tensor], weights: Iterable[Weight]) -> list[Job]:
    """Where the source's weights are in the artifact. It must have each of them, and nothing else."""
    format, schemes = output.format, output.manifest.schemes
    jobs = [
        format.job(module, schemes.get(module.name))
        for weight in weights
        if (format.folder(weight.part) == "") != output.manifest.is_drafter
        for module in format.split(weight)
    ]
    expected = {(tensor.name, tensor.dtype, tensor.shape) for job in jobs for tensor in job.tensors}
    differing = expected ^ {(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors.values()}
    fail_on(
        output.folder, (f"{name} is not as the source implies" for name in sorted({name for name, _, _ in differing}))
    )
    return [replace(job, tensors=tuple(tensors[tensor.name] for tensor in job.tensors)) for job in jobs]


def stored_rows(folder: Store, format: Format, job: Job, rows: Sequence[int]) -> np.ndarray:
    read = partial(read_rows, folder)

    def some_rows(tensor: Tensor, wanted: Sequence[int]) -> np.ndarray:
        if isinstance(wanted, range):
            return read(tensor, wanted.start, wanted.stop)
        return np.concatenate([read(tensor, row, row + 1) for row in wanted])

    return format.unpack(some_rows, job, rows) if job.scheme else some_rows(job.tensors[0], rows)


def output_values(output: Output, weights: Iterable[Weight]) -> Callable[[Weight, int, int], np.ndarray]:
    """The counterpart of `Source.weight_rows`."""
    jobs = defaultdict(list)
    for job in placed_jobs(output, read_tensors(output.folder, output.shards), weights):
        jobs[job.weight.id].append(job)

    def values(weight: Weight, start: int, stop: int) -> np.ndarray:
        # The format may have split a stack into its matrices.
        index, first = divmod(start, weight.piece_rows) if len(jobs[weight.id]) > 1 else (0, start)
        return stored_rows(output.folder, output.format, jobs[weight.id][index], range(first, first + stop - start))

    return values
