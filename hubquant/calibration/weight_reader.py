"""Reads weights as torch tensors, in their stored dtype. A streamed source is read in few requests."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch

from hubquant.calibration.device_decoding import CodedMatrix, coded_matrix
from hubquant.calibration.devices import has_own_memory
from hubquant.calibration.transfers import copy_on_host, on_current_stream, staged
from hubquant.checkpoints.read_ahead import prefetch_rows, read_ahead
from hubquant.checkpoints.source import Source
from hubquant.errors import not_finite
from hubquant.model.weights import Key, Piece, ValueReader, Weight
from hubquant.quants.codec import Codec
from hubquant.threads import map_ahead, result, start
from hubquant_kernels import Packed, all_finite
from hubquant_kernels.torch_backend import as_tensor

_MOST_THREADS = 6  # More would compete for the GIL with the thread that feeds the device.
_LOCAL_BLOCK = 1 << 14  # Reading this many weights from a disk takes about as long as starting another read.
_REMOTE_BLOCK = 1 << 23


@runtime_checkable
class PackedValues(Protocol):
    """The `ValueReader` of a quantized copy, if it can also give a matrix in its packed form."""

    def packed(self, weight: Weight, number: int) -> tuple[Codec, Packed] | None:
        """Return the piece with this number. Return None if it is not packed, or if decoding alone is not enough."""


class Portion(NamedTuple):
    """Some pieces of a weight, by their numbers. A piece is one matrix, such as one expert's."""

    weight: Weight
    pieces: range

    @staticmethod
    def whole(weight: Weight) -> "Portion":
        return Portion(weight, range(len(weight.pieces)))


_Request = tuple[Sequence[Portion], torch.device | None]  # The arguments of `WeightReader.read`.


@dataclass(eq=False)
class WeightReader:
    """Reads weights from a source, or from a function that gives their rows.

    `replaced` has a function for each matrix that `read` must take from elsewhere, such as a finished shard.
    With a `decoding_device`, `read` puts all of a copy's weights there, and that device decodes the packed ones.
    """

    origin: Source | ValueReader
    replaced: Mapping[Key, Callable[[], np.ndarray]] = field(default_factory=dict)
    decoding_device: torch.device | None = None
    _prefetched: tuple[_Request, Future[Callable[[], list[torch.Tensor]]]] | None = None

    def read(self, portions: Sequence[Portion], device: torch.device | None = None) -> list[torch.Tensor]:
        """Read each portion, as (pieces, rows, columns).

        A source's weights go to the `device`, if one is given. All other weights are returned in host memory.
        """
        if self._prefetched and self._prefetched[0] == (portions, device):
            reading, self._prefetched = self._prefetched[1], None
            return result(reading)()
        return self._start_reading(portions, device)()

    def prefetch(self, portions: Sequence[Portion], device: torch.device | None = None) -> None:
        """Start reading in the background, for a later call of `read` with the same arguments."""
        if not self._prefetched or self._prefetched[0] != (portions, device):
            reading = on_current_stream(partial(self._start_reading, portions, device), device)
            self._prefetched = (portions, device), start(reading)

    def drop_upload(self) -> None:
        """Free the device memory that a prefetch has taken. A prefetch into host memory is kept."""
        if self._prefetched and self._prefetched[0][1]:
            wait([self._prefetched[1]])
            self._prefetched = None

    def decode_on_device(self, weight: Weight) -> torch.Tensor | None:
        """Return a weight of one piece in float32, if the `decoding_device` can decode it."""
        if (device := self.decoding_device) and len(weight.pieces) == 1 and (coded := self._coded(weight, 0, device)):
            return _decoded([coded], device)[0]
        return None

    def fetch_whole(self, weights: Iterable[Weight]) -> ValueReader:
        """Fetch these weights, and return a function that reads any of their rows."""
        return self._fetch_pieces(piece for weight in weights for piece in weight.pieces)

    def blocks(self, weight: Weight, size: int = 1 << 20, stop: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (first row, block) for a matrix up to row `stop`, in blocks of about `size` weights."""
        step, stop = max(1, size // weight.columns), stop or weight.piece_rows
        return self._spans(weight, [(start, min(start + step, stop)) for start in range(0, stop, step)])

    def chosen_rows(self, weight: Weight, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the rows with these ascending numbers, a few at a time.

        Rows that may be on the Hub are read in large blocks, because a request for each row would hit its rate limit.
        """
        origin = self.origin
        is_local = isinstance(origin, Source) and all(
            origin.store.is_local(origin.tensors[piece.tensor].file) for piece in weight.pieces
        )
        step = max(1, (_LOCAL_BLOCK if is_local else _REMOTE_BLOCK) // weight.columns)
        block_starts = numbers - numbers % weight.piece_rows % step
        runs = np.split(numbers, np.flatnonzero(np.diff(block_starts)) + 1) if len(numbers) else []
        spans = [(int(run[0]), int(run[-1]) + 1) for run in runs]
        return (block[run - first] for run, (first, block) in zip(runs, self._spans(weight, spans), strict=True))

    def _spans(self, weight: Weight, spans: Sequence[tuple[int, int]]) -> Iterator[tuple[int, np.ndarray]]:
        if not isinstance(origin := self.origin, Source):
            return ((span[0], origin(weight, *span)) for span in spans)
        fetched = read_ahead(origin, spans, lambda span: [weight.source_rows(*span)])
        return ((span[0], source.weight_rows(weight, *span)) for span, source in fetched)

    def _fetch_pieces(self, pieces: Iterable[Piece]) -> ValueReader:
        return prefetch_rows(self.origin, pieces).weight_rows if isinstance(self.origin, Source) else self.origin

    def _start_reading(
        self, portions: Sequence[Portion], device: torch.device | None
    ) -> Callable[[], list[torch.Tensor]]:
        """Do the host's part of `read`, and return a function for the rest. A copy stays packed until then."""
        if (target := self.decoding_device) is None:
            tensors = self._read(portions, device)
            return lambda: tensors
        matrices = [(weight, number) for weight, numbers in portions for number in numbers]
        ready = map_ahead(lambda matrix: self._read_coded(*matrix, target), matrices, _read_threads())
        stored = [[next(ready) for _ in numbers] for _, numbers in portions]
        return lambda: [_decoded(pieces, target) for pieces in stored]

    def _read_coded(self, weight: Weight, number: int, device: torch.device) -> CodedMatrix | torch.Tensor:
        if coded := self._coded(weight, number, device):
            return coded
        return staged(self._read_matrix(weight, number, self._fetch_pieces([weight.pieces[number]])), device)

    def _coded(self, weight: Weight, number: int, device: torch.device) -> CodedMatrix | None:
        stored = self.origin.packed(weight, number) if isinstance(self.origin, PackedValues) else None
        coded = coded_matrix(*stored) if stored else None
        return coded.staged(device) if coded else None

    def _read(self, portions: Sequence[Portion], device: torch.device | None) -> list[torch.Tensor]:
        matrices = [(weight, number) for weight, numbers in portions for number in numbers]
        keys = [(weight.id, weight.pieces[number]) for weight, number in matrices]
        values = self._fetch_pieces(key[1] for key in keys if key not in self.replaced)
        if device is None or not isinstance(self.origin, Source) or any(key in self.replaced for key in keys):
            read = (self._read_matrix(*matrix, values) for matrix in matrices)
            return [_stack(read, len(numbers), torch.device("cpu")) for _, numbers in portions]
        ready = map_ahead(lambda matrix: staged(self._read_matrix(*matrix, values), device), matrices, _read_threads())
        return [_stack(ready, len(numbers), device) for _, numbers in portions]

    def _read_matrix(self, weight: Weight, number: int, values: ValueReader) -> torch.Tensor:
        piece, first = weight.pieces[number], number * weight.piece_rows
        replacement = self.replaced.get((weight.id, piece))
        rows = replacement() if replacement else values(weight, first, first + weight.piece_rows)
        return finite_tensor(rows, weight, number)


def finite_tensor(rows: np.ndarray, weight: Weight, piece: int = 0) -> torch.Tensor:
    """Convert rows of a weight's piece to a tensor. Raise `InputError` if they hold NaN or infinity."""
    if rows.dtype.kind != "i" and not all_finite(rows):
        raise not_finite(weight.pieces[piece].tensor)
    return as_tensor(rows)


def to_device(weights: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move weights to the device. Unlike `Tensor.to`, this does not wait until the device has finished its work."""
    if weights.device.type != "cpu" or not has_own_memory(device):
        return weights.to(device)
    if weights.ndim < 3 or len(weights) == 1:
        return staged(weights, device).to(device, non_blocking=True)
    # A stack goes matrix by matrix, so that pinned memory is reused.
    return _stack(map_ahead(lambda matrix: staged(matrix, device), weights, _read_threads()), len(weights), device)


def _read_threads() -> int:
    """Return how many threads read for a device. A single thread would read a layer more slowly than a GPU rounds."""
    return min(torch.get_num_threads(), _MOST_THREADS)


def _decoded(pieces: Sequence[CodedMatrix | torch.Tensor], device: torch.device) -> torch.Tensor:
    """Stack a weight's pieces on the device, and decode those that are packed."""
    if len(floats := [piece for piece in pieces if isinstance(piece, torch.Tensor)]) == len(pieces):
        return _stack(iter(floats), len(floats), device)
    stack = torch.empty((len(pieces), *pieces[0].shape), dtype=torch.float32, device=device)
    for matrix, piece in zip(stack, pieces, strict=True):
        if isinstance(piece, CodedMatrix):
            piece.decode_into(matrix)
        else:
            matrix.copy_(piece, non_blocking=True)
    return stack


def _stack(matrices: Iterator[torch.Tensor], count: int, device: torch.device) -> torch.Tensor:
    """Stack the next `count` matrices on the device, without holding them all twice."""
    first = next(matrices)
    if count == 1:
        return first[None].to(device, non_blocking=True)
    stack = torch.empty((count, *first.shape), dtype=first.dtype, device=device)
    for position in range(count):
        matrix = next(matrices) if position else first
        stack = stack.to(torch.promote_types(stack.dtype, matrix.dtype))  # Replaced matrices come in float32.
        if device.type == "cpu":
            copy_on_host(stack[position], matrix.to(stack.dtype))
        else:
            stack[position].copy_(matrix, non_blocking=True)
    return stack
