"""Where a pass keeps its activations, on the device or in files, and what it does when memory runs out."""

import gc
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar
from weakref import WeakSet

import torch

from hubquant.calibration.batching import CPU_TOKENS, Batching
from hubquant.calibration.devices import is_out_of_memory
from hubquant.calibration.transfers import start_download
from hubquant.calibration.weight_reader import WeightReader
from hubquant.checkpoints.folder import write_range
from hubquant.errors import InputError
from hubquant.progress import Progress
from hubquant.text import format_size

PROBE_TOKENS = 16  # How many tokens are run through a layer to see how the layer calls its modules.
_SAVE_CHUNK_BYTES = 1 << 26  # How much is copied off the device at once.

T = TypeVar("T")


class Activations:
    """A tensor of the shape (samples, tokens, columns), in device memory if `on_device`, and otherwise in a file.

    The file is `path`, or a temporary file if `path` is a folder. The system caches the file while memory allows.
    Indexing takes sample numbers. A token's position is its index in all samples laid end to end.
    """

    def __init__(
        self, path: Path, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device, on_device: bool
    ):
        self.path, self.count, self.shape, self.dtype, self.device = path, shape[0], shape[1:], dtype, device
        self._on_device = torch.empty(shape, dtype=dtype, device=device) if on_device else None
        self._token_bytes = shape[2] * dtype.itemsize
        self._sample_bytes = shape[1] * self._token_bytes
        self._file = open_scratch(path, self)

    @property
    def is_on_accelerator(self) -> bool:
        """Whether the vectors are in the memory of a device other than the CPU."""
        return self._on_device is not None and self.device.type != "cpu"

    def __getitem__(self, samples: Sequence[int]) -> torch.Tensor:
        """Return a copy of these samples on the device."""
        if self._on_device is not None:
            return torch.stack([self._on_device[sample] for sample in samples])
        states = torch.empty((len(samples), *self.shape), dtype=self.dtype)
        for window, sample in zip(states.view(torch.uint8).numpy(), samples, strict=True):
            os.preadv(self._file, [window.data], sample * self._sample_bytes)
        return states.to(self.device)

    def __setitem__(self, samples: range, states: torch.Tensor) -> None:
        states = states.detach().reshape(len(samples), *self.shape)
        if self._on_device is None:
            self._write([samples.start * self._sample_bytes], states[None])
        else:
            self._on_device[samples.start : samples.stop] = states

    def probe(self) -> torch.Tensor:
        """Return the vectors of the first `PROBE_TOKENS` tokens, as a batch of one sample."""
        return self[[0]][:, :PROBE_TOKENS]

    def set_tokens(self, positions: Sequence[int], rows: torch.Tensor) -> None:
        """Overwrite the vectors of the tokens at these positions."""
        if self._on_device is None:
            self._write((position * self._token_bytes for position in positions), rows)
        else:
            self._rows()[torch.tensor(positions, device=self.device)] = rows.to(self.device, self.dtype)

    def tokens(self, positions: torch.Tensor) -> torch.Tensor:
        """Return the vectors of the tokens at these positions."""
        rows = self._rows()
        return rows.index_select(0, positions.to(rows.device)).to(self.device)

    def add_to_tokens(self, positions: torch.Tensor, added: torch.Tensor) -> None:
        """Add rows to the vectors of the tokens at these positions.

        Each token may get only one nonzero row, because CUDA adds a token's rows in a varying order. Every sample must
        have been set before, because a mapped file cannot report a full disk.
        """
        rows = self._rows()
        rows.index_add_(0, positions.to(rows.device), added.to(rows.device, self.dtype))

    def save(self) -> None:
        """Write the vectors to the file, if they are on the device."""
        if self._on_device is not None:
            for samples in chunk_ranges(self.count, max(1, _SAVE_CHUNK_BYTES // self._sample_bytes)):
                (copy,) = start_download(self._on_device[None, samples.start : samples.stop])()
                self._write([samples.start * self._sample_bytes], copy)

    def spill(self) -> None:
        """Move the vectors from the device to the file."""
        self.save()
        self._on_device = None

    def _rows(self) -> torch.Tensor:
        """Return one row per token. A file is mapped anew each time, so that its pages do not stay resident."""
        if self._on_device is not None:
            return self._on_device.flatten(0, 1)
        mapped = mmap.mmap(self._file, self.count * self._sample_bytes)
        return torch.frombuffer(mapped, dtype=self.dtype).view(-1, self.shape[1])

    def _write(self, offsets: Iterable[int], states: torch.Tensor) -> None:
        parts = states.to(self.dtype).contiguous().cpu().view(torch.uint8).flatten(1).numpy()
        for offset, part in zip(offsets, parts, strict=True):
            write_range(self._file, offset, part.data)


@dataclass(eq=False)
class Workspace:
    """The tokens, batch sizes and scratch storage of one pass through the model.

    `tokens` has the shape (samples, seq_len). `least_memory` is what the device needs for the smallest batches.
    `neighbours` are the workspaces that share the device, including this one. `readers` have loaded layers for this
    pass, and may hold a prefetched layer on the device.
    """

    tokens: torch.Tensor
    folder: Path
    dtype: torch.dtype
    device: torch.device
    batching: Batching
    least_memory: int = 0
    progress: Progress = field(default_factory=Progress)
    neighbours: WeakSet["Workspace"] = field(default_factory=WeakSet)
    readers: WeakSet[WeightReader] = field(default_factory=WeakSet)
    batch: range = field(default=range(0), init=False)
    _in_use: WeakSet[Activations] = field(default_factory=WeakSet)
    _buffers: dict[object, Activations] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.neighbours.add(self)

    @property
    def chunk_size(self) -> int:
        """How many tokens to handle at once where they are picked by position, and not by sample."""
        return max(CPU_TOKENS, self.batching.samples * self.tokens.shape[1])

    def batches(self) -> Iterator[range]:
        """Yield the sample numbers of each batch. Hooks find the current batch in `self.batch`."""
        for batch in chunk_ranges(len(self.tokens), self.batching.samples):
            self.batch = batch
            yield batch

    def new_activations(self, columns: int, file: Path | None = None) -> Activations:
        """Allocate a row of `columns` values for each token. An existing `file` is read in place."""
        shape = len(self.tokens), self.tokens.shape[1], columns
        on_device = self.batching.holds_states and not (file and file.exists())
        states = Activations(file or self.folder, shape, self.dtype, self.device, on_device)
        self._in_use.add(states)
        return states

    def buffer(self, purpose: object, columns: int) -> Activations:
        """Return activations that all layers reuse for this purpose. Overwriting is much faster than allocating."""
        if (purpose, columns) not in self._buffers:
            self._buffers[purpose, columns] = self.new_activations(columns)
        return self._buffers[purpose, columns]

    def retry_on_oom(self, step: Callable[[], T]) -> T:
        """Run a step, and repeat it with smaller batches while memory runs out. The step must not change its inputs."""
        while True:
            try:
                return step()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._shrink()  # This is outside `except`, where the traceback would still hold the step's tensors.

    def _shrink(self) -> None:
        """Free device memory by switching to a smaller batching.

        At the smallest batching, move the neighbours' states and layers off the device instead. Raise `InputError` if
        nothing is left to free.
        """
        if (smaller := self.batching.halved()) != self.batching:
            self._switch_to(smaller)
        elif others := [work for work in self.neighbours if work.batching.holds_states or work.batching.uploads_layers]:
            for work in others:
                work._switch_to(replace(work.batching, holds_states=False, uploads_layers=False))
        else:
            raise InputError(
                f"{self.device} ran out of memory for one sample and one matrix at a time. That needs about "
                f"{format_size(self.least_memory)}. Free some memory, lower --seq-len, or use another --device."
            )
        self.progress.say(f"{self.device} ran out of memory, so this step starts again with smaller batches")

    def _switch_to(self, batching: Batching) -> None:
        """Take a smaller batching, and free what that batching does not hold."""
        self.batching = batching
        self._buffers.clear()
        for reader in self.readers:
            reader.drop_upload()
        gc.collect()
        if not batching.holds_states:
            for states in self._in_use:
                states.spill()


def open_scratch(path: Path, owner: object) -> int:
    """Open a file, or an unnamed one if `path` is a folder. The descriptor is closed when `owner` is collected."""
    if path.is_dir():
        with tempfile.TemporaryFile(dir=path) as file:
            descriptor = os.dup(file.fileno())
    else:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    weakref.finalize(owner, os.close, descriptor)
    return descriptor


def chunk_ranges(count: int, size: int) -> Iterator[range]:
    """Split `range(count)` into ranges of `size` numbers. The last may be shorter."""
    return (range(start, min(start + size, count)) for start in range(0, count, size))
