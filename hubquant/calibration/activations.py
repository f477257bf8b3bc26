"""Hidden states between layers."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from hubquant.values.method import BATCH_TOKENS


class Activations:
    """A window of hidden states for each sample, in a temporary file.

    The system keeps the file in memory while there is room and spills it when there is not, so the process's own size
    does not depend on the number of samples. Reading it costs nothing beside running a layer.
    """

    def __init__(self, folder: Path, count: int, shape: tuple[int, int], dtype: torch.dtype, device: torch.device):
        self.count, self.shape, self.dtype, self.device = count, shape, dtype, device
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (it lives as long as this object)
        self._stride = shape[0] * shape[1] * dtype.itemsize

    def batches(self, samples: Sequence[int] | None = None) -> Iterator[Sequence[int]]:
        samples = range(self.count) if samples is None else samples
        step = max(1, BATCH_TOKENS // self.shape[0])
        return (samples[start : start + step] for start in range(0, len(samples), step))

    def __getitem__(self, samples: Sequence[int]) -> torch.Tensor:
        states = torch.empty((len(samples), *self.shape), dtype=self.dtype)
        for window, sample in zip(states.view(torch.uint8).numpy(), samples, strict=True):
            os.preadv(self._file.fileno(), [window.data], sample * self._stride)
        return states.to(self.device)

    def __setitem__(self, samples: Sequence[int], states: torch.Tensor) -> None:
        windows = states.detach().to("cpu", self.dtype).contiguous().view(torch.uint8).numpy()
        for window, sample in zip(windows, samples, strict=True):
            self._file.seek(sample * self._stride)
            self._file.write(window.data)
        self._file.flush()

    def __del__(self) -> None:
        self._file.close()
