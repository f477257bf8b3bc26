"""Writes shards. Threads read and round blocks of rows ahead; the caller's thread writes them in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hubquant.errors import InputError, not_finite
from hubquant.formats.base import Arrays, Format
from hubquant.sources.source import Source
from hubquant.values.checksum import start_checksum
from hubquant.values.dtypes import DTYPES, FLOATS
from hubquant.values.plan import Job, Shard
from hubquant.writing.codes import CodeStore
from hubquant.writing.resources import BLOCK_WEIGHTS
from hubquant_kernels import Backend, NotFiniteError, all_finite


class Block(NamedTuple):
    job: Job
    start: int
    stop: int


@dataclass(frozen=True)
class ShardWriter:
    source: Source
    format: Format
    backend: Backend
    threads: int
    codes: CodeStore | None = None

    def write(self, shard: Shard, folder: Path, advance: Callable[[int], None]) -> dict[str, str]:
        """Returns the checksums of the shard's tensors."""
        checksums: dict[str, str] = {}
        with (folder / shard.file).open("wb") as file, ThreadPoolExecutor(self.threads) as pool:
            file.write(shard.header)
            for job, results in groupby(self._computed(pool, _blocks(shard.jobs)), key=lambda result: result[0].job):
                ends = [tensor.offset for tensor in job.tensors]
                sums = [start_checksum(tensor) for tensor in job.tensors]
                blocks = (arrays for _, arrays in results)
                for arrays in self.format.assemble(job, blocks) if job.scheme else blocks:
                    for number, array in enumerate(arrays):
                        data = array.reshape(-1).view(np.uint8).data
                        sums[number].update(data)
                        file.seek(ends[number])
                        ends[number] += file.write(data)
                    advance(sum(array.nbytes for array in arrays))
                checksums |= {t.name: checksum.hexdigest() for t, checksum in zip(job.tensors, sums, strict=True)}
            file.flush()
            os.fsync(file.fileno())
        return checksums

    def _computed(self, pool: ThreadPoolExecutor, blocks: Iterable[Block]) -> Iterator[tuple[Block, Arrays]]:
        """Like `pool.map`, which would start every block at once and hold all that is not yet written."""
        ahead: deque[Future[tuple[Block, Arrays]]] = deque()
        for block in blocks:
            ahead.append(pool.submit(self._compute, block))
            if len(ahead) > 2 * self.threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def _compute(self, block: Block) -> tuple[Block, Arrays]:
        job, start, stop = block
        weight = job.weight
        try:
            if job.repacked:
                return block, self.source.repacked_rows(weight, start, stop)
            if self.codes and (packed := self.codes.rows(weight, start, stop)):
                return block, self.format.arrange(packed)
            rows = self.source.weight_rows(weight, start, stop)
            if job.scheme:
                return block, self.format.arrange(self.format.pack(self.backend, rows, job))
            with np.errstate(over="ignore"):
                rows = rows.astype(DTYPES[weight.dtype], copy=False)
            if weight.dtype in FLOATS and not all_finite(rows):
                raise NotFiniteError
            return block, (rows,)
        except NotFiniteError as error:
            tensor = weight.locate(start)[0].tensor
            if not all_finite(self.source.weight_rows(weight, start, stop)):
                raise not_finite(tensor) from error
            raise InputError(
                f"{tensor} has a value that is too large for this output's 16-bit floats. Leave it unquantized with "
                f"--set '{weight.label}=float', or convert a bf16 release to --format mlx."
            ) from error


def _blocks(jobs: Iterable[Job]) -> Iterator[Block]:
    for job in jobs:
        rows, step = job.weight.piece_rows, max(1, BLOCK_WEIGHTS // job.weight.columns)
        for first in range(0, rows * len(job.weight.pieces), rows):
            for start in range(first, first + rows, step):
                yield Block(job, start, min(start + step, first + rows))


def check_copies(source: Source, copies: Mapping[str, str]) -> None:
    """A fine-tune may have trained its head apart from the embedding while its config still says that they are tied."""
    for copy, original in copies.items():
        tensor = source.tensors[copy]
        step = max(1, BLOCK_WEIGHTS // max(1, tensor.columns))
        spans = ((start, min(start + step, tensor.rows)) for start in range(0, tensor.rows, step))
        if tensor.shape != source.tensors[original].shape or any(
            (source.rows(copy, *span).astype(np.float32) != source.rows(original, *span).astype(np.float32)).any()
            for span in spans
        ):
            raise InputError(
                f"config.json ties {copy} to {original}, but they differ. Set tie_word_embeddings to false there, "
                f"or --drop {copy} to use the embedding."
            )
