"""Hidden states between layers."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from hubquant.running.sizes import BATCH_TOKENS
from hubquant.sources.folder import write_range


class Activations:
    """A window of hidden states for each sample, in the file `place`, or in a temporary one if that is a folder.

    The system keeps the file in memory while there is room and spills it when there is not, so the process's own size
    does not depend on the number of samples. Reading it costs nothing beside running a layer.
    """

    def __init__(self, place: Path, count: int, shape: tuple[int, int], dtype: torch.dtype, device: torch.device):
        self.place, self.count, self.shape, self.dtype, self.device = place, count, shape, dtype, device
        self._width = shape[1] * dtype.itemsize
        self._stride = shape[0] * self._width
        if place.is_dir():
            with tempfile.TemporaryFile(dir=place) as file:
                self._file = os.dup(file.fileno())
        else:
            self._file = os.open(place, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self._file)

    def batches(self, samples: Sequence[int] | None = None) -> Iterator[Sequence[int]]:
        samples = range(self.count) if samples is None else samples
        step = max(1, BATCH_TOKENS // self.shape[0])
        return (samples[start : start + step] for start in range(0, len(samples), step))

    def __getitem__(self, samples: Sequence[int]) -> torch.Tensor:
        states = torch.empty((len(samples), *self.shape), dtype=self.dtype)
        for window, sample in zip(states.view(torch.uint8).numpy(), samples, strict=True):
            os.preadv(self._file, [window.data], sample * self._stride)
        return states.to(self.device)

    def __setitem__(self, samples: Sequence[int], states: torch.Tensor) -> None:
        self._write((sample * self._stride for sample in samples), states)

    def set_tokens(self, positions: Iterable[int], states: torch.Tensor) -> None:
        """`positions` count tokens through all samples."""
        self._write((position * self._width for position in positions), states)

    def _write(self, offsets: Iterable[int], states: torch.Tensor) -> None:
        parts = states.detach().to("cpu", self.dtype).contiguous().view(torch.uint8).flatten(1).numpy()
        for offset, part in zip(offsets, parts, strict=True):
            write_range(self._file, offset, part.data)
