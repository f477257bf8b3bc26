"""The plan: where every byte of the output comes from, and where it goes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from hubquant.values.dtypes import DTYPES
from hubquant.values.entries import Module, Part, Shape
from hubquant.values.files import DRAFTER


@dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor in a safetensors file. `offset` counts from the start of the file."""

    name: str
    dtype: str
    shape: Shape
    file: str = ""
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1


class Piece(NamedTuple):
    """A range of rows in a source tensor."""

    tensor: str
    start: int
    stop: int


@dataclass(frozen=True)
class Weight:
    """A module or a kept tensor, found in the source.

    `id` is the architecture's name for it and `name` the format's. Its rows are those of its equally long `pieces`,
    each with its axes put in the order `axes` and `shift` added. `dtype` is what it is stored in if it is not packed.
    """

    id: str
    name: str
    part: Part
    shape: Shape
    dtype: str
    pieces: tuple[Piece, ...]
    module: Module | None = None
    shift: float = 0.0
    axes: Shape = ()

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def piece_rows(self) -> int:
        return prod(self.shape[:-1]) // len(self.pieces)

    @property
    def label(self) -> str:
        """The name that users see. It tells the drafter's weights from the main model's."""
        prefix = f"{DRAFTER}." if self.part is Part.MTP else ""
        return prefix + self.name.removeprefix(prefix)


@dataclass(frozen=True)
class Scheme:
    """How a module is packed. A weight that stays float has no scheme."""

    bits: int
    group_size: int
    mode: str = "affine"


@dataclass(frozen=True)
class Job:
    """A weight, and the output tensors that it becomes."""

    weight: Weight
    scheme: Scheme | None
    tensors: tuple[Tensor, ...]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


@dataclass(frozen=True)
class Shard:
    file: str
    header: bytes
    jobs: tuple[Job, ...]

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(job.nbytes for job in self.jobs)


@dataclass(frozen=True)
class Artifact:
    """One loadable folder. `folder` is relative to the output folder, and empty for the main model."""

    folder: str
    config: Mapping[str, Any]
    shards: tuple[Shard, ...]
    runtimes: tuple[str, ...]

    @property
    def jobs(self) -> Iterator[Job]:
        return (job for shard in self.shards for job in shard.jobs)

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)


@dataclass(frozen=True)
class Plan:
    """`dropped` maps a reason to source tensors. `copies` maps a dropped tensor to the one that it must equal."""

    format: str
    artifacts: tuple[Artifact, ...]
    dropped: Mapping[str, tuple[str, ...]]
    copies: Mapping[str, str]
    notes: tuple[str, ...]

    @property
    def jobs(self) -> Iterator[Job]:
        return (job for artifact in self.artifacts for job in artifact.jobs)

    @property
    def source_tensors(self) -> set[str]:
        """All that the conversion reads."""
        return {piece.tensor for job in self.jobs for piece in job.weight.pieces} | self.copies.keys()
