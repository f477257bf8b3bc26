"""The unit of work: a block of rows, from the source through a kernel."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from hubquant.errors import InputError, not_finite
from hubquant.formats.base import Arrays
from hubquant.sources.read_ahead import read_ahead
from hubquant.sources.source import Source
from hubquant.values.dtypes import DTYPES, FLOATS
from hubquant.values.plan import Job, Piece
from hubquant.values.refusals import untied
from hubquant.values.text import quoted_glob
from hubquant.writing.order import Order, Share
from hubquant.writing.ranges import check_range
from hubquant_kernels import Backend, NotFiniteError, all_finite

BLOCK_WEIGHTS = 1 << 20  # Small enough to stay in the processor's cache between reading and rounding.


class Block(NamedTuple):
    order: Order
    job: Job
    start: int
    stop: int

    def needs(self) -> list[Piece]:
        weight, codes = self.job.weight, self.order.codes
        return [] if codes and codes.has(weight, self.start) else [weight.source_rows(self.start, self.stop)]


def cut(shares: Iterable[list[Share]]) -> Iterator[Block]:
    """Shares of the same source rows take turns, so that those rows are still at hand for each."""
    for same in shares:
        weight = same[0].job.weight
        rows = weight.piece_rows
        step = rows if weight.axes else max(1, BLOCK_WEIGHTS // weight.columns)  # Any row of it takes the whole piece.
        for first in range(0, max(share.job.weight.piece_rows for share in same), step):
            for order, job, start in same:
                if first < job.weight.piece_rows:
                    yield Block(order, job, start + first, start + min(first + step, job.weight.piece_rows))


def compute(block: Block, source: Source, backend: Backend, warn: Callable[[str], None]) -> Arrays:
    order, job, start, stop = block
    weight, format = job.weight, order.format
    try:
        if job.repacked:
            return source.repacked_rows(weight, start, stop)
        if job.scheme:
            calibrated = order.codes.rows(weight, start, stop) if order.codes else None
            packed = calibrated or format.pack(backend, source.weight_rows(weight, start, stop), job)
            if note := check_range(packed, job, start, source):
                warn(note)
            return format.arrange(packed)
        rows = source.weight_rows(weight, start, stop)
        with np.errstate(over="ignore"):
            rows = rows.astype(DTYPES[weight.dtype], copy=False)
        if weight.dtype in FLOATS and not all_finite(rows):
            raise NotFiniteError
        return (rows,)
    except NotFiniteError as error:
        tensor = weight.locate(start)[0].tensor
        if not all_finite(source.weight_rows(weight, start, stop)):
            raise not_finite(tensor) from error
        raise InputError(
            f"{tensor} has a value that is too large for this output's 16-bit floats. Leave it unquantized with "
            f"--set {quoted_glob(weight.label, '=float')}, or convert a bf16 release to --format mlx."
        ) from error


def check_copies(source: Source, copies: Mapping[str, str]) -> None:
    """A fine-tune may have trained its head apart from the embedding while its config still says that they are tied."""
    for copy, original in copies.items():
        tensor = source.tensors[copy]
        step = max(1, BLOCK_WEIGHTS // max(1, tensor.columns))
        pairs = (
            [Piece(name, start, min(start + step, tensor.rows)) for name in (copy, original)]
            for start in range(0, tensor.rows, step)
        )
        if any(
            (held.rows(*one).astype(np.float32) != held.rows(*other).astype(np.float32)).any()
            for (one, other), held in read_ahead(source, pairs, lambda pair: pair)
        ):
            raise untied(copy, original)
