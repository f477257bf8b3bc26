"""Prefetches the rows of a source that is streamed from the Hub, in few and large range requests."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from hubquant.checkpoints.adapters.lora_merge import adapter_rows
from hubquant.checkpoints.file_store import FileStore
from hubquant.checkpoints.quantized_sources import scale_range
from hubquant.checkpoints.source import Source
from hubquant.model.tensors import Adapted, Scaled, SourceTensor
from hubquant.model.weights import Piece
from hubquant.threads import map_ahead

T = TypeVar("T")
# A free account may make 5,000 requests in five minutes. At 1 Gbit/s, that allows one request for each 7.5 MB.
# A batch takes about three requests.
BATCH_BYTES = 48 << 20
CONNECTIONS = 3
_GAP = 1 << 20  # Downloading a gap of this size costs less than another request.
MEMORY = (CONNECTIONS + 2) * BATCH_BYTES  # The most bytes that `read_ahead` holds at a time.


class Span(NamedTuple):
    """A range of bytes in a file."""

    file: str
    start: int
    stop: int


def byte_spans(source: Source, rows: Piece) -> list[Span]:
    """Return the byte ranges of the rows, followed by the ranges of their scales and of any LoRA factors."""
    return _tensor_spans(source.tensors[rows.tensor], rows.start, rows.stop)


def _tensor_spans(tensor: SourceTensor, start: int, stop: int) -> list[Span]:
    if isinstance(tensor, Adapted):
        added = (
            Span(factor.file, *factor.span(first, last)) for factor, first, last in adapter_rows(tensor, start, stop)
        )
        return [*_tensor_spans(tensor.stored, start, stop), *added]
    if not isinstance(tensor, Scaled):
        return [Span(tensor.file, *tensor.span(start, stop))]
    scales, first, last = scale_range(tensor, start, stop)
    return [Span(tensor.file, *tensor.codes.span(start, stop)), Span(scales.file, *scales.span(first, last))]


def read_ahead(source: Source, items: Iterable[T], needs: Callable[[T], Iterable[Piece]]) -> Iterator[tuple[T, Source]]:
    """Yield each item with a source that has already fetched the item's rows. `needs(item)` lists those rows.

    Later items are fetched in the background. A source whose files are all local is yielded unchanged.
    """

    def fetch_batch(batch: tuple[list[T], list[Span]]) -> tuple[list[T], Source]:
        batch_items, requests = batch
        return batch_items, _with_prefetched(source, [_fetch(source, request) for request in requests])

    if all(map(source.store.is_local, {file for tensor in source.tensors.values() for file in tensor.files})):
        return ((item, source) for item in items)
    fetched = map_ahead(fetch_batch, batch_requests(source, items, needs), CONNECTIONS)
    return ((item, prefetched) for batch, prefetched in fetched for item in batch)


def prefetch_rows(source: Source, rows: Iterable[Piece]) -> Source:
    """Fetch the rows that are not on this machine, and return a source that serves them from memory."""
    requests = merge_spans(span for piece in rows for span in _remote_spans(source, piece))
    return _with_prefetched(source, list(map_ahead(partial(_fetch, source), requests, CONNECTIONS)))


def batch_requests(
    source: Source, items: Iterable[T], needs: Callable[[T], Iterable[Piece]]
) -> Iterator[tuple[list[T], list[Span]]]:
    """Group the items into batches of about BATCH_BYTES, and yield each batch with the ranges to request."""
    batch: list[T] = []
    wanted: set[Span] = set()
    size = 0
    for item in items:
        new = {span for piece in needs(item) for span in _remote_spans(source, piece)} - wanted
        if new and size >= BATCH_BYTES:
            yield batch, merge_spans(wanted)
            batch, wanted, size = [], set(), 0
            new = {span for piece in needs(item) for span in _remote_spans(source, piece)}
        batch.append(item)
        wanted |= new
        size += sum(span.stop - span.start for span in new)
    yield batch, merge_spans(wanted)


def _remote_spans(source: Source, rows: Piece) -> list[Span]:
    return [span for span in byte_spans(source, rows) if not source.store.is_local(span.file)]


def merge_spans(wanted: Iterable[Span], max_gap: int = _GAP) -> list[Span]:
    """Merge byte ranges that overlap or lie at most `max_gap` bytes apart, so that they take fewer requests."""
    ordered, requests = sorted(wanted), list[Span]()
    gap_budget = sum(span.stop - span.start for span in ordered) // 8 + _GAP  # Limits the total size of the gaps.
    for span in ordered:
        gap = span.start - requests[-1].stop if requests and requests[-1].file == span.file else None
        if gap is not None and gap <= min(max_gap, gap_budget):
            gap_budget -= max(gap, 0)
            requests[-1] = requests[-1]._replace(stop=max(span.stop, requests[-1].stop))
        else:
            requests.append(span)
    return requests


def _fetch(source: Source, span: Span) -> tuple[Span, np.ndarray]:
    return span, source.store.read(span.file, span.start, span.stop - span.start)


def _with_prefetched(source: Source, prefetched: Sequence[tuple[Span, np.ndarray]]) -> Source:
    return replace(source, store=_PrefetchedStore(source.store, prefetched)) if prefetched else source


class _PrefetchedStore(FileStore):
    """A `FileStore` that serves prefetched byte ranges from memory, and passes other reads to another store."""

    def __init__(self, store: FileStore, prefetched: Sequence[tuple[Span, np.ndarray]]) -> None:
        self.path, self.files, self.origin = store.path, store.files, store.origin
        self._store, self._prefetched = store, prefetched

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        """Return a copy of the bytes, so that the array is aligned and the caller may change it."""
        for span, data in self._prefetched:
            if span.file == file and span.start <= offset and offset + length <= span.stop:
                return data[offset - span.start :][:length].copy()
        return self._store.read(file, offset, length)

    def is_local(self, file: str) -> bool:
        return self._store.is_local(file)
