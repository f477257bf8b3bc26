"""Keeps the current layer of a streamed source on the disk, so that several passes share one download of it."""

import tempfile
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from hubquant import threads
from hubquant.checkpoints.file_store import FileStore
from hubquant.checkpoints.folder import read_open_file, write_range
from hubquant.checkpoints.read_ahead import BATCH_BYTES, CONNECTIONS, Span, byte_spans, merge_spans
from hubquant.checkpoints.source import Source
from hubquant.model.weights import Piece

NeededRows = Iterable[tuple[Piece, int, int]]  # Rows of the source, with the first and the last step that read them.


@dataclass(frozen=True)
class _SpooledSpan:
    """A range of a source's file, and where it lies in a temporary file."""

    span: Span
    file: IO[bytes]
    offset: int


class Spool(FileStore):
    """A `FileStore` that downloads each step's rows once, and deletes them after their last step.

    Bytes that it does not hold are read from the source's own store. With `looks_ahead`, the next step's rows are
    downloaded during the current step, which takes twice the disk.
    """

    def __init__(self, source: Source, rows: NeededRows, folder: Path, looks_ahead: bool) -> None:
        self._store, self._folder, self._looks_ahead = source.store, folder, looks_ahead
        self.path, self.files, self.origin = self._store.path, self._store.files, self._store.origin
        self._waiting = _spans_by_steps(source, rows)
        self._downloads: dict[tuple[int, int], Future[list[_SpooledSpan]]] = {}
        self._held: list[_SpooledSpan] = []
        self._is_closed = False

    def begin(self, step: int) -> None:
        """Delete the rows that only earlier steps needed, and wait until this step's rows are downloaded."""
        self._held = []
        self._downloads = {steps: download for steps, download in self._downloads.items() if steps[1] >= step}
        self._start_downloads(step)
        held = (part for download in self._downloads.values() for part in threads.result(download))
        self._held = sorted(held, key=lambda part: part.span)
        if self._looks_ahead:
            self._start_downloads(step + 1)

    def close(self) -> None:
        """Stop downloading, and delete all files. Later reads go to the source's own store."""
        self._is_closed, self._held, self._downloads = True, [], {}

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        held = self._held
        index = bisect_right(held, (file, offset), key=lambda part: part.span[:2]) - 1
        if index < 0 or held[index].span.file != file or offset + length > held[index].span.stop:
            return self._store.read(file, offset, length)
        part = held[index]
        return read_open_file(part.file.fileno(), part.offset + offset - part.span.start, length, file)

    def is_local(self, file: str) -> bool:
        return True

    def _start_downloads(self, step: int) -> None:
        for steps in [steps for steps in self._waiting if steps[0] <= step]:
            self._downloads[steps] = threads.start(partial(self._download, self._waiting.pop(steps)))

    def _download(self, spans: Sequence[Span]) -> list[_SpooledSpan]:
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  (deleted with its last span)
        held, size = [], 0
        for span in spans:
            held.append(_SpooledSpan(span, file, size))
            size += span.stop - span.start

        def fetch(request: tuple[_SpooledSpan, int]) -> None:
            part, start = request
            if not self._is_closed:
                data = self._store.read(part.span.file, start, min(BATCH_BYTES, part.span.stop - start))
                write_range(part.file.fileno(), part.offset + start - part.span.start, data.data)

        requests = ((part, start) for part in held for start in range(part.span.start, part.span.stop, BATCH_BYTES))
        for _ in threads.map_ahead(fetch, requests, CONNECTIONS):
            pass
        return held


def most_spooled_bytes(source: Source, rows: NeededRows) -> int:
    """Return the most bytes that a spool holds at once, if it does not look ahead."""
    sizes = {
        steps: sum(span.stop - span.start for span in spans) for steps, spans in _spans_by_steps(source, rows).items()
    }
    totals = (sum(size for (first, last), size in sizes.items() if first <= step <= last) for step, _ in sizes)
    return max(totals, default=0)


def _spans_by_steps(source: Source, rows: NeededRows) -> dict[tuple[int, int], list[Span]]:
    """Return the byte ranges that are not on this machine, by the first and the last step that read them."""
    steps_of: dict[Span, tuple[int, int]] = {}
    for piece, first, last in rows:
        for span in byte_spans(source, piece):
            earlier = steps_of.get(span, (first, last))
            steps_of[span] = min(first, earlier[0]), max(last, earlier[1])
    spans = defaultdict(list)
    for span, steps in steps_of.items():
        if not source.store.is_local(span.file):
            spans[steps].append(span)
    # A gap is never bridged, because its bytes belong to another step.
    return {steps: merge_spans(of_steps, max_gap=0) for steps, of_steps in spans.items()}
