"""Keeps a streamed layer on the disk for NVFP4, which reads each matrix twice: to find its peak, and to round it."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from hubquant.checkpoints.source import Source
from hubquant.checkpoints.spool import Spool
from hubquant.pipeline.writing.tasks import Slice, Turn


def spooling_peaks(
    source: Source, turns: Iterable[Turn], folder: Path, looks_ahead: bool
) -> Generator[tuple[Source, Turn], None, None]:
    """Yield each turn in two parts, each with the source to read it from. A part must be written before the next.

    The matrices that need a peak wait on the disk. The others, such as a large embedding, are streamed as usual.
    """
    turns = list(turns)
    parts = ((step, part) for step, turn in enumerate(turns) for group in turn for part in group)
    rows = ((piece, step, step) for step, part in parts for piece in part.placed.peak_of)
    with closing(Spool(source, rows, folder, looks_ahead)) as spool:
        for step, turn in enumerate(turns):
            spool.begin(step)
            yield source, [group for group in turn if not _needs_peak(group)]
            yield replace(source, store=spool), list(filter(_needs_peak, turn))


def _needs_peak(group: Sequence[Slice]) -> bool:
    return any(part.placed.peak_of for part in group)
